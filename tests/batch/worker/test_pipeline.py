"""A worker's own server as several replicas, or as a pool's leader."""

import json
import os
import pty
import shutil
import sys
import time
from collections import Counter
from pathlib import Path

import pytest

from p2p import files
from p2p.batch import job
from p2p.batch.worker import pipeline
from p2p.cli.main import main
from p2p.data.results import model as origins
from p2p.data.results.origin import Origin
from p2p.deploy.cluster import replica
from p2p.deploy.fleet.launchers.places import Place
from p2p.machine import devices
from p2p.node.pool.home import Home, Record
from p2p.protocol.status import PoolStatus
from tests.batch.worker.rig import STAND_IN, numbered
from tests.support import reference
from tests.support.pools import PROMPTS, TOKENS, Pool, room
from tests.support.ranks import ROOT
from tests.support.serving import eventually


@pytest.fixture
def batch(rig, capfd, monkeypatch):
    """Runs a worker here, with a stand-in for `p2p serve`. Returns what it printed, and its log."""
    stand_in = ROOT / "tests/deploy/fleet/stand_in.py"
    monkeypatch.setattr(origins, "of_pipeline", lambda _: Origin())
    monkeypatch.setattr(replica, "P2P", (sys.executable, "-I", "-S", str(stand_in)))
    monkeypatch.setenv("STAND_IN", str(rig.folder))
    monkeypatch.setenv("XDG_STATE_HOME", str(rig.folder / "state"))

    def run(*flags, code=0, out="out"):
        words = ["batch", "run", "-i", rig.input, "--model", "m", "--output-dir", out]
        words += ["--health-wait", 30, "--request-timeout", 30, "--max-retries", 0, *flags]
        ended, said = main([*map(str, words)]), capfd.readouterr()
        assert ended == code, said.err
        return said

    return run


def seen(what):
    lines = Path("seen").read_text().split("\n")[:-1] if Path("seen").exists() else []
    return [each for each in map(json.loads, lines) if each["what"] == what]


def flag(name):
    """Its value for the server that started last."""
    given = [word for word in seen("started")[-1]["flags"] if word.startswith(f"{name}=")]
    return given[-1].partition("=")[2]


def test_rows_go_to_the_replica_with_the_fewest_open(rig, batch):
    ids = rig.write(["before gate", *numbered(20)])
    rig.when(lambda: len(seen("asked")) == 21 and not Path("gate").touch())
    batch("-dp", 2, "--max-connections", 2)
    assert rig.ids() == ids
    assert Counter(each["replica"] for each in seen("asked")) == {"r1": 1, "r2": 20}
    first, second = (set(each["cores"]) for each in seen("started"))
    assert not first & second and first | second == os.sched_getaffinity(0)


def test_each_replica_sees_only_its_own_gpu(rig, batch, monkeypatch):
    monkeypatch.setattr(devices, "visible_gpus", lambda: ["4", "5", "7"])
    rig.write(numbered(1))
    batch("-dp", "auto")
    assert {each["replica"]: each["env"]["CUDA_VISIBLE_DEVICES"] for each in seen("started")} == {
        "r1": "4",
        "r2": "5",
        "r3": "7",
    }


def test_a_replica_that_dies_ends_the_others_and_costs_no_row(rig, batch):
    ids = rig.write(numbered(4))
    Path("crash-r2").touch()
    said = batch("--data_parallel_size=2", code=1).err.splitlines()[-1]
    assert "replica 2, core" in said and "the model does not fit" in said
    assert not any(Path(f"/proc/{each['pid']}").exists() for each in seen("started"))
    batch()
    assert rig.ids() == ids and rig.progress().failed == 0


@pytest.mark.parametrize(
    ("flags", "places"),
    [
        ("", ["None"]),
        ("--dp=4", ["GPU 0", "GPU 1", "GPU 2", "GPU 3"]),
        ("-dp 2 --tensor-parallel-size=auto", ["GPU 0,1", "GPU 2,3"]),
        ("--data-parallel-size auto --stages 2", ["GPU 0,1", "GPU 2,3"]),
        ("--data-parallel-size auto -tp 4", ["None"]),
    ],
)
def test_replicas_get_gpus_of_their_own(flags, places):
    own = pipeline.read(job.Server(tuple(flags.split())))
    assert list(map(str, own.places(Place(None, tuple("0123"), (0, 1))))) == places
    assert not any("dp" in word or "data" in word for word in own.flags)


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["-dp", 0], "Give 1 to 256, or auto"),
        (["-dp", "two"], "is 'two'"),
        (["-dp", 256], "needs 256 GPUs or cores"),
        (["-dp", 2, "--invite"], "does not go with data-parallel-size"),
        (["--invite", "--nodes", 2], "does not go with a server on 2 nodes"),
        (["--invite", "--pool", "../a"], "Give a name"),
    ],
)
def test_what_could_not_start_is_refused(rig, batch, flags, said):
    rig.write(numbered(1))
    assert said in batch(*flags, code=1).err and not seen("started")


