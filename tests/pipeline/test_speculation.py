"""Drafting changes how many trips an answer takes, and nothing in the answer."""

import itertools
import json
import math
import random
import re
from collections import Counter

import jsonschema
import pytest

from p2p.cli.bench.network import Network
from tests.pipeline.test_load import SCHEMA, WORDS
from tests.support import checkpoints, heads, reference
from tests.support.ranks import EXACT, Ranks

# Among so few tokens, text repeats itself often enough for lookups to be right now and then.
FEW = [70, 80, 90]
OF_FEW = "xdxnx"
SAMPLES = 600
HEAT = 2.0
COMPACT = {"backend": "xgrammar", "disable_any_whitespace": True}


def greedy_rows(count=16, tokens=40):
    rng = random.Random(1)
    shared = " ".join(rng.choices(WORDS, k=40))
    return [
        {
            "id": f"greedy-{n}",
            "prompt": " ".join([shared[: n % 2 * 999], *rng.choices(WORDS, k=rng.randint(1, 20))]),
            "max_tokens": rng.choice([1, 2, tokens, tokens]),
        }
        for n in range(count)
    ]


def mixed_rows():
    few = {"allowed_token_ids": FEW}
    kinds = {
        "few": few,
        "seeded": few | {"temperature": 1.5, "seed": 3, "n": 2},
        "nucleus": {"temperature": 0.7, "top_p": 0.8, "top_k": 5, "seed": 4},
        "penalised": few | {"frequency_penalty": 0.5, "repetition_penalty": 1.3},
        "present": {"presence_penalty": 2},
        "stopped": few | {"stop_token_ids": FEW[:1], "min_tokens": 9},
        "scored": few | {"logprobs": 2},
        "schema": {"json_schema": SCHEMA, "max_tokens": 100},
        "pattern": {"structured_outputs": {"regex": "(ab|abc){12}"}, "temperature": 1, "seed": 5},
    }
    return greedy_rows() + [
        {"id": f"{kind}-{n}", "prompt": " ".join(WORDS[n : n + 6]), "max_tokens": 40} | values
        for n in range(2)
        for kind, values in kinds.items()
    ]


def seeded_rows():
    return [row | {"temperature": 1, "seed": n} for n, row in enumerate(greedy_rows(8))]


def sampled_rows():
    """Many draws of four tokens, after a prompt that gives a lookup something to go on."""
    values = {"allowed_token_ids": FEW, "temperature": HEAT, "max_tokens": 4}
    return [{"id": str(n), "prompt": OF_FEW, "seed": n} | values for n in range(SAMPLES)]


def run_jobs(folder, stages, settings, jobs):
    """`jobs` gives each job's rows, the draft lengths to draw from, and any room for overlap."""
    small = {"dtype": "float32", "max_model_len": 256, "max_num_batched_tokens": 96}
    # With 20 blocks of 32 tokens, requests are preempted.
    engine = {"block_size": 32, "num_gpu_blocks_override": 20, "structured_outputs_config": COMPACT}
    engine |= settings.pop("engine_args", {})
    ring = {"world_size": stages, "rendezvous": folder / "meeting"}
    plan = {
        "settings": ring | small | {"max_num_seqs": 16, "engine_args": engine} | settings,
        "jobs": {},
    }
    with Ranks(folder) as ranks:
        for name, (rows, *more) in jobs.items():
            plan["jobs"][name] = [ranks.files(rows, name)[1], *more]
        (folder / "plan.json").write_text(json.dumps(plan, default=str))
        for rank in [
            ranks.start("plan.json", "results.json", number, script="tests/pipeline/drafting.py")
            for number in range(stages)
        ]:
            rank.succeeds()
    return json.loads((folder / "results.json").read_text())


