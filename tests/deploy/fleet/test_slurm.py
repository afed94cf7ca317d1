"""Stand-in replicas on a real SLURM cluster."""

import shlex
import sys

import openai
import pytest

from p2p.deploy.fleet import overview as status
from p2p.deploy.fleet.home import Home
from tests.deploy.fleet.fleets import KEY, WITH_STAND_INS
from tests.support.serving import eventually

pytestmark = pytest.mark.slurm


def test_jobs_are_adopted_succeeded_before_their_limit_and_cancelled(fleets, slurm, tmp_path):
    stranger = slurm.run("sbatch", "--parsable", "--hold", "--wrap=true", cwd=tmp_path).strip()
    config = {"launcher": "slurm", "stages": 2, "min_replicas": 1, "time_limit": "01:00:00"}
    config |= {"gres_per_node": "gpu:2", "cpus_per_node": 2, "env_vars": {"EXTRA": "a $b"}}
    config |= {"env": {"HF_TOKEN": "hf_secret", "SLURM_CPUS_PER_TASK": 64}}
    killed = fleets.serve(**config)
    killed.wait_for(r1="ready")
    env = fleets.started("r1")["env"]
    assert (env["HF_TOKEN"], env["EXTRA"]) == ("hf_secret", "a $b")
    job = env["SLURM_JOB_ID"]
    assert slurm.run("squeue", "-h", "-j", job, "-o", "%D").strip() == "2"
    killed.kill()

    fleet = fleets.serve(**config)
    stream = fleet.stream("after limit", 2)
    fleet.wait_until(lambda: stream.text == "r1")
    assert set(slurm.jobs()) == {job, stranger}

    fleets.touch("loading")
    slurm.run("scontrol", "update", f"JobId={job}", "TimeLimit=10")
    fleet.wait_until(lambda: fleet.states().get("r2") == "starting")
    fleets.remove("loading")
    fleet.wait_for(r1="draining", r2="ready")
    assert fleet.ask() == "r2 says hi" and fleet.metric("events_total", kind="successor") == 1
    fleets.touch("limit")
    assert stream.wait().text == "r1 says hi"
    fleet.wait_until(lambda: fleet.states().get("r1", "stopping") == "stopping")
    fleet.stop()
    assert set(slurm.jobs()) == {stranger} and fleet.status().crashes == 0
    text = "".join(path.read_text() for path in fleet.home.path.rglob("*") if path.is_file())
    assert "#SBATCH" in text and KEY not in text and "hf_secret" not in text


def test_a_job_that_waits_costs_nothing_and_one_that_is_refused_says_why(fleets, slurm):
    held = {"launcher": "slurm", "min_replicas": 1, "additional_sbatch_args": {"hold": True}}
    waiting = fleets.launch(path := fleets.write("waiting.yaml", **held))
    refused = fleets.serve(launcher="slurm", partition="nowhere")
    with pytest.raises(openai.InternalServerError, match="invalid partition"):
        refused.ask()

    file = Home.of(path, None).status_file
    waiting.wait_until(lambda: file.exists() and "JobHeldUser" in file.read_text())
    waiting.process.terminate()
    waiting.succeeds()
    assert not slurm.jobs() and status.read(file).device_s == 0


def test_the_local_launcher_uses_every_node_of_an_allocation(fleets, slurm, tmp_path):
    path = fleets.write(min_replicas=2, max_replicas=2)
    command = shlex.join(map(str, [sys.executable, WITH_STAND_INS, "fleet", "--config", path]))
    job = slurm.run(
        *("sbatch", "--parsable", "--nodes=2", "--output=log", f"--wrap=exec {command} --port 0"),
        env={"STAND_IN": tmp_path},
        cwd=tmp_path,
    ).strip()
    nodes = {fleets.started(name)["env"]["SLURMD_NODENAME"] for name in ("r1", "r2")}
    assert len(nodes) == 2
    eventually(lambda: (tmp_path / "log").read_text().count("is ready") == 2)
    slurm.run("scancel", "--batch", "--signal=TERM", job)
    assert slurm.ending(job) == "COMPLETED"
