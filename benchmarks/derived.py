"""What is made from a whole model to be measured: a 4-bit copy, random LoRA adapters, and a tiny
mixture of experts with its tokenizer.

`python -m benchmarks.derived four-bit|adapter|experts MODEL FOLDER [SEED]`
"""

import json
import shutil
import sys
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from compressed_tensors.compressors import pack_to_int32
from safetensors.torch import load_file, save_file

GROUP, RANK = 128, 16  # as most published ones have
_PROJECTIONS = [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")]


def four_bit(model: Path, folder: Path) -> None:
    """Rounded to the nearest, as compressed-tensors. The embeddings stay as they are."""
    tensors = {}
    for name, weight in load_file(model / "model.safetensors").items():
        if not name.endswith("_proj.weight"):
            tensors[name] = weight
            continue
        groups = weight.float().unflatten(1, (-1, GROUP))
        scales = (groups.abs().amax(-1) / 7).to(weight.dtype)
        codes = (groups / scales[..., None]).round().clamp(-8, 7).flatten(1).to(torch.int8)
        tensors[f"{name}_packed"] = pack_to_int32(codes, 4).contiguous()
        tensors[f"{name}_scale"], tensors[f"{name}_shape"] = scales, torch.tensor(weight.shape)
    folder.mkdir(parents=True, exist_ok=True)
    for file in model.glob("*.json"):
        shutil.copyfile(file, folder / file.name)
    weights = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": GROUP}
    config = json.loads((model / "config.json").read_text())
    config["quantization_config"] = {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
        "ignore": ["lm_head"],
    }
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})


def adapter(
    model: Path,
    folder: Path,
    seed: int,
    rank: int = RANK,
    modules: Collection[str] = _PROJECTIONS,
    strength: float = 0.01,
) -> dict[str, torch.Tensor]:
    """Saves it as PEFT would, and returns what it adds to each weight."""
    seeded, tensors, added = torch.Generator().manual_seed(seed), {}, {}
    for name, weight in sorted(load_file(model / "model.safetensors").items()):
        if (module := name.removesuffix(".weight")).endswith(tuple(modules)):
            down = torch.randn(rank, weight.shape[1], generator=seeded) * weight.shape[1] ** -0.5
            up = torch.randn(weight.shape[0], rank, generator=seeded) * strength
            tensors[f"base_model.model.{module}.lora_A.weight"] = down
            tensors[f"base_model.model.{module}.lora_B.weight"] = up
            added[name] = 2 * up @ down
    folder.mkdir(parents=True, exist_ok=True)
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": 2 * rank, "target_modules": [*modules]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "adapter_model.safetensors")
    return added


def experts(model: Path, folder: Path, seed: int) -> None:
    """Random, so its routers often nearly tie. A seed above 0 moves each weight by a twentieth."""
    from transformers import AutoModelForCausalLM, AutoTokenizer, Qwen3MoeConfig

    tokenizer = AutoTokenizer.from_pretrained(model)
    sizes: dict[str, Any] = {"vocab_size": len(tokenizer), "hidden_size": 256, "head_dim": 32}
    sizes |= {"num_hidden_layers": 8, "num_attention_heads": 8, "num_key_value_heads": 2}
    sizes |= {"num_experts": 16, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
    made = AutoModelForCausalLM.from_config(Qwen3MoeConfig(**sizes, norm_topk_prob=True))
    first, tuning = (torch.Generator().manual_seed(each) for each in (0, seed))
    for weight in (each.data for each in made.parameters() if each.dim() > 1):
        weight.normal_(std=weight.shape[-1] ** -0.5, generator=first)
        weight += torch.randn(weight.shape, generator=tuning) * weight.std() * bool(seed) / 20
    made.bfloat16().save_pretrained(folder)
    tokenizer.save_pretrained(folder)


if __name__ == "__main__":
    kind, source, target, *seed = sys.argv[1:]
    if kind == "adapter":
        adapter(Path(source), Path(target), int(*seed))
    elif kind == "experts":
        experts(Path(source), Path(target), int(*seed))
    else:
        four_bit(Path(source), Path(target))
