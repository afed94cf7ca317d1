"""The sizes that a config gives."""

import pytest

from p2p.cli.estimate.reading import read_model
from p2p.planning.devices import PRESETS, parse_gpus
from p2p.planning.stage import Stage, Step
from p2p.shards.cut import plan_cut
from tests.cli.estimate.configs import MIXTURE, QWEN, model_of

LATENT = {
    "kv_lora_rank": 512,
    "q_lora_rank": 1536,
    "qk_rope_head_dim": 64,
    "qk_nope_head_dim": 128,
    "v_head_dim": 128,
    "num_key_value_heads": 40,
}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 2048}


def whole(model, device=PRESETS["h100"]):
    return Stage(model, device, range(len(model.layers)))


@pytest.mark.parametrize("file", ["", "config.json"])
def test_each_stages_weights_and_kv_cache_match_a_real_checkpoints(smol, file):
    plan, model = plan_cut(str(smol), [1] * 3), read_model(str(smol / file))
    for real in map(plan.stage, range(3)):
        stage = Stage(model, PRESETS["h100"], real.layers)
        assert stage.weight_bytes == pytest.approx(real.weight_bytes, rel=0.001)
        assert stage.kv_bytes(1) == real.kv_bytes_per_token


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("qwen3", {}),
        ("starcoder2", {"tie_word_embeddings": True}),
        ("mixtral", {"num_local_experts": 4, "num_experts_per_tok": 2}),
        (
            "qwen3_moe",
            EXPERTS | {"num_experts": 8, "mlp_only_layers": [1], "decoder_sparse_step": 2},
        ),
        ("qwen2_moe", EXPERTS | {"num_experts": 8, "shared_expert_intermediate_size": 4096}),
        ("deepseek_v3", LATENT | EXPERTS | {"n_routed_experts": 8, "first_k_dense_replace": 1}),
    ],
)
def test_the_parameter_count_is_that_of_the_model_that_transformers_builds(kind, settings):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    stated = {key: value for key, value in QWEN.items() if key != "head_dim"}
    config = AutoConfig.for_model(kind, **stated | {"num_hidden_layers": 4} | settings)
    with torch.device("meta"):
        built = AutoModelForCausalLM.from_config(config).num_parameters()
    assert model_of(config.to_dict()).parameters == pytest.approx(built, rel=0.001)


@pytest.mark.parametrize(
    ("settings", "tokens"),
    [
        ({}, 40 * 1000),
        ({"sliding_window": 100}, 40 * 100),
        ({"sliding_window": 100, "use_sliding_window": False}, 40 * 1000),
        ({"sliding_window": 100, "sliding_window_pattern": 4}, 30 * 100 + 10 * 1000),
        ({"sliding_window": 100, "layer_types": ["sliding_attention", "x"] * 20}, 20 * 1100),
        ({"num_kv_shared_layers": 10}, 30 * 1000),
    ],
)
def test_windows_and_shared_caches_hold_fewer_tokens(settings, tokens):
    assert whole(model_of(**settings)).kv_bytes(1000) == tokens * 2 * 8 * 128 * 2


def test_latent_attention_has_a_small_cache_that_every_gpu_of_a_stage_copies():
    model = model_of(**LATENT)
    assert whole(model).kv_bytes(1) == 40 * 576 * 2
    assert whole(model, parse_gpus("4xh100")).kv_bytes(1) == 4 * 40 * 576 * 2


@pytest.mark.parametrize(
    ("stated", "attention_bits", "mlp_bits"),
    [
        ({"quant_method": "fp8", "ignored_layers": ["lm_head", "visual.blocks.0.mlp"]}, 8, 8),
        ({"quant_method": "awq", "bits": 4, "group_size": 128}, 4.16, 4.16),
        ({"quant_method": "gptq", "bits": 8, "group_size": -1}, 8, 8),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, 4.5, 4.5),
        (
            {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn"]},
            16,
            4.25,
        ),
        (
            {"quant_method": "fbgemm_fp8", "modules_to_not_convert": ["layers.0.mlp.down_proj"]},
            8,
            16,
        ),
        (
            {"quant_method": "fbgemm_fp8", "modules_to_not_convert": ["layers.1.mlp.down_proj"]},
            8,
            8,
        ),
        (
            {
                "quant_method": "compressed-tensors",
                "config_groups": {"group_0": {"weights": {"num_bits": 8, "type": "float"}}},
                "ignore": ["re:.*self_attn.*", "re:.*mlp.gate$"],
            },
            16,
            8,
        ),
    ],
)
def test_quantized_weights_are_smaller_unless_they_are_skipped(stated, attention_bits, mlp_bits):
    model = model_of(quantization_config=stated)
    bits = [part.precision.bits for part in model.layers[0].matrices]
    assert bits == pytest.approx([attention_bits, mlp_bits], abs=0.01)
    assert model.head.size == model_of().head.size


def test_a_step_reads_only_the_experts_that_its_tokens_choose():
    stage = Stage(model_of(MIXTURE), PRESETS["h100"], range(1, 2))
    *others, experts = stage.model.layers[1].matrices

    def share_read(tokens):
        seconds = stage.seconds(Step(tokens, 0, 0, 1))["memory bandwidth"]
        return (seconds * stage.device.bytes_per_s - sum(p.size for p in others)) / experts.size

    assert share_read(1) == pytest.approx(4 / 64, rel=0.03)
    assert share_read(16) == pytest.approx(1 - (60 / 64) ** 16, rel=0.03)


@pytest.mark.parametrize(
    ("architecture", "exact", "int8"),
    [("LlamaForCausalLM", 2, 34 / 32), ("Qwen3ForCausalLM", 4, 34 / 32), ("Other", 4, 68 / 32)],
)
def test_a_tokens_bytes_on_the_link_follow_the_architecture(architecture, exact, int8):
    model = model_of(architectures=[architecture])
    assert [model.activation_bytes(packed) for packed in (False, True)] == [
        5120 * exact,
        5120 * int8,
    ]
