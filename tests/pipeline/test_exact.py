"""In float32, a split model's greedy tokens are those of Transformers."""

import json
import re
import shutil

import pytest

from tests.support import checkpoints, reference
from tests.support.ranks import EXACT

TOKENS = 24
PROMPTS = [
    "The capital of France is",
    "def add(a, b):",
    "a",
    # Longer than the tiny Gemma's window, and than a step's token budget.
    "It rained on the first day, and on the second the river rose over the fields. " * 4 + "Then",
    "Seven ships sailed north in the winter, and only",
]
ROWS = [{"prompt": prompt, "max_tokens": TOKENS} for prompt in PROMPTS]
SMALL_STEPS = ["--max-num-batched-tokens", 48, "--max-num-seqs", 8]

SIX = ["6", "3,3", "1,5", "2,2,2", "3,1,2"]
CUTS = {
    "smol": ["30", "15,15", "21,9", "10,10,10", "8,13,9"],
    "gpt2": ["12", "6,6", "1,11", "4,4,4", "5,2,5"],
    **dict.fromkeys(["llama", "qwen3", "gemma3"], SIX),
    "moe": ["6", "3,3", "1,4,1", "2,2,2", "3,1,2"],
    "glm-moe": ["2,4"],
    "nemotron": ["1,2,3"],
    "mixtral": ["4,2"],
    "llama-tied": ["3,3"],
    "llama-tied-head": ["3,3"],
}
EVERYDAY = {
    ("gpt2", "1,11"),
    ("gemma3", "3,1,2"),
    ("moe", "1,4,1"),
}
# These run with --stages.
BY_ONE_COMMAND = {("llama", "6"), ("llama", "3,1,2")}


def assert_exact(ranks, folder):
    expected = [reference.greedy(folder, prompt, TOKENS) for prompt in PROMPTS]
    assert [record["token_ids"] for record in ranks.results()] == expected


@pytest.mark.parametrize(
    ("kind", "cut"),
    [
        pytest.param(kind, cut, marks=() if (kind, cut) in EVERYDAY else pytest.mark.slow)
        for kind, cuts in CUTS.items()
        for cut in cuts
    ],
)
def test_greedy_tokens_equal_transformers(ranks, model, kind, cut):
    """Even cuts run from the whole model, uneven ones and tied heads from shards."""
    counts = cut.split(",")
    source = ["--model", model(kind), "--layers", cut]
    if len(set(counts)) > 1 or "tied" in kind:
        source = ["--model", ranks.shard(model(kind), "--num-shards", len(counts), "--layers", cut)]
    flags = [*EXACT, *SMALL_STEPS, *ranks.files(ROWS)]
    if (kind, cut) in BY_ONE_COMMAND:
        ranks.start(*source, "--stages", len(counts), *flags).succeeds()
    else:
        for rank in ranks.ring([*source, *flags], *[source] * (len(counts) - 1)):
            assert len(re.findall(r"\bready$", rank.succeeds().log, re.MULTILINE)) == 1
    assert_exact(ranks, model(kind))


@pytest.mark.parametrize(
    ("kind", "counts", "labelled"),
    [("gemma3", [1, 5], True), pytest.param("llama", [2, 3, 1], False, marks=pytest.mark.slow)],
)
def test_shards_made_by_prime_vllm_give_the_whole_models_tokens(
    ranks, model, kind, counts, labelled
):
    shards = checkpoints.build_prime_shards(
        model(kind), ranks.folder / "prime", counts, labelled=labelled
    )
    each = [["--model", shards / f"shard_{rank}"] for rank in range(len(counts))]
    each[0] += [*EXACT, *ranks.files(ROWS)]
    for rank in ranks.ring(*each):
        rank.succeeds()
    assert_exact(ranks, model(kind))


def test_a_hybrid_model_runs_with_stages_that_have_only_one_kind_of_layer(ranks, model):
    shards = ranks.shard(model("hybrid"), "--num-shards", 3, "--layers", "2,3,1")
    # Answers cross the edge of a block, and the second round finds its prompts' states cached.
    files = ranks.files([{"prompt": prompt, "max_tokens": 70} for prompt in PROMPTS * 2])
    ranks.run(3, ["--model", shards], "--max-num-seqs", 4, *EXACT, *files)
    expected = [reference.greedy(model("hybrid"), prompt, 70) for prompt in PROMPTS * 2]
    assert [record["token_ids"] for record in ranks.results()] == expected


def test_shards_stop_at_extra_end_ids_and_keep_their_template_once_the_source_is_gone(ranks, model):
    whole = model("llama-tied")
    messages = [{"role": "user", "content": "Where does this answer end?"}]
    unstopped = reference.greedy(whole, messages, TOKENS)
    end = next(n for n in range(5, TOKENS) if unstopped[n] not in unstopped[:n])
    source = shutil.copytree(whole, ranks.folder / "source")
    assert "chat_template" not in (source / "tokenizer_config.json").read_text()
    # top_k 1 makes sampling greedy, so the tokens also show that these defaults were used.
    generation = {"eos_token_id": [2, unstopped[end]], "do_sample": True, "top_k": 1}
    (source / "generation_config.json").write_text(json.dumps(generation))
    shards = ranks.shard(source, "--num-shards", 2)
    shutil.rmtree(source)

    rows = [{"messages": messages}]
    ranks.run(2, ["--model", shards], "--dtype=float32", *ranks.files(rows))
    [record] = ranks.results()
    assert (record["token_ids"], record["finish_reason"]) == (unstopped[: end + 1], "stop")
