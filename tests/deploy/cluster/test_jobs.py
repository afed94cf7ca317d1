import json
import shlex
import sys

import pytest

from p2p.deploy.cluster import script
from p2p.deploy.cluster import slurm as calls
from p2p.deploy.cluster.replica import on_every_node, on_node
from p2p.deploy.cluster.resources import Resources
from p2p.deploy.cluster.variables import escape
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
    resources = Resources(
        job_name=ODD + "\\", env_vars={"ODD": escape(ODD) + "\n"}, gres_per_node="gpu:1"
    )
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


SHAPES = {
    "--exclusive --cpus-per-task=3": ["4 2", "4 2"],
    "--gpus=3 --cpus-per-gpu=2": ["4 2", "2 1"],
    "--gpus-per-node=1 --cpus-per-task=3": ["3 1", "3 1"],
    "--gpus-per-task=1 --ntasks-per-node=2 --cpus-per-task=2": ["4 2", "4 2"],
    "--exclusive --gpus=3 --array=0-1": ["4 2", "4 2"],
}


def test_a_task_has_all_the_cpus_and_gpus_that_its_job_has_on_its_node(slurm, tmp_path):
    count = (
        'echo "$SLURM_PROCID $SLURM_CPUS_ON_NODE $(echo $CUDA_VISIBLE_DEVICES | tr , " " | wc -w)"'
    )
    task = ["sh", "-c", count]
    alone = shlex.join(on_node("LAST", task)).replace(
        "LAST", "$(scontrol show hostnames | tail -1)"
    )
    (tmp_path / "job").write_text(
        f"#!/bin/sh -e\n{shlex.join(on_every_node(task, 2))} | sort\n{alone}\n"
    )
    for number, shape in enumerate(SHAPES):
        logs = f"--output={number}.out", f"--error={number}.err", "--open-mode=append"
        slurm.run("sbatch", "-N2", *shape.split(), *logs, "job", cwd=tmp_path)
    slurm.wait_until_empty()
    for number, (shape, (first, last)) in enumerate(SHAPES.items()):
        printed = (tmp_path / f"{number}.out").read_text().splitlines()
        errors = (tmp_path / f"{number}.err").read_text()
        expected = [f"0 {first}", f"1 {last}", f"0 {last}"] * (2 if "--array" in shape else 1)
        assert sorted(printed) == sorted(expected), f"{shape}: {errors}"


def test_a_job_that_asks_for_gpus_alone_gets_cpus_to_drive_them(slurm, tmp_path):
    job = submit(tmp_path, Resources(gres_per_node="gpu:1"), [sys.executable, "-c", REPORT])
    assert slurm.ending(job) == "COMPLETED"
    assert json.loads((tmp_path / f"{job}.log").read_text())[1]["SLURM_CPUS_ON_NODE"] == "3"
