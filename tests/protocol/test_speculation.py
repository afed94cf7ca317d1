"""The speculation flags, and what each rank must be given."""

import json

import pytest

from p2p.errors import P2PError
from p2p.node.draft_model import find_draft_model
from p2p.protocol import speculation
from p2p.protocol.speculation import by_default
from p2p.settings import Settings


def asked(stages=2, **settings):
    given = Settings(**settings)
    flags = given.speculate, given.draft_model, given.draft_tokens
    return speculation.asked_for(given.engine_options, *flags, stages)


def by_vllm(**config):
    return {"engine_args": {"speculative_config": config}}


@pytest.mark.parametrize(
    "settings, expected",
    [
        ({}, None),
        ({"draft_tokens": 3}, None),
        ({"speculate": "off", "draft_model": "small"}, None),
        ({"speculate": "ngram"}, {"method": "ngram", "num_speculative_tokens": 16}),
        (by_vllm(model="ngram"), {"method": "ngram", "num_speculative_tokens": 16}),
        ({"draft_model": "m", "draft_tokens": 2}, {"model": "m", "num_speculative_tokens": 2}),
        (by_vllm(method="mtp"), {"method": "mtp"}),
        (
            {"draft_model": "head", "engine_args": {"spec-method": "eagle3", "spec_tokens": 2}},
            {"method": "eagle3", "model": "head", "num_speculative_tokens": 2},
        ),
    ],
)
def test_flags_and_vllms_options_make_one_config(settings, expected):
    assert asked(**settings) == expected


@pytest.mark.parametrize(
    "settings, cause",
    [
        ({"speculate": "ngram", "draft_model": "small"}, "takes no draft model"),
        ({"speculate": "ngram", **by_vllm(method="mtp")}, "clashes"),
        ({"engine_args": {"speculative_config": "mtp"}}, "JSON object"),
        (by_vllm(model=["a"]), "must be text"),
        (by_vllm(method="mtp", num_speculative_tokens=500), "from 1 to 32"),
        (by_vllm(method="mtp", num_speculative_tokens="2"), "from 1 to 32"),
        (by_vllm(method="mtp", enable_adaptive_verification=True), "only with one stage"),
    ],
)
def test_a_config_that_cannot_work_is_refused(settings, cause):
    with pytest.raises(P2PError, match=cause):
        asked(**settings)


@pytest.mark.parametrize("most", range(1, speculation.MAX_DRAFT_TOKENS + 1))
def test_the_schedule_shortens_drafts_as_batches_grow_and_ends_with_none(most):
    config = speculation.with_schedule({"num_speculative_tokens": most})
    firsts, lasts, lengths = zip(*config["num_speculative_tokens_per_batch_size"], strict=True)
    assert firsts == (1, *(last + 1 for last in lasts[:-1]))
    assert lengths == (*speculation.lengths(most), 0)
    assert lengths[0] == most


def folder_with(path, config, *files):
    path.mkdir()
    (path / "config.json").write_text(config)
    for name in files:
        (path / name).touch()
    return str(path)


def test_ranks_agree_on_a_draft_model_by_its_config_and_only_the_last_needs_weights(tmp_path):
    def found(name, config, *files, last=False, **more):
        model = folder_with(tmp_path / name, config, *files)
        return find_draft_model(Settings(draft_model=model, **more), last).to_match

    config = json.dumps({"hidden_size": 8})
    first = found("here", "\ufeff" + config, draft_tokens=3)
    assert first == found("there", config, "model.safetensors", last=True)
    assert first != found("other", config.replace("8", "9"))
    assert str(tmp_path) not in str(first)
    with pytest.raises(P2PError, match=r"the draft model: .*bare has no weights"):
        found("bare", config, last=True)
    with pytest.raises(P2PError, match=r"the draft model: .*config.json"):
        found("broken", "{")


@pytest.mark.parametrize(
    "options, has_head, tried",
    [
        ({}, False, [("ngram", 16)]),
        ({"max_model_len": -1}, True, [("mtp", 8), ("mtp", None), ("ngram", 16)]),
        ({"max_num_batched_tokens": 16}, False, [("ngram", 2)]),
        ({"max_model_len": 7}, True, []),
    ],
)
def test_the_default_is_a_models_own_head_or_lookups_that_fit_a_step(options, has_head, tried):
    configs = by_default(options, None, has_head)
    assert [(each["method"], each.get("num_speculative_tokens")) for each in configs] == tried
