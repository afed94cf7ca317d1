"""`p2p bench` as users run it. Times are held only to what the emulated link makes certain."""

import json
import signal
import time

import psutil
import pytest

from tests.support import checkpoints
from tests.support.ranks import Ranks

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return checkpoints.build("llama", tmp_path_factory.mktemp("llama"))


@pytest.fixture
def ranks(tmp_path):
    with Ranks(tmp_path) as started:
        yield started


def bench(ranks, *words, env=None):
    return ranks.start("bench", "--output", "out", *words, script=None, env=env)


def cases(ranks):
    record = json.loads((ranks.folder / "out" / "results.json").read_text())
    return {case["name"]: case for case in record["cases"]}


def still_running(processes):
    deadline = time.monotonic() + 10
    while True:
        left = [p for p in processes if p.is_running() and not is_dead(p)]
        if not left or time.monotonic() > deadline:
            return left
        time.sleep(0.05)


def is_dead(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_ring_and_its_baselines_do_the_same_work_over_the_same_link(ranks, tiny):
    load = ["--requests", 4, "--tokens", 5, "--rtt", 40, "--rounds", 2, "--dtype", "float32"]
    command = bench(ranks, "--model", tiny, "--layers", "4,2", *load)
    command.wait_for("round 1 of 2")
    started = psutil.Process(command.process.pid).children(recursive=True)
    command.succeeds()

    found = cases(ranks)
    linked = ["ring of 2", "ring of 2, lockstep", "ring of 2, no drafts", "stock vLLM PP"]
    assert list(found) == [*linked, "one process", "Transformers"]
    runs = [run for case in found.values() for run in case["runs"]]
    assert len(runs) == 12
    assert len({(run["answers"], run["prompt_tokens"]) for run in runs}) == 1
    assert {run["tokens"] for run in runs} == {20}
    for name in linked[2:]:
        assert {run["trips"] for run in found[name]["runs"]} == {20}
        assert found[name]["figures"]["token_s"]["least"] > 0.04
    for name in linked:
        assert found[name]["cut"] == [4, 2]
        # Had the prefix cache kept the prompts, they would not have crossed the link again.
        assert found[name]["figures"]["bytes_per_token"]["least"] > 128 * 4
        assert f"| {name} " in command.printed
    assert all(0 < share < 1 for share in found["ring of 2"]["busy_shares"])
    assert (ranks.folder / "out" / "cases.png").read_bytes().startswith(b"\x89PNG")
    assert still_running(started) == []


def test_ctrl_c_keeps_the_finished_runs_of_emulated_gpus_and_leaves_no_process(ranks, tiny):
    load = ["--requests", 8, "--tokens", 4, "--rtt", "0,60", "--rounds", 100]
    command = bench(ranks, "--model", tiny, "--emulate-gpus", 10, "--baselines", "none", *load)
    command.wait_for("round 2 of 100")
    started = psutil.Process(command.process.pid).children(recursive=True)
    command.process.send_signal(signal.SIGINT)
    assert command.process.wait(60) == 130
    assert "Traceback" not in command.log
    assert len(started) >= 3
    assert still_running(started) == []

    [(name, far)] = cases(ranks).items()
    assert name == "ring of 2 (emulated GPUs)"
    assert far["figures"]["token_s"]["least"] > 0.06 + 2 * 0.01
    assert far["figures"]["tokens_per_s"]["most"] < far["bound_tokens_per_s"]
    assert far["figures"]["bytes_per_token"]["least"] > 5120 * 2


def test_a_real_ring_is_measured_against_lockstep_with_a_plain_follower(ranks, tiny):
    ring = {"WORLD_SIZE": 2, "P2P_RENDEZVOUS": ranks.folder / "meeting"}
    follower = ranks.start("--model", tiny, env=ring | {"RANK": 1})
    load = ["--requests", 16, "--tokens", 6]
    bench(ranks, "--ring", "--model", tiny, *load, env=ring | {"RANK": 0}).succeeds()
    follower.succeeds()

    paced, lockstep = cases(ranks).values()
    assert (lockstep["steps_in_flight"], paced["link"], paced["emulated"]) == (1, None, None)
    assert [run["tokens"] for run in paced["runs"] + lockstep["runs"]] == [96] * 6
    assert [run["steps"] for run in lockstep["runs"]] == [6] * 3
    assert len(paced["peak_bytes"]) == len(paced["busy_shares"]) == 2
