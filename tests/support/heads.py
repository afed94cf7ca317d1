"""Tiny random EAGLE and MTP heads, for the checkpoints in `checkpoints`."""

import json
from pathlib import Path

from tests.support import checkpoints

HIDDEN, INNER, KEYS = 128, 256, 64


def _layer(prefix, inputs=HIDDEN):
    return {
        f"{prefix}.self_attn.q_proj.weight": (HIDDEN, inputs),
        f"{prefix}.self_attn.k_proj.weight": (KEYS, inputs),
        f"{prefix}.self_attn.v_proj.weight": (KEYS, inputs),
        f"{prefix}.self_attn.o_proj.weight": (HIDDEN, HIDDEN),
        f"{prefix}.mlp.gate_proj.weight": (INNER, HIDDEN),
        f"{prefix}.mlp.up_proj.weight": (INNER, HIDDEN),
        f"{prefix}.mlp.down_proj.weight": (HIDDEN, INNER),
        f"{prefix}.post_attention_layernorm.weight": (HIDDEN,),
    }


def _random(shapes):
    import torch

    seeded = torch.Generator().manual_seed(0)
    return {
        name: torch.randn(shape, generator=seeded) * shape[-1] ** -0.5 + (len(shape) == 1)
        for name, shape in shapes.items()
    }


def build_eagle(method, folder) -> Path:
    """A head with no embeddings of its own, so that it needs its target's."""
    from safetensors.torch import save_file
    from transformers import LlamaConfig

    if method == "eagle":
        shapes = {"fc.weight": (HIDDEN, 2 * HIDDEN), **_layer("layers.0")}
    else:
        norms = ("norm", "midlayer.input_layernorm", "midlayer.hidden_norm")
        shapes = {
            "fc.weight": (HIDDEN, 3 * HIDDEN),
            "lm_head.weight": (checkpoints.VOCABULARY, HIDDEN),
            **_layer("midlayer", 2 * HIDDEN),
            **{f"{name}.weight": (HIDDEN,) for name in norms},
        }
    own = {"num_hidden_layers": 1, "architectures": ["LlamaForCausalLM"], "dtype": "float32"}
    own["eagle_aux_hidden_state_layer_ids"] = [1, 3, 5]  # one from each of three stages
    LlamaConfig(**checkpoints.COMMON | own).save_pretrained(folder)
    save_file(_random(shapes), Path(folder) / "model.safetensors", metadata={"format": "pt"})
    return Path(folder)


def build_with_mtp(folder) -> Path:
    """A MiMo checkpoint: a Qwen2 model, and a layer that predicts one token more."""
    from safetensors.torch import load_file, save_file

    folder = checkpoints.build("qwen2", folder)
    head = "model.mtp_layers.0"
    norms = ("input_layernorm", "token_layernorm", "hidden_layernorm", "final_layernorm")
    shapes = {
        f"{head}.input_proj.weight": (HIDDEN, 2 * HIDDEN),
        f"{head}.self_attn.q_proj.bias": (HIDDEN,),
        f"{head}.self_attn.k_proj.bias": (KEYS,),
        f"{head}.self_attn.v_proj.bias": (KEYS,),
        **_layer(head),
        **{f"{head}.{name}.weight": (HIDDEN,) for name in norms},
    }
    weights = folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(weights).items()}
    save_file(tensors | _random(shapes), weights, metadata={"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    config |= {"architectures": ["MiMoForCausalLM"], "num_nextn_predict_layers": 1}
    (folder / "config.json").write_text(json.dumps(config))
    return folder
