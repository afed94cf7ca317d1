"""Tiny random checkpoints of each model family, the same on every run."""

import json
import re
import shutil
from pathlib import Path

LAYERS = 6
VOCABULARY = 512
SPECIAL_TOKENS = ["<|pad|>", "<|start|>", "<|end|>"]

CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "<|start|>{{ message['role'] }}\n{{ message['content'] }}<|end|>\n"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)

COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "tie_word_embeddings": False,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}

# kind -> model type, and where its config differs from the common one
KINDS = {
    "llama": ("llama", {}),
    "llama-tied": ("llama", {"tie_word_embeddings": True}),
    "llama-tied-head": ("llama", {"tie_word_embeddings": True}),
    "qwen2": ("qwen2", {}),
    "qwen3": ("qwen3", {"head_dim": 64}),
    "gemma3": (
        "gemma3_text",
        {
            "head_dim": 32,
            "query_pre_attn_scalar": 32,
            "sliding_window": 16,
            "layer_types": ["sliding_attention", "full_attention"] * 3,
            "tie_word_embeddings": True,
        },
    ),
    "moe": (
        "qwen3_moe",
        {
            "head_dim": 32,
            "num_experts": 4,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 64,
            "norm_topk_prob": True,
            "mlp_only_layers": [0],
        },
    ),
    "glm-moe": (
        "glm4_moe",
        {
            "head_dim": 32,
            "n_routed_experts": 4,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 64,
            "first_k_dense_replace": 2,
        },
    ),
    # A layer is recurrent, dense or attends, so the cut 1,1,4 leaves a stage with no cache at all.
    "nemotron": (
        "nemotron_h",
        {
            "hybrid_override_pattern": "M-*-M*",
            "head_dim": 32,
            "mamba_num_heads": 8,
            "mamba_head_dim": 32,
            "ssm_state_size": 16,
            "n_groups": 1,
            "chunk_size": 16,
        },
    ),
    "mixtral": (
        "mixtral",
        {"head_dim": 32, "num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 64},
    ),
    # Only layers 1 and 5 attend, so the cut 2,2,2 leaves the middle stage without attention.
    "hybrid": (
        "granitemoehybrid",
        {
            "layer_types": ["mamba", "attention", "mamba", "mamba", "mamba", "attention"],
            "num_local_experts": 0,
            "num_experts_per_tok": 0,
            "shared_intermediate_size": 256,
            "attention_multiplier": 32**-0.5,
            "mamba_n_heads": 8,
            "mamba_d_state": 16,
            "mamba_chunk_size": 16,
        },
    ),
}


def build(kind, folder) -> Path:
    """Save a float32 checkpoint of `kind` (a key of KINDS) in `folder`, and return the folder."""
    import torch
    from safetensors.torch import load_file, save_file
    from transformers import AutoConfig, AutoModelForCausalLM

    folder = Path(folder)
    model_type, changes = KINDS[kind]
    config = AutoConfig.for_model(model_type, **{**COMMON, **changes})
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
        randomize(model)
    model.save_pretrained(folder)
    save_tokenizer(folder)
    if kind == "llama-tied-head":
        tensors = {name: t.clone() for name, t in load_file(folder / "model.safetensors").items()}
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
        save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    return folder


def randomize(model):
    """Weights under which every layer and the whole context move the output.

    The stock initialisation gives near-equal logits, and often repeats one token.
    """
    ends = model.get_input_embeddings(), model.get_output_embeddings()
    gemma = "gemma" in model.config.model_type  # it scales its embeddings up
    for name, weight in model.state_dict().items():
        is_norm = re.search(r"norm|\bln_", name) and name.endswith("weight")
        rest = 0.0 if is_norm and weight.any() else 1.0  # some norms multiply by 1 + weight
        if not weight.is_floating_point():
            continue
        if any(end is not None and weight.data_ptr() == end.weight.data_ptr() for end in ends):
            weight.normal_(std=0.2 if gemma else 0.3)
            # Faint special tokens never win, so that answers run to their full length.
            weight[: len(SPECIAL_TOKENS)] *= 0.1
        elif is_norm and not re.search(r"\.\d+\.", name):
            # Mixed signs stop a tied head from favouring the token that came in.
            weight.normal_().sub_(rest)
        elif is_norm and gemma and "post_attention" in name:
            # At full strength, normalised attention drowns the token in the context's average.
            weight.normal_(mean=0.5 - rest, std=0.1)
        elif is_norm or name.endswith("bias"):
            weight.add_(weight.clone().normal_(std=0.1))
        elif weight.dim() > 1:
            weight.normal_(std=1.3 * weight.shape[-1] ** -0.5)


def save_tokenizer(folder):
    """Byte-level BPE with merges of ASCII letters alone: any other character spans tokens."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    tokens = SPECIAL_TOKENS + sorted(pre_tokenizers.ByteLevel.alphabet())
    letters = "etaoinshrdlucmfw"
    merges = [(a, b) for a in "Ġ" + letters for b in letters][: VOCABULARY - len(tokens)]
    tokens += [a + b for a, b in merges]
    tokenizer = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    pad, start, end = SPECIAL_TOKENS
    PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        pad_token=pad,
        bos_token=start,
        eos_token=end,
        model_max_length=COMMON["max_position_embeddings"],
        chat_template=CHAT_TEMPLATE,
    ).save_pretrained(folder)


def build_prime_shards(source, folder, counts, *, labelled=True) -> Path:
    """Cut `source` into `folder`/shard_i as prime-vllm does, and return `folder`.

    Each shard is a small whole model: its layers count from 0, and it has the embeddings, the
    final norm and the head. Per-layer lists in the config keep the whole model's length.
    `labelled` adds `shard_idx` and `num_shards` to the config, as prime-vllm's shard.py does.
    """
    from safetensors.torch import load_file, save_file

    source, folder = Path(source), Path(folder)
    whole = {}
    for file in sorted(source.glob("*.safetensors")):
        whole |= load_file(file)
    for index, count in enumerate(counts):
        shard = folder / f"shard_{index}"
        shutil.copytree(source, shard, ignore=shutil.ignore_patterns("*.safetensors*"))
        first = sum(counts[:index])
        tensors = {name: t for name, t in whole.items() if not name.startswith("model.layers.")}
        for layer in range(count):
            prefix = f"model.layers.{first + layer}."
            tensors |= {
                f"model.layers.{layer}.{name.removeprefix(prefix)}": tensor
                for name, tensor in whole.items()
                if name.startswith(prefix)
            }
        save_file(tensors, shard / "model.safetensors", metadata={"format": "pt"})
        config = json.loads((source / "config.json").read_text()) | {"num_hidden_layers": count}
        if labelled:
            config |= {"shard_idx": index, "num_shards": len(counts)}
        (shard / "config.json").write_text(json.dumps(config, indent=2))
    return folder