@pytest.fixture(scope="module")
def by_lookup(tmp_path_factory, model):
    jobs = {
        "plain": (mixed_rows(), [0]),
        "drafting": (mixed_rows(), [0, 1, 3, 16, 16]),
        "sampled": (sampled_rows(), [4]),
        "overlapping": (mixed_rows(), [4], 0.9),
        "next turn": (greedy_rows(), [0]),
    }
    settings = {"model": model("llama"), "draft_tokens": 16, "layers": [1, 2, 3]}
    return run_jobs(tmp_path_factory.mktemp("lookup"), 3, settings, jobs)


@pytest.fixture(scope="module")
def by_model(tmp_path_factory, model):
    """The model drafts for itself, so a greedy guess is wrong only if the drafter lost track."""
    jobs = {
        "asleep": (greedy_rows(), [0]),
        "woken": (greedy_rows(), [0, 0, 1, 4, 8]),
        "plain": (mixed_rows(), [0]),
        "drafting": (mixed_rows(), [0, 1, 3, 8, 8]),
        "seeded": (seeded_rows(), [4]),
        "seeded trees": (seeded_rows(), [4], 1),
        "overlapping": (mixed_rows(), [4], 0.9, True),
        "next turn": (greedy_rows(), [0]),
    }
    settings = {"model": model("llama"), "draft_model": str(model("llama"))}
    return run_jobs(tmp_path_factory.mktemp("drafted"), 2, settings, jobs)


@pytest.fixture(params=["by_lookup", pytest.param("by_model", marks=pytest.mark.slow)])
def results(request):
    return request.getfixturevalue(request.param)


def tokens_of(job):
    return {id_: [each["token_ids"] for each in all_] for id_, all_ in job["answers"].items()}


def assert_greedy_as_unsplit(job, folder, rows):
    for row in rows:
        expected = reference.greedy(folder, row["prompt"], row["max_tokens"])
        assert tokens_of(job)[row["id"]] == [expected], row["id"]


def test_greedy_answers_are_the_unsplit_models_through_rejections_and_preemption(results, model):
    job = results["drafting"]
    assert job["preemptions"] > 0
    assert 50 < job["accepted"] < job["drafted"] - 50
    assert_greedy_as_unsplit(job, model("llama"), greedy_rows())


def test_seeds_penalties_stops_and_grammars_give_the_same_tokens_with_drafts_as_without(results):
    assert results["plain"]["drafted"] == 0
    assert tokens_of(results["drafting"]) == tokens_of(results["plain"])
    answers = results["drafting"]["answers"]
    jsonschema.validate(json.loads(answers["schema-0"][0]["text"]), SCHEMA)
    assert re.fullmatch("(ab|abc){12}", answers["pattern-0"][0]["text"])


def test_windows_that_overlap_and_branch_give_the_same_tokens_and_leave_a_true_cache(results):
    job = results["overlapping"]
    assert job["windows"]["overlapped"] > 100 and job["windows"]["branches"] > 30
    assert job["accepted"] > 50
    assert tokens_of(job) == tokens_of(results["plain"])
    assert any(results["next turn"]["cached"])
    assert tokens_of(results["next turn"]).items() <= tokens_of(job).items()


@pytest.mark.slow
def test_a_draft_model_samples_with_the_models_own_noise(by_model):
    chain, trees = by_model["seeded"], by_model["seeded trees"]
    assert chain["accepted"] == chain["drafted"] > 50
    assert tokens_of(trees) == tokens_of(chain)
    assert trees["accepted"] > 0.4 * sum(len(tokens) for [tokens] in tokens_of(trees).values())


def test_each_accepted_draft_has_its_logprobs(results):
    plain, drafting = (results[job]["answers"]["scored-0"][0] for job in ("plain", "drafting"))
    assert [entry["token_id"] for entry in drafting["logprobs"]] == drafting["token_ids"]
    expected = [entry["logprob"] for entry in plain["logprobs"]]
    assert [e["logprob"] for e in drafting["logprobs"]] == pytest.approx(expected, abs=1e-3)


