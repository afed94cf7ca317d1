import json
import sys

import pytest

from p2p.cluster import script
from p2p.cluster import slurm as calls
from p2p.cluster.resources import Resources
from tests.support.serving import eventually

pytestmark = pytest.mark.slurm

ODD = """a b 'c' "d" $HOME `id` #e %j; é"""
REPORT = "import json, os, sys; print(json.dumps([sys.argv[1:], dict(os.environ)]))"


def submit(folder, resources, command, nodes=1, options=()):
    folder.mkdir(exist_ok=True)
    own = {"output": script.log_path(folder, "%j.log"), "comment": "p2p:" + ODD}
    path = folder / "job.sbatch"
    path.write_text(script.render(resources, nodes, command, own))
    return calls.submit(path, options)


def test_odd_text_reaches_the_job_unchanged(slurm, tmp_path):
    folder, words = tmp_path / ODD, [ODD, "back\\slash", "two\nlines", ""]
    resources = Resources(job_name=ODD + "\\", env_vars={"ODD": ODD + "\n"}, gres_per_node="gpu:1")
    job = submit(folder, resources, [sys.executable, "-c", REPORT, *words])
    assert slurm.ending(job) == "COMPLETED"
    arguments, env = json.loads((folder / f"{job}.log").read_text())
    assert arguments == words
    assert (env["ODD"], env["SLURM_JOB_NAME"]) == (ODD + "\n", ODD + "\\")


def test_a_job_inherits_secrets_but_not_its_submitters_allocation(slurm, tmp_path, monkeypatch):
    stale = {"SLURM_MEM_PER_CPU": "7", "SLURM_STEP_NUM_TASKS": "9", "SBATCH_ARRAY_INX": "0-3"}
    stale |= {"SRUN_CPUS_PER_TASK": "64", "RANK": "3"}
    site = {"SBATCH_PARTITION": "absent", "HF_TOKEN": "secret"}
    for name, value in (stale | site).items():
        monkeypatch.setenv(name, value)
    job = submit(tmp_path, Resources(partition="main"), [sys.executable, "-c", REPORT])
    with pytest.raises(calls.SlurmError, match="invalid partition"):
        submit(tmp_path, Resources(), ["true"])
    assert slurm.ending(job) == "COMPLETED"
    _, env = json.loads((tmp_path / f"{job}.log").read_text())
    assert env["HF_TOKEN"] == "secret" and not env.keys() & stale.keys()


def test_jobs_are_found_and_cancelled_by_their_tag(slurm, tmp_path):
    other = slurm.run("sbatch", "--parsable", "--hold", "--wrap", "true", cwd=tmp_path).strip()
    job = submit(tmp_path, Resources(time_limit="1-0"), ["sleep", "600"], 1, ["--array=2,5%1"])
    eventually(lambda: "RUNNING" in slurm.jobs().values())
    running, waiting = sorted(calls.queue("p2p:"), key=lambda each: each.index)
    assert (running.id, running.state, running.comment) == (f"{job}_2", "RUNNING", "p2p:" + ODD)
    assert (waiting.index, waiting.state, waiting.left_s) == (5, "PENDING", 86400)
    calls.cancel([running.id, waiting.id])
    eventually(lambda: list(slurm.jobs()) == [other])


def test_each_node_runs_one_task_with_all_that_the_job_has_there(slurm, tmp_path):
    task = "echo $SLURM_PROCID $SLURMD_NODENAME $CUDA_VISIBLE_DEVICES $SLURM_CPUS_ON_NODE"
    start = (
        "import os, subprocess, sys; from p2p.cluster.replica import on_every_node; "
        "print(os.environ['SLURMD_NODENAME'], flush=True); "
        f"subprocess.run(on_every_node(['sh', '-c', {task!r}], 2), check=True)"
    )
    resources = Resources(cpus_per_node=3, additional_sbatch_args={"--exclusive": None})
    job = submit(tmp_path, resources, [sys.executable, "-c", start], nodes=2)
    assert slurm.ending(job) == "COMPLETED"
    log = (tmp_path / f"{job}.log").read_text()
    first, *lines = [line for line in log.splitlines() if not line.startswith("srun:")]
    assert (first, sorted(lines)) == ("n1", ["0 n1 0,1 3", "1 n2 0,1 3"])
