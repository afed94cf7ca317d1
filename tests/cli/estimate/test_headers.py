"""Sizes from safetensors headers, for models whose config does not settle them."""

import json
import math
import os
import shutil

import pytest

from p2p.cli.estimate.reading import read_model
from p2p.cli.main import main
from p2p.planning.devices import PRESETS
from p2p.planning.stage import Stage
from p2p.shards.cut import plan_cut

WIDTH, INNER, VOCABULARY = 1024, 2048, 512
CONFIG = {
    "num_hidden_layers": 2,
    "hidden_size": WIDTH,
    "intermediate_size": INNER,
    "num_attention_heads": 8,
    "vocab_size": VOCABULARY,
    "tie_word_embeddings": False,
}
TABLES = dict.fromkeys(["model.embed_tokens.weight", "lm_head.weight"], ("BF16", VOCABULARY, WIDTH))
ELEMENT_BYTES = {"BF16": 2, "F32": 4, "I32": 4, "U8": 1, "I8": 1, "F8_E4M3": 1}

# For a matrix of these rows and columns: each stored tensor's type and shape.
SCHEMES = {
    "plain": lambda r, c: {"weight": ("BF16", r, c)},
    "fp8": lambda r, c: {"weight": ("F8_E4M3", r, c), "weight_scale": ("F32", r, 1)},
    "nvfp4": lambda r, c: {"weight": ("U8", r, c // 2), "weight_scale": ("F8_E4M3", r, c // 16)},
    "fp4": lambda r, c: {"weight": ("I8", r, c // 2), "scale": ("U8", r, c // 32)},
    "int4": lambda r, c: {"weight_packed": ("I32", r, c // 8), "weight_scale": ("BF16", r, 8)},
}


def matrices(module, scheme, **shapes):
    return {
        f"model.layers.{module}.{name}_proj.{leaf}": stored
        for name, shape in shapes.items()
        for leaf, stored in SCHEMES[scheme](*shape).items()
    }


def attention(layer, scheme="plain", kv=WIDTH):
    square, narrow = (WIDTH, WIDTH), (kv, WIDTH)
    return matrices(f"{layer}.self_attn", scheme, q=square, k=narrow, v=narrow, o=square)


def mlp(module, scheme="plain", inner=INNER):
    return matrices(module, scheme, gate=(inner, WIDTH), up=(inner, WIDTH), down=(WIDTH, inner))


def save(folder, tensors, **settings):
    """A checkpoint of zeros that takes no room on disk. Returns the bytes of its tensors."""
    header, end = {}, 0
    for name, (dtype, *shape) in (TABLES | tensors).items():
        start, end = end, end + math.prod(shape) * ELEMENT_BYTES[dtype]
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    (folder / "model.safetensors").write_bytes(len(text).to_bytes(8, "little") + text)
    os.truncate(folder / "model.safetensors", 8 + len(text) + end)
    (folder / "config.json").write_text(json.dumps(CONFIG | settings))
    return end


@pytest.fixture
def figures(values):
    def of(model):
        found = values("--model", model, "--devices", "h100")
        return found["sizes_from"], found["parameters"], found["stages"][0]["weight_bytes"]

    return of


def parameters(count):
    return pytest.approx(count + 2 * VOCABULARY * WIDTH, abs=2)


@pytest.mark.parametrize(
    ("settings", "second_attends"),
    [
        (
            {
                "block_configs": [
                    {"attention": {"n_heads_in_group": 4}, "ffn": {"ffn_mult": 3}},
                    {"attention": {"no_op": True}, "ffn": {"ffn_mult": 0.375}},
                ]
            },
            False,
        ),
        ({"per_layer_config": {"0": {"num_key_value_heads": 2}}}, True),
    ],
)
def test_layers_that_differ_have_their_own_weights_and_kv_cache(
    settings, second_attends, figures, tmp_path
):
    tensors = attention(0, kv=256) | mlp("0.mlp") | mlp("1.mlp", inner=256)
    size = save(tmp_path, tensors | (attention(1) if second_attends else {}), **settings)
    assert figures(tmp_path) == ("headers", pytest.approx(size / 2, abs=2), size)

    kv_bytes = 2 * 2 * (256 + WIDTH * second_attends)
    assert Stage(read_model(str(tmp_path)), PRESETS["h100"], range(2)).kv_bytes(1) == kv_bytes
    assert plan_cut(str(tmp_path), [1]).stage(0).kv_bytes_per_token == kv_bytes


def test_a_quantization_in_a_file_of_its_own_counts_with_or_without_headers(figures, tmp_path):
    layers = [attention(n, "nvfp4") | mlp(f"{n}.mlp", "nvfp4") for n in range(2)]
    size = save(tmp_path, layers[0] | layers[1])
    stated = {"quantization": {"quant_algo": "NVFP4", "exclude_modules": ["lm_head"]}}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(stated))
    count = parameters(2 * WIDTH * (4 * WIDTH + 3 * INNER))
    assert figures(tmp_path) == ("headers", count, size)
    assert figures(tmp_path / "config.json") == ("config", count, size)


GROUPS = {
    "a": {"targets": ["Linear"], "weights": {"num_bits": 8, "type": "float"}},
    "b": {"targets": ["re:.*experts.*"], "weights": {"num_bits": 4, "type": "int"}},
}


@pytest.mark.parametrize(
    ("scheme", "stated"),
    [
        ("fp4", {"quant_method": "fp8"}),
        ("int4", {"quant_method": "compressed-tensors", "config_groups": GROUPS}),
        ("nvfp4", {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION"}),
    ],
)
def test_experts_may_have_a_scheme_of_their_own(scheme, stated, figures, command, tmp_path):
    tensors = attention(0, "fp8") | attention(1, "fp8")
    for number in range(8):
        tensors |= mlp(f"{number // 4}.mlp.experts.{number % 4}", scheme)
    mixture = {"num_experts": 4, "num_experts_per_tok": 1, "quantization_config": stated}
    size = save(tmp_path, tensors, **mixture, expert_dtype="fp4" if scheme == "fp4" else None)
    assert figures(tmp_path) == ("headers", parameters(2 * WIDTH * (4 * WIDTH + 12 * INNER)), size)
    parts = read_model(str(tmp_path)).layers[0].matrices
    assert [(p.used, p.precision.multiplies_in_8_bits) for p in parts] == [(1, True), (0.25, False)]
    bare = ["--model", tmp_path / "config.json", "--devices", "h100"]
    assert "must come from the weights' headers" in command(*bare, fails=True)


def test_what_a_text_run_never_loads_is_left_out_and_float32_is_narrowed(figures, tmp_path):
    tensors = attention(0) | attention(1)
    size = save(tmp_path, tensors)
    wide = {name: ("F32", *shape) for name, (_, *shape) in tensors.items()}
    unused = ["visual.proj.weight", "model.layers.2.eh_proj.weight", "model.layers.0.attn.bias"]
    save(tmp_path, wide | dict.fromkeys(unused, ("BF16", WIDTH, WIDTH)))
    assert figures(tmp_path)[2] == size


def test_shards_give_their_models_sizes_and_a_lone_one_says_that_it_cannot(
    figures, command, capsys, tmp_path
):
    save(tmp_path, attention(0) | attention(1))
    shards = tmp_path / "shards"
    main(["shard", "--model", str(tmp_path), "--num-shards", "2", "--local-dir", str(shards)])
    capsys.readouterr()
    assert figures(shards) == figures(tmp_path)
    shutil.rmtree(shards / "shard_1")
    assert "config: shard 1 is not here." in command("--model", shards, "--devices", "h100")


def test_a_prime_vllm_shard_is_not_taken_for_the_model(command, tmp_path):
    save(tmp_path, attention(0) | attention(1), shard_idx=0, num_shards=2)
    assert "Give the whole model" in command("--model", tmp_path, "--devices", "h100", fails=True)