def test_sampled_answers_keep_the_models_distribution(by_lookup, model):
    import torch

    job = by_lookup["sampled"]
    assert 0.1 * SAMPLES < job["accepted"] < job["drafted"] - 0.1 * SAMPLES
    seen = Counter(tuple(tokens) for [tokens] in tokens_of(job).values())

    unsplit, _ = reference.load(model("llama"))
    prompt = reference.encode(model("llama"), OF_FEW)
    answers = list(itertools.product(range(len(FEW)), repeat=4))
    with torch.no_grad():
        logits = unsplit(torch.tensor([prompt + [FEW[i] for i in a] for a in answers])).logits
    steps = (logits[:, len(prompt) - 1 : -1, FEW] / HEAT).log_softmax(-1)
    expected = SAMPLES * steps.gather(2, torch.tensor(answers)[..., None]).sum((1, 2)).exp()
    counts = torch.tensor([seen[tuple(FEW[i] for i in answer)] for answer in answers])

    common = expected >= 5
    counts, expected = (torch.cat([x[common], x[~common].sum()[None]]) for x in (counts, expected))
    chi_square, freedom = ((counts - expected) ** 2 / expected).sum(), len(counts) - 1
    assert freedom >= 20
    assert chi_square < freedom + 3.5 * math.sqrt(2 * freedom)


@pytest.mark.slow
def test_a_draft_model_that_slept_reads_what_it_missed_even_in_the_prefix_cache(by_model, model):
    assert by_model["asleep"]["drafted"] == 0
    assert by_model["woken"]["accepted"] == by_model["woken"]["drafted"] > 100
    assert_greedy_as_unsplit(by_model["woken"], model("llama"), greedy_rows())


@pytest.mark.slow
@pytest.mark.parametrize(
    "method, target, stages", [("eagle", "llama", 2), ("eagle3", "qwen3", 3), ("mtp", None, 2)]
)
def test_a_head_drafts_on_the_last_stage(method, target, stages, tmp_path, model):
    config = {"method": method, "num_speculative_tokens": 3}
    if target is None:  # A model's own head needs no flag.
        whole = heads.build_with_mtp(tmp_path / "model")
        with Ranks(tmp_path) as ranks:
            given = ranks.shard(whole, "--num-shards", stages)
    else:
        whole = given = model(target)
        config["model"] = heads.build_eagle(method, tmp_path / "head")
    rows = greedy_rows(8, 20)
    settings = {"model": given, "engine_args": {"speculative_config": config} if target else {}}
    jobs = {"alone": (rows, [0, 1, 3, 3]), "with lookups": (rows, [0, 1, 3, 3], 0, True)}
    for job in run_jobs(tmp_path, stages, settings, jobs).values():
        assert job["drafted"] > 50
        assert_greedy_as_unsplit(job, whole, rows)


@pytest.mark.slow
def test_a_head_of_unstated_length_runs_prompts_of_one_token_beside_running_ones(tmp_path):
    whole = heads.build_with_mtp(tmp_path / "model")
    rows = [{"id": c, "prompt": c, "max_tokens": 4 + 3 * n} for n, c in enumerate("abcdefgh")]
    no_table = {"num_speculative_tokens_per_batch_size": []}
    engine = {"spec_method": "mtp", "speculative_config": no_table}
    settings = {"model": whole, "max_num_seqs": 3, "engine_args": engine}
    job = run_jobs(tmp_path, 2, settings, {"short": (rows, [1])})["short"]
    assert job["drafted"] > 50
    assert_greedy_as_unsplit(job, whole, rows)


HYBRID_BLOCK = 64


def quoting_rows():
    """Each answer repeats its prompt, so drafts are right, and ends just past a block's edge."""
    rng = random.Random(2)
    rows = []
    for n in range(4):
        digits = "".join(rng.choices("0123456789", k=36 + n))
        quoted = digits[: HYBRID_BLOCK + 2 - len(digits)]
        forced = {"structured_outputs": {"regex": quoted}, "max_tokens": len(quoted)}
        rows.append({"id": digits + quoted, "prompt": digits} | forced)
    return rows


