"""generate.py goes on after a stage is lost, and writes what an undisturbed run would."""

import signal

import pytest

from tests.support import reference
from tests.support.ranks import EXACT

WORDS = ["rain", "stone", "autumn", "roads", "season", "late"]
TOKENS = 30
ROWS = [{"id": f"{n}", "prompt": f"the {WORDS[n % 6]}", "max_tokens": TOKENS} for n in range(48)]
SLOWLY = ["--max-num-seqs", 4, "--silence-timeout", 2]


def assert_undisturbed(ranks, model):
    results = ranks.results()
    assert [row["id"] for row in results] == [row["id"] for row in ROWS]
    for row, result in zip(ROWS, results, strict=True):
        assert result["token_ids"] == reference.greedy(model, row["prompt"], TOKENS)


def test_each_rank_is_killed_in_turn_and_every_row_is_written_once(ranks, model):
    command = ["--model", model("gemma3"), *EXACT, *SLOWLY, *ranks.files(ROWS), "--resume"]
    meeting = {"WORLD_SIZE": 2, "P2P_RENDEZVOUS": ranks.folder / "meeting"}
    first, last = (ranks.start(*command, env=meeting | {"RANK": rank}) for rank in range(2))
    first.wait_until(ranks.results)
    last.stop()
    first.wait_for("rank 1 is gone")
    written = len(ranks.results())
    last = ranks.start(*command, env=meeting | {"RANK": 1})
    first.wait_until(lambda: len(ranks.results()) > written + 8)

    first.stop()
    assert first.log.count("loading layers") == 1
    written = len(ranks.results())
    assert written < len(ROWS)
    first = ranks.start(*command, env=meeting | {"RANK": 0})
    assert f"{written} of {len(ROWS)} prompts are already answered" in first.succeeds().log
    assert last.succeeds().log.count("loading layers") == 1
    assert_undisturbed(ranks, model("gemma3"))


def test_ctrl_c_ends_the_stages_that_wait_for_a_lost_one(ranks, model):
    source = ["--model", model("llama"), *SLOWLY]
    first, middle, last = ranks.ring([*source, *ranks.files(ROWS)], source, source)
    first.wait_until(ranks.results)
    last.process.terminate()
    middle.wait_for("rank 1 is waiting for rank 2")
    first.wait_for("rank 2 was interrupted")
    first.process.send_signal(signal.SIGINT)
    assert first.process.wait(15) == 128 + signal.SIGINT
    assert "rank 0 was interrupted" in middle.fails(15)


def test_local_workers_that_are_killed_are_started_again_with_drafts_in_flight(ranks, model):
    flags = ["--stages", 2, "--speculate", "ngram", *EXACT, *SLOWLY, *ranks.files(ROWS)]
    run = ranks.start("--model", model("llama"), *flags)
    run.wait_until(ranks.results)
    for stage in (1, 0):
        run.child(f"worker-{stage}").kill()
        run.wait_until(lambda stage=stage: run.log.count("has formed again") == 2 - stage)
    run.succeeds()
    assert_undisturbed(ranks, model("llama"))


@pytest.mark.slow
def test_loading_has_a_deadline_of_its_own(ranks, model):
    source = ["--model", model("llama"), "--step-timeout", 0.01]
    for rank in ranks.ring(source, [*source, "--load-timeout", 0.01]):
        assert "rank 1 is stuck: loading or compiling" in rank.fails()
