"""Latent attention and gated delta layers keep their caches right, whatever befalls a request."""

import json
import re

import pytest

from tests.conformance import tiny
from tests.pipeline.test_speculation import FEW, WORDS, run_jobs
from tests.support.ranks import EXACT, Ranks

LATENT, DELTA = "DeepseekV3ForCausalLM", "Qwen3NextForCausalLM"
SHARED = " ".join(WORDS * 4)
PROMPTS = [f"{SHARED} {word}" for word in WORDS[:3]] + WORDS[3:6]
ROWS = [{"prompt": prompt, "max_tokens": 40, "ignore_eos": True} for prompt in PROMPTS]

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", params=[LATENT, DELTA])
def built(request, tmp_path_factory):
    """Its folder, and Transformers' tokens for each row."""
    from transformers import AutoTokenizer

    model = tiny.build(request.param, folder := tmp_path_factory.mktemp("model"))
    tokenizer = AutoTokenizer.from_pretrained(folder)
    return folder, [tiny.greedy(model, tokenizer(prompt).input_ids, 40) for prompt in PROMPTS]


def test_prompts_in_pieces_cached_prefixes_preemption_and_drafts(tmp_path, built):
    folder, expected = built
    rows = [row | {"id": str(n)} for n, row in enumerate(ROWS * 2)]
    few = [row | {"allowed_token_ids": FEW} for row in rows[:6]]
    jobs = {"plain": (rows, [0]), "few": (few, [0]), "drafting": (few, [1, 3, 3])}
    is_delta = "linear_attention" in (folder / "config.json").read_text()
    engine = {"enable_prefix_caching": True, "num_gpu_blocks_override": 24 if is_delta else 14}
    settings = {"model": folder, "speculate": "ngram", "draft_tokens": 3, "engine_args": engine}
    found = run_jobs(tmp_path, 2, settings, jobs)
    plain = found["plain"]
    assert [plain["answers"][row["id"]][0]["token_ids"] for row in rows] == expected * 2
    assert max(plain["cached"]) > 0
    assert plain["preemptions"] > 0
    assert found["drafting"]["answers"] == found["few"]["answers"]
    assert 0 < found["drafting"]["accepted"] < found["drafting"]["drafted"]


def test_a_lost_stage_changes_no_token(tmp_path, built):
    folder, expected = built
    with Ranks(tmp_path) as ranks:
        flags = ["--stages", 2, "--max-num-seqs", 4, *EXACT, *ranks.files(ROWS * 3)]
        run = ranks.start("--model", folder, *flags)
        run.wait_until(ranks.results)
        run.child("worker-1").kill()
        assert re.search("has formed again", run.succeeds().log)
        assert [record["token_ids"] for record in ranks.results()] == expected * 3


def test_a_state_that_is_kept_in_the_middle_of_a_step_serves_the_next_request(tmp_path):
    """vLLM asks for such states only in bfloat16, so logprobs are compared, and not tokens."""
    tiny.build("Qwen3_5ForCausalLM", folder := tmp_path / "model")
    asked = {"max_tokens": 1, "logprob_token_ids": list(range(3, 103))}
    rows = [{"prompt": f"{SHARED} {SHARED} {word}"} | asked for word in ("rain", "rain", "stone")]
    flags = ["--model", folder, "--stages", 2, "--dtype", "bfloat16", "--max-num-seqs", 1]
    scores = []
    with Ranks(tmp_path) as ranks:
        for cached in (True, False):
            caching = f"--engine-arg=enable_prefix_caching={json.dumps(cached)}"
            ranks.start(*flags, "--temperature=0", caching, *ranks.files(rows, cached)).succeeds()
            tops = (record["logprobs"][0]["top"] for record in ranks.results(cached))
            scores.append([{each["token_id"]: each["logprob"] for each in top} for top in tops])
    for cached, fresh in zip(*scores, strict=True):
        assert sum(abs(cached[n] - fresh[n]) for n in range(3, 103)) / 100 < 0.1
