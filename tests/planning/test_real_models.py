"""The models that people split, from their configs: sizes, and cuts that can run."""

import json
from itertools import accumulate

import pytest

from p2p.planning.devices import PRESETS, parse_gpus
from p2p.planning.placement import Deployment, best_estimate
from p2p.planning.stage import Stage
from p2p.planning.throughput import Link, Load
from p2p.shards.plan import check_split
from tests.cli.estimate.configs import ROOT, model_of
from tests.planning.made_up import gpu, members, placer

CONFIGS = {path.stem: json.loads(path.read_text()) for path in (ROOT / "examples/models").iterdir()}
# Meta's own FP8 release leaves all attention, and the first and last layers, in 16 bits.
KEPT = [f"model.layers.{n}.self_attn.{p}_proj" for n in range(126) for p in "qkvo"]
KEPT += [f"model.layers.{n}.mlp.{p}_proj" for n in (0, 125) for p in ("gate", "up", "down")]
CONFIGS["llama-3.1-405b-fbgemm"] = CONFIGS["llama-3.1-405b-fp8"] | {
    "quantization_config": {"quant_method": "fbgemm_fp8", "modules_to_not_convert": KEPT}
}
# Billions of parameters; GB of weights, with no MTP head; a token's KV cache; its bytes on a link.
SIZES = {
    "deepseek-v3": (671.0, 673.1, 61 * 576 * 2, 2 * 7168 * 2),
    "kimi-k2": (1026.4, 1029.2, 61 * 576 * 2, 2 * 7168 * 2),
    "qwen3-235b": (235.1, 470.2, 94 * 2 * 4 * 128 * 2, 2 * 4096 * 2),
    "gpt-oss-120b": (116.8, 65.2, 36 * 2 * 8 * 64 * 2, 2 * 2880 * 2),
    "llama-3.1-405b-fp8": (405.9, 410.1, 126 * 2 * 8 * 128 * 2, 16384 * 2),
    "llama-3.1-405b-fbgemm": (405.9, 487.2, 126 * 2 * 8 * 128 * 2, 16384 * 2),
}


@pytest.mark.parametrize("name", SIZES)
def test_weights_kv_cache_and_link_bytes(name):
    model, (billions, gigabytes, kv_bytes, link_bytes) = model_of(CONFIGS[name]), SIZES[name]
    whole = Stage(model, PRESETS["h100"], range(len(model.layers)))
    assert model.parameters / 1e9 == pytest.approx(billions, rel=0.001)
    assert whole.weight_bytes / 1e9 == pytest.approx(gigabytes, rel=0.003)
    assert (whole.kv_bytes(1), model.activation_bytes(False)) == (kv_bytes, link_bytes)


@pytest.mark.parametrize("name", SIZES)
def test_the_parameters_are_those_that_transformers_builds(name):
    import torch
    import transformers

    stated = {
        k: v for k, v in CONFIGS[name].items() if k not in ("quantization_config", "model_type")
    }
    kind = getattr(transformers, stated["architectures"][0])
    with torch.device("meta"):
        built = kind(kind.config_class(**stated)).num_parameters()
    assert model_of(CONFIGS[name]).parameters == pytest.approx(built, rel=0.001)


def estimated(model):
    deployment = Deployment(model, [parse_gpus("4xh100")] * 4, Link(0.02, 1e9), Load(64, 512, 256))
    return best_estimate(deployment)


def pooled(model):
    stages = placer(model).best(members({f"node-{n}": gpu(160) for n in range(8)}), 64)
    return tuple(stage.layers for stage in stages)


@pytest.mark.parametrize("name", SIZES)
def test_every_stage_of_an_estimate_and_of_a_pool_fits(name):
    model = model_of(CONFIGS[name])
    assert estimated(model).at_once == 64
    check_split(split := pooled(model), model.config)
    for stop, count in zip(accumulate(split), split, strict=True):
        assert Stage(model, PRESETS["h100"], range(stop - count, stop)).weight_bytes < 160 * 2**30


@pytest.mark.parametrize(
    "stated",
    [
        {"index_topk_freq": 4},
        {"index_topk_pattern": "FF" + ("SSSF" * 15)[:59]},
        {"indexer_types": ["full"] * 2 + (["shared"] * 3 + ["full"]) * 14 + ["shared"] * 3},
    ],
)
def test_no_cut_parts_a_layer_from_its_attention_indexer_unless_asked(stated):
    model = model_of(CONFIGS["deepseek-v3"], index_topk=2048, **stated)
    for split in (estimated(model).split, pooled(model)):
        assert {cut % 4 for cut in accumulate(split[:-1])} == {1}
    check_split((30, 31), model.config)


def test_only_some_models_are_kept_from_cpus():
    assert [name for name in SIZES if model_of(CONFIGS[name]).needs_a_gpu] == [
        "llama-3.1-405b-fbgemm"
    ]