def lead(state):
    """Leaves what a leader in this state would. Returns its invitation."""
    home = Home(flag("--pool"))
    with home.editing() as record:
        record.id = "ab" * 32
    rest = {"plans": 0, "can_switch": False, "dtype": None, "max_model_len": None, "changes": []}
    status = PoolStatus(model="m", state=state, reason="", members=[], at=time.time(), **rest)
    files.write_record(home.status_file, status)
    return record.invitation


def test_no_time_limit_runs_while_a_pool_waits(rig, batch):
    ids = rig.write(["before gate", "mending gate"])
    Path("loading").touch()

    def wait_twice():
        eventually(lambda: seen("started"), 30)
        lead("waiting")
        time.sleep(3)
        Path("loading").unlink()
        eventually(lambda: seen("asked"), 30)
        time.sleep(1)
        Path("gate").touch()
        return True

    rig.when(wait_twice)
    batch("--invite", "--health-wait", 2, "--request-timeout", 0.3)
    assert rig.ids() == ids and rig.progress().failed == 0 and len(seen("asked")) == 2
    assert Path(flag("--done-file")).exists()


@pytest.mark.parametrize("output", ["terminal", "pipe", "srun's pipe", "file"])
def test_an_invitation_is_printed_only_where_no_log_is_kept(rig, batch, monkeypatch, output):
    rig.write(["before gate"])
    monkeypatch.setenv("P2P_INVITE", "1")
    if output == "srun's pipe":
        monkeypatch.setenv("SLURM_JOB_ID", "1")
    ours, theirs = pty.openpty() if output == "terminal" else os.pipe()
    if output != "file":
        monkeypatch.setattr("p2p.batch.worker.pool._OUTPUT", theirs)
    invitation = []

    def invite():
        eventually(lambda: seen("asked"), 30)
        invitation.append(lead("ready"))
        time.sleep(1)
        Path("gate").touch()
        return True

    rig.when(invite)
    said = batch()
    os.write(theirs, b"\n")
    is_printed = invitation[0] in os.read(ours, 4096).decode()
    for end in (ours, theirs):
        os.close(end)
    assert is_printed == (output in ("terminal", "pipe"))
    assert is_printed or f"p2p pool invite --pool {flag('--pool')}" in said.err
    assert invitation[0] not in said.out + said.err
    assert not Path(flag("--invite-file")).is_relative_to(rig.out)


def test_an_invitation_that_a_server_command_prints_reaches_no_log(rig):
    rig.write(numbered(1))
    invitation = Record(id="ab" * 32).invitation
    rig.batch("--server-command", f"echo {invitation}; {STAND_IN}")
    assert "[secret]" in rig.log and invitation not in rig.log


def test_each_worker_has_a_pool_of_its_own_and_keeps_it(rig, batch, monkeypatch):
    rig.write(numbered(2))
    pools = []
    for out, rank in (("a", 0), ("a", 1), ("b", 0)):
        batch("--invite-file", "secret", "--rank", rank, "--num-workers", 2, out=out)
        assert flag("--invite-file") == f"rank_{rank}_secret"
        pools.append(flag("--pool"))
    assert len(set(pools)) == 3
    shutil.rmtree("b")
    batch("--invite", "--rank", 0, "--num-workers", 2, out="b")
    assert flag("--pool") == pools[-1]

    monkeypatch.setattr("p2p.batch.worker.guard.GRACE_S", 0)
    with Home("mine").leading():
        assert "has a leader already" in batch("--invite", "--pool", "mine", code=1).err


@pytest.mark.slow
def test_machines_join_and_leave_a_job_and_end_with_it(tmp_path, model):
    prompts = PROMPTS * 12
    rows = [{"id": str(number), "prompt": prompt} for number, prompt in enumerate(prompts)]
    Path("in.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    values = {"ignore_eos": True, "return_token_ids": True, "max_tokens": TOKENS, "temperature": 0}
    words = ["batch", "run", "-i", "in.jsonl", "--model", model("llama"), "--output-dir", "out"]
    words += ["--request-values", json.dumps(values), "--max-connections", 8, "--max-retries", 0]
    words += ["--invite", "--share-text", "--memory", 0, "--dtype", "float32"]
    results = Path("out/results.jsonl")
    with Pool(tmp_path) as pool:
        worker = pool.p2p("lead", *words, env={"IROH_RELAY": "off"}, cold=True)
        worker.wait_for("prints the invitation")
        command = worker.log.partition("`p2p pool invite")[2].partition("`")[0].split()
        secret = pool.command("invite", *command).succeeds().printed.strip()
        pool.invitation.write_text(secret)
        ann = pool.join("ann", room(6))
        worker.wait_until(lambda: results.exists() and results.stat().st_size)
        ann.process.kill()
        worker.wait_for("ann is gone")
        bob = pool.join("bob", room(6))
        worker.succeeds()
        assert "the leader has finished its work" in bob.succeeds().log
    answers = {
        int(line["custom_id"]): line["response"]["body"]["choices"][0]["token_ids"]
        for line in map(json.loads, results.read_text().splitlines())
    }
    assert [answers[number] for number in range(len(prompts))] == [
        reference.greedy(model("llama"), prompt, TOKENS) for prompt in prompts
    ]
    kept = [path.read_text(errors="replace") for path in Path("out").rglob("*") if path.is_file()]
    assert not any(secret in text for text in (worker.log, worker.printed, *kept))
