"""A stage on several workers gives the unsplit model's tokens, whatever its neighbours have."""

import re
import signal
import subprocess
import sys
import time

import pytest

from tests.pipeline.test_exact import PROMPTS, ROWS, SMALL_STEPS, TOKENS
from tests.support import reference
from tests.support.ranks import EXACT, is_running

TWO = ["--tensor-parallel-size", 2]


def exact(folder):
    return [reference.greedy(folder, prompt, TOKENS) for prompt in PROMPTS]


def tokens(ranks):
    return [record["token_ids"] for record in ranks.results()]


@pytest.mark.slow
def test_one_worker_feeds_two_and_two_feed_one(ranks, model):
    """With sliding windows, whose layers vLLM groups by page size. Midway the last stage is
    replaced, and both of the middle one's workers must free their three slots. Then one of
    those is killed."""
    folder = model("gemma3")
    source = ["--model", folder, "--layers", "2,2,2"]
    few = ["--max-num-batched-tokens", 48, "--max-num-seqs", 3]
    each = [*source, *EXACT, *few, *ranks.files(ROWS * 3)], source + TWO, source
    meeting = {"WORLD_SIZE": 3, "P2P_RENDEZVOUS": ranks.folder / "meeting"}
    first, middle, last = (ranks.start(*each[r], env=meeting | {"RANK": r}) for r in range(3))
    first.wait_until(ranks.results)
    last.stop()
    last = ranks.start(*source, env=meeting | {"RANK": 2})
    first.wait_for("the ring has formed again")
    middle.child("worker-1.1").kill()
    for rank in first, middle, last:
        rank.succeeds()
    assert "rank 1's tensor-parallel worker 1 was killed" in first.log
    assert middle.log.count("loading layers") == 2
    assert tokens(ranks) == exact(folder) * 3


@pytest.mark.slow
def test_two_workers_embed_and_two_sample_and_draft(ranks, model):
    folder = model("llama")
    # The drafter's workers would fall out of step if they drew different seeds for these.
    unseeded = [row | {"temperature": 1.0, "ignore_eos": True} for row in ROWS[:2]]
    choice = {"prompt": "a", "structured_outputs": {"choice": ["north", "south"]}}
    source = ["--model", folder, *TWO, "--draft-model", folder, "--draft-tokens", 3]
    files = ranks.files([*ROWS, *unseeded, choice])
    first, last = ranks.ring([*source, *EXACT, *SMALL_STEPS, *files], source)
    first.succeeds()
    last.succeeds()
    assert tokens(ranks)[: len(ROWS)] == exact(folder)
    assert [len(ids) for ids in tokens(ranks)[len(ROWS) : -1]] == [TOKENS] * 2
    assert ranks.results()[-1]["completion"] in ("north", "south")
    assert int(re.search(r"(\d+) of \d+ draft tokens were right", first.log)[1]) > 0


@pytest.mark.slow
def test_one_stage_with_two_workers_needs_no_ring(ranks, model):
    folder = model("qwen3")
    ranks.start("--model", folder, *TWO, *EXACT, *SMALL_STEPS, *ranks.files(ROWS)).succeeds()
    assert tokens(ranks) == exact(folder)


def test_a_size_that_does_not_divide_the_heads_is_refused_before_stages_meet(ranks, smol):
    env = {"RANK": 1, "WORLD_SIZE": 2, "P2P_RENDEZVOUS": ranks.folder / "meeting"}
    error = ranks.start("--model", smol, *TWO, env=env).fails(within_s=30)
    assert "9 attention heads and 3 KV heads. Use 1, 3 or 9." in error


A_FAILED_RANK = """
import sys, threading, time
from concurrent.futures import ThreadPoolExecutor
from p2p.node import exits

class WaitsForTheDevice:
    def __del__(self, sleep=time.sleep):
        sleep(600)

def main():
    global held
    print("kept", end="")
    held = {held}
    return 3

exits.run(main)
"""


@pytest.mark.parametrize(
    "held", ["WaitsForTheDevice()", "ThreadPoolExecutor().submit(time.sleep, 600)"]
)
def test_a_rank_that_failed_ends_though_its_teardown_would_wait_for_a_collective(held):
    program = A_FAILED_RANK.format(held=held)
    ended = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=30)
    assert (ended.returncode, ended.stdout) == (3, b"kept")


@pytest.mark.slow
def test_a_stage_that_waits_for_its_worker_in_a_collective_ends_on_sigterm(ranks, model):
    source = ["--model", model("llama"), "--rejoin-timeout", 0, "--silence-timeout", 3]
    rows = [{"prompt": "a", "max_tokens": n, "ignore_eos": True} for n in (1, *[500] * 20)]
    first, last = ranks.ring([*source, "--max-num-seqs", 2, *ranks.files(rows)], source + TWO)
    first.wait_until(ranks.results)
    worker = last.child("worker-1.1")
    worker.suspend()
    time.sleep(1)
    last.process.terminate()
    assert last.process.wait(30) == 128 + signal.SIGTERM
    assert "rank 1 was interrupted" in first.fails(30)
    assert not is_running(worker)
