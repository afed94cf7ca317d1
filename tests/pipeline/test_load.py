"""One busy run through three stages, and what must hold of each request in it.

Steps are small, few requests run at once so that the rest arrive staggered, and rank 1 has a KV
cache so small that requests are preempted.
"""

import json
import random
import re
from types import SimpleNamespace

import jsonschema
import pytest

from tests.support import reference
from tests.support.ranks import EXACT, Ranks

WORDS = "the rain in late autumn fell on stone roads and no one had seen such a season".split()  # noqa: SIM905
SCHEMA = {
    "type": "object",
    "properties": {"colour": {"enum": ["red", "green"]}, "ripe": {"type": "boolean"}},
    "required": ["colour", "ripe"],
    "additionalProperties": False,
}
WIDE = "東京🙂é"
LONG = " ".join(WORDS * 3)
SEEDED = {"id": "seeded", "prompt": "the rain", "n": 4, "seed": 7, "temperature": 1.0}
TOKENS = 12
# Two layers' keys and values, in float32, for 640 tokens.
SMALL_CACHE = 2 * 2 * 64 * 4 * 640


def free_rows():
    rng = random.Random(0)
    prefixes = [" ".join(rng.choices(WORDS, k=k)) for k in (0, 1, 12, 30)]
    return [
        {
            "id": f"free-{n}",
            "prompt": " ".join([rng.choice(prefixes), *rng.choices(WORDS, k=rng.randint(1, 25))]),
            "max_tokens": rng.choice([1, 2, 6, 12, 40]),
        }
        for n in range(256)
    ]


def all_rows():
    free = free_rows()
    schemas = [
        {"id": f"schema-{n}", "prompt": word, "json_schema": SCHEMA, "max_tokens": 100}
        | {"temperature": n % 2}
        for n, word in enumerate(WORDS[:12])
    ]
    return [
        *(row for pair in zip(schemas, free, strict=False) for row in pair),
        SEEDED,
        {"id": "too-long", "prompt": LONG * 10},
        {"id": "bad-regex", "prompt": "the", "structured_outputs": {"regex": "("}},
        {"id": "scored", "prompt": LONG, "logprobs": 3, "prompt_logprobs": 2},
        {"id": "chosen", "prompt": "a b c", "prompt_logprob_token_ids": [[5, 6], [7, 8], [9, 10]]},
        {"id": "wide", "prompt": "the", "structured_outputs": {"choice": [WIDE]}, "max_tokens": 30},
        {"id": "penalised", "prompt": "the rain", "frequency_penalty": 2, "max_tokens": 60},
        *free[len(schemas) :],
        SEEDED | {"id": "seeded-again"},
    ]


@pytest.fixture(scope="module")
def run(tmp_path_factory, model):
    with Ranks(tmp_path_factory.mktemp("load")) as ranks:
        shards = ranks.shard(model("llama"), "--num-shards", 3, "--layers", "1,2,3")
        rows = all_rows()
        small_steps = ["--max-num-batched-tokens", 64, "--max-num-seqs", 24]
        compact = (
            'structured_outputs_config={"backend": "xgrammar", "disable_any_whitespace": true}'
        )
        ring = ranks.ring(
            [
                *("--model", shards, *EXACT, "--max_tokens", TOKENS, "--max-model-len", 256),
                *(*small_steps, "--engine-arg", compact, *ranks.files(rows)),
            ],
            [
                *("--model", shards / "shard_1", "--dtype", "bfloat16", "--max-model-len", 128),
                *("--engine-arg", f"kv_cache_memory_bytes={SMALL_CACHE}"),
                *("--prompt-file", "missing.jsonl", "--output-file", "never.jsonl"),
            ],
            ["--model", shards / "shard_2"],
        )
        logs = [rank.succeeds().log for rank in ring]
        records = ranks.results()
        by_id = {}
        for record in records:
            by_id.setdefault(record["id"], []).append(record)
        return SimpleNamespace(
            rows=rows, records=records, by_id=by_id, logs=logs, folder=ranks.folder
        )


