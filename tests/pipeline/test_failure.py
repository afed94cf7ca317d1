"""When a run fails for good, every rank says why and exits non-zero, and leaves no process."""

import os
import re
import shutil
import signal
import time

import psutil
import pytest
from safetensors.numpy import load_file, save_file

from tests.support.ranks import EXACT, is_running

NOTICED_WITHIN_S = 15
QUICK = {"id": "quick", "prompt": "the rain", "max_tokens": 2}
ENDLESS = [QUICK, *({"prompt": f"{n}", "max_tokens": 500, "ignore_eos": True} for n in range(400))]
SLOWLY = ["--max-num-seqs", 4]


def assert_all_end(processes):
    deadline = time.monotonic() + NOTICED_WITHIN_S
    while any(map(is_running, processes)):
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.parametrize(
    ("victim", "patience_s"),
    [(1, 0), *(pytest.param(*case, marks=pytest.mark.slow) for case in ((0, 1), (2, 1)))],
)
def test_a_rank_that_is_killed_and_does_not_return_is_named_and_finished_rows_are_kept(
    ranks, model, victim, patience_s
):
    source = ["--model", model("llama"), "--rejoin-timeout", patience_s, "--silence-timeout", 3]
    ring = ranks.ring([*source, *EXACT, *SLOWLY, *ranks.files(ENDLESS)], source, source)
    ring[0].wait_until(ranks.results)
    ring.pop(victim).process.kill()
    for rank in ring:
        assert f"rank {victim} is gone" in rank.fails(NOTICED_WITHIN_S)
    assert ranks.results()[0]["id"] == "quick"


def test_a_rank_that_dies_while_the_other_is_still_loading_is_named(ranks, model):
    first, second = ranks.ring(*[["--model", model("llama"), "--rejoin-timeout", 0]] * 2, cold=True)
    first.wait_for("loading layers")
    second.process.terminate()
    assert "rank 1 was interrupted" in first.fails(NOTICED_WITHIN_S)
    assert second.process.wait(NOTICED_WITHIN_S) == 128 + signal.SIGTERM


def test_ctrl_c_ends_every_stage_and_keeps_finished_rows(ranks, model):
    run = ranks.start(
        "--model", model("llama"), "--stages", 2, *EXACT, *SLOWLY, *ranks.files(ENDLESS)
    )
    run.wait_until(ranks.results)
    children = psutil.Process(run.process.pid).children(recursive=True)
    assert children
    os.killpg(run.process.pid, signal.SIGINT)
    assert run.process.wait(30 + NOTICED_WITHIN_S) == 128 + signal.SIGINT
    assert not any(map(is_running, children))
    assert "Traceback" not in run.log
    first, *others = ranks.results()
    assert first["id"] == "quick"
    assert 3 <= len(others) < 400  # those that were running were finished, and no more begun
    assert {row["completion_tokens"] for row in others} == {500}


@pytest.mark.parametrize("under_uv", [False, True])
def test_sigkill_to_the_first_process_ends_its_children(ranks, model, under_uv):
    prefix = ["uv", "run", "--no-project"] if under_uv else []
    run = ranks.start("--model", model("llama"), "--stages", 3, prefix=prefix)
    for stage in range(3):
        run.child(f"worker-{stage}")
    children = psutil.Process(run.process.pid).children(recursive=True)
    assert len(children) >= 5 + under_uv
    run.process.kill()
    assert_all_end(children)


def test_a_worker_that_is_killed_before_the_ring_has_run_ends_the_run(ranks, model):
    run = ranks.start("--model", model("llama"), "--stages", 2)
    run.child("worker-1").kill()
    assert "rank 1's worker was killed" in run.fails(NOTICED_WITHIN_S)


@pytest.mark.parametrize(
    ("layer", "stages", "culprit"),
    [
        (1, 2, 0),
        pytest.param(3, 3, 1, marks=pytest.mark.slow),
        pytest.param(5, 2, 1, marks=pytest.mark.slow),
        pytest.param(1, 1, 0, marks=pytest.mark.slow),
    ],
)
def test_nan_is_an_error_that_names_the_stage_and_stores_nothing(
    ranks, model, layer, stages, culprit
):
    damaged = shutil.copytree(model("llama"), ranks.folder / "damaged")
    tensors = load_file(damaged / "model.safetensors")
    tensors[f"model.layers.{layer}.mlp.down_proj.weight"][0, 0] = float("nan")
    save_file(tensors, damaged / "model.safetensors", metadata={"format": "pt"})
    source = ["--model", damaged]
    for rank in ranks.ring([*source, *EXACT, *ranks.files([QUICK])], *[source] * (stages - 1)):
        assert f"rank {culprit} produced NaN" in rank.fails()
    assert ranks.results() == []


@pytest.mark.parametrize("title", ["node", "forks"])
def test_the_run_ends_with_a_reason_if_the_leaders_node_or_fork_server_is_killed(
    ranks, model, title
):
    run = ranks.start("--model", model("llama"), "--stages", 2, *SLOWLY, *ranks.files(ENDLESS))
    run.wait_until(ranks.results)
    children = psutil.Process(run.process.pid).children(recursive=True)
    run.child(title).kill()
    assert re.search("node was killed|that starts them has ended", run.fails(NOTICED_WITHIN_S))
    assert_all_end(children)


@pytest.mark.parametrize("rank", [0, 1])
def test_a_rank_with_no_peer_and_no_terminal_says_what_to_set(ranks, model, rank):
    ring = ["--rank", rank, "--world-size", 2, "--iroh-relay", "off", "--key-file", "key"]
    assert "Set IROH_PEER_ID" in ranks.start("--model", model("llama"), *ring, cold=True).fails()


def test_too_little_memory_names_the_stage_and_what_to_lower(ranks, model):
    source = ["--model", model("llama")]
    for rank in ranks.ring(source, [*source, "--engine-arg", "kv_cache_memory_bytes=100000"]):
        error = rank.fails()
        assert "rank 1 ran out of memory" in error
        assert "--max-model-len" in error


def test_a_truncated_shard_stops_every_rank_and_is_named(ranks, model):
    shards = ranks.shard(model("llama"), "--num-shards", 2)
    [file] = (shards / "shard_1").glob("*.safetensors")
    os.truncate(file, file.stat().st_size - 100)
    assert file.name in ranks.start("--model", shards, "--stages", 2).fails()


def test_a_whole_model_that_lacks_a_tensor_is_refused_by_name(ranks, model):
    damaged = shutil.copytree(model("llama"), ranks.folder / "damaged")
    tensors = load_file(damaged / "model.safetensors")
    del tensors["model.layers.4.mlp.down_proj.weight"]
    save_file(tensors, damaged / "model.safetensors", metadata={"format": "pt"})
    assert "layers.4.mlp.down_proj" in ranks.start("--model", damaged, "--stages", 2).fails()