def next_turn_rows():
    return [{"id": row["id"], "prompt": row["id"], "max_tokens": 12} for row in quoting_rows()]


def repetitive_rows():
    few = {"allowed_token_ids": FEW, "max_tokens": 60}
    return [{"id": f"few-{n}", "prompt": " ".join(WORDS[n : n + 6])} | few for n in range(6)]


@pytest.fixture(scope="module")
def recurrent(tmp_path_factory, model):
    jobs = {
        "quoting": (quoting_rows(), [8]),
        "next turn": (next_turn_rows(), [0]),
        "plain": (repetitive_rows(), [0]),
        "crowded": (greedy_rows(4) + repetitive_rows(), [0, 1, 3, 8, 8]),
    }
    engine = {"block_size": HYBRID_BLOCK, "num_gpu_blocks_override": 100}
    settings = {"model": model("hybrid"), "speculate": "ngram", "draft_tokens": 8}
    return run_jobs(tmp_path_factory.mktemp("hybrid"), 2, settings | {"engine_args": engine}, jobs)


@pytest.mark.slow
def test_a_recurrent_state_is_cached_right_when_its_request_ends_on_accepted_drafts(
    recurrent, model
):
    assert recurrent["quoting"]["accepted"] > 60
    assert recurrent["next turn"]["cached"] == [HYBRID_BLOCK] * 4
    assert_greedy_as_unsplit(recurrent["next turn"], model("hybrid"), next_turn_rows())


@pytest.mark.slow
def test_a_hybrid_model_gives_the_unsplit_tokens_through_rejections_and_preemption(
    recurrent, model
):
    job = recurrent["crowded"]
    assert job["preemptions"] > 0
    assert 50 < job["accepted"] < job["drafted"] - 50
    assert_greedy_as_unsplit(job, model("hybrid"), greedy_rows(4))
    assert tokens_of(recurrent["plain"]).items() <= tokens_of(job).items()


@pytest.mark.slow
def test_a_far_ring_drafts_with_no_flag(ranks, model):
    code = "def area(width, height):\n    return width * height\n\n" * 3
    row = {"prompt": code, "max_tokens": 48}
    common = ["--model", model("smol"), "--world-size", 2, "--rendezvous", ranks.folder / "meet"]
    with Network(2, rtt_s=0.1) as network:
        flags = [*EXACT, *ranks.files([row])]
        first = ranks.start(*common, *flags, prefix=network.prefix(0))
        ranks.start(*common, "--rank", 1, prefix=network.prefix(1)).succeeds()
        assert int(re.search(r"speculation: (\d+) of", first.succeeds().log)[1]) > 10
    assert ranks.results()[0]["token_ids"] == reference.greedy(model("smol"), code, 48)


@pytest.mark.slow
def test_a_copy_that_has_lost_its_mtp_head_runs_with_no_flag(ranks, tmp_path):
    whole = checkpoints.build("qwen2", tmp_path / "model")
    expected = reference.greedy(whole, "the rain", 8)
    config = json.loads((whole / "config.json").read_text())
    config |= {"architectures": ["MiMoForCausalLM"], "num_nextn_predict_layers": 1}
    (whole / "config.json").write_text(json.dumps(config))
    files = ranks.files([{"prompt": "the rain", "max_tokens": 8}])
    ranks.start("--model", whole, "--stages", 2, *EXACT, *files).succeeds()
    assert ranks.results()[0]["token_ids"] == expected


def test_a_rank_that_was_not_given_the_draft_model_is_named_before_any_weights_load(ranks, model):
    common = ["--model", model("llama")]
    for rank in ranks.ring([*common, "--draft-model", model("qwen3")], common):
        assert re.search(r"--draft-model.*rank 1 has none.*give it to all", rank.fails())
        assert "loading" not in rank.log