def test_each_of_256_mixed_prompts_equals_that_prompt_run_alone(run, model):
    for row in free_rows():
        [record] = run.by_id[row["id"]]
        assert record["token_ids"] == reference.greedy(
            model("llama"), row["prompt"], row["max_tokens"]
        ), row["id"]


def test_the_run_had_several_steps_in_flight_and_names_the_stage_that_forced_preemption(run):
    assert int(re.search(r"most steps in flight: (\d+)", run.logs[0])[1]) >= 3
    assert re.search(r"preempted and computed again \d+ times.* on rank 1", run.logs[0])


def test_results_are_one_line_a_completion_in_input_order(run):
    expected = [(row["id"], index) for row in run.rows for index in range(row.get("n", 1))]
    assert [(record["id"], record["index"]) for record in run.records] == expected


def test_the_run_shows_its_links_its_progress_and_its_rate(run):
    assert all(re.search(r"link .*: direct, round trip", log) for log in run.logs)
    assert f"{len(run.rows)}/{len(run.rows)}" in run.logs[0]
    assert run.logs[0].endswith(" tokens/s\n")


def test_a_later_rank_adopts_rank_0s_settings_and_says_what_it_ignores(run):
    assert "ignoring --prompt-file, --output-file" in run.logs[1]
    assert "rank 0's dtype (float32), not this rank's (bfloat16)" in run.logs[1]
    assert "rank 0's max_model_len (256), not this rank's (128)" in run.logs[1]
    assert not (run.folder / "never.jsonl").exists()
    assert "warning" not in run.logs[2]


def test_a_cold_burst_of_schema_requests_among_free_ones_all_validate(run):
    answers = [r["completion"] for r in run.records if r["id"].startswith("schema-")]
    assert len(answers) == 12
    for answer in answers:
        jsonschema.validate(json.loads(answer), SCHEMA)


def test_requests_that_the_engine_refuses_get_error_records(run):
    errors = {r["id"]: r["error"] for r in run.records if r["finish_reason"] == "error"}
    assert errors.keys() == {"too-long", "bad-regex"}
    assert "256" in errors["too-long"]


def test_logprobs_have_one_entry_a_token_across_prefill_chunks(run, model):
    [record] = run.by_id["scored"]
    prompt = reference.encode(model("llama"), LONG)
    assert len(prompt) > 64
    first, *entries = record["prompt_logprobs"] + record["logprobs"]
    tokens = prompt + record["token_ids"]
    assert first is None
    assert [entry["token_id"] for entry in entries] == tokens[1:]
    expected = reference.logprobs(model("llama"), tokens)
    assert [entry["logprob"] for entry in entries] == pytest.approx(expected, abs=1e-3)
    assert {len(entry["top"]) for entry in record["logprobs"]} == {3}


def test_chosen_tokens_are_scored_at_each_prompt_position(run, model):
    [record] = run.by_id["chosen"]
    prompt = reference.encode(model("llama"), "a b c")
    expected = [reference.logprobs(model("llama"), [*prompt[:2], token])[-1] for token in (7, 8)]
    assert record["prompt_token_id_logprobs"][1] == pytest.approx(expected, abs=1e-3)


def test_a_character_whose_bytes_span_tokens_arrives_whole(run):
    [record] = run.by_id["wide"]
    assert record["completion"] == WIDE
    assert record["completion_tokens"] > len(WIDE) + 1
    assert WIDE.encode() in (run.folder / "run.jsonl").read_bytes()


def test_a_seed_with_four_completions_repeats_on_one_stage_and_on_three(run, ranks, model):
    rows = [row for row in run.rows if row["id"] in ("seeded", "penalised")]
    alone = ["--model", model("llama"), *EXACT, "--max-tokens", TOKENS, *ranks.files(rows)]
    ranks.start(*alone, env={"RANK": 0, "WORLD_SIZE": 1}).succeeds()
    *unsplit, penalised = [record["token_ids"] for record in ranks.results()]

    assert len(set(map(tuple, unsplit))) == 4
    for id_ in ("seeded", "seeded-again"):
        assert [record["token_ids"] for record in run.by_id[id_]] == unsplit
    assert run.by_id["penalised"][0]["token_ids"] == penalised
    assert penalised != reference.greedy(model("llama"), "the rain", 60)
