"""A tiny random checkpoint of any architecture, shrunk from Transformers' default config.

As a script, with a name and a folder, it saves one, with the tokens that Transformers gives.
"""

import copy
import json
import sys
from pathlib import Path

from tests.conformance.changes import CHANGES, MODEL_TYPES, VARIANTS, WITH_IMAGE_PROCESSOR
from tests.support import checkpoints

TOKENS = 12
PROMPTS = [
    "The capital of France is",
    "a",
    # Longer than any window, chunk or block, and than a step's token budget.
    "It rained on the first day, and on the second the river rose over the fields. " * 3 + "Then",
]
EXPECTED = "expected.json"
_MAX_PARAMETERS = 60_000_000

# Each size, with the names that configs have for it.
_SIZES = {
    checkpoints.LAYERS: "num_hidden_layers n_layer n_layers num_layers",
    checkpoints.VOCABULARY: "vocab_size vocab_size_per_layer_input unpadded_vocab_size"
    " max_position_embeddings n_positions",
    256: "intermediate_size ffn_hidden_size ffn_dim intermediate_size_mlp dense_intermediate_size"
    " prefix_dense_intermediate_size mamba_d_ssm",
    128: "hidden_size n_embd d_model word_embed_proj_dim",
    64: "moe_intermediate_size shared_intermediate_size shared_expert_intermediate_size"
    " moe_shared_expert_intermediate_size expert_ffn_hidden_size q_lora_rank kv_lora_rank",
    32: "head_dim global_head_dim swa_head_dim v_head_dim qk_nope_head_dim query_pre_attn_scalar"
    " linear_key_head_dim linear_value_head_dim linear_head_dim mamba_head_dim mamba_d_head"
    " attention_chunk_size",
    16: "sliding_window qk_rope_head_dim rotary_dim mamba_d_state ssm_state_size state_size"
    " mamba_chunk_size chunk_size hidden_size_per_layer_input",
    8: "num_experts num_local_experts n_routed_experts moe_num_experts mamba_n_heads"
    " mamba_num_heads",
    4: "num_attention_heads n_head linear_num_value_heads linear_num_heads",
    2: "num_key_value_heads num_experts_per_tok top_k_experts moe_k moe_topk linear_num_key_heads"
    " n_group eos_token_id",
    1: "topk_group first_k_dense_replace n_groups mamba_n_groups bos_token_id",
    0: "pad_token_id num_nextn_predict_layers mtp_num_hidden_layers",
}
_SMALL = {name: size for size, names in _SIZES.items() for name in names.split()}
_UNSAID = {"num_key_value_heads", "num_experts_per_tok", "head_dim"}  # None in some defaults
# A tower for images or sound is never run, so one narrow layer of it will do.
_TOWER = dict.fromkeys(["num_hidden_layers", "depth", "encoder_layers", "num_layers"], 1)
_TOWER |= dict.fromkeys(["num_attention_heads", "num_heads", "num_key_value_heads"], 4)
_WIDTHS = """hidden_size embed_dim intermediate_size encoder_ffn_dim out_hidden_size output_dim
    text_hidden_size alignment_intermediate_size projector_hidden_size"""
_TOWER |= dict.fromkeys(_WIDTHS.split(), 128)


def architectures():
    """Those that generate text, as vLLM names them."""
    from vllm.model_executor.models import registry

    groups = ("TEXT_GENERATION", "MULTIMODAL", "TRANSFORMERS_SUPPORTED")
    names = [name for group in groups for name in getattr(registry, f"_{group}_MODELS")]
    kinds = {name: model_class(name) for name in [*names, *VARIANTS]}
    return [name for name, kind in kinds.items() if kind and _writes_from_text(kind)]


def _writes_from_text(kind):
    needs_more = kind.main_input_name != "input_ids" or "Diffusion" in kind.__name__
    return kind.can_generate() and not needs_more and not kind.config_class().is_encoder_decoder


def model_class(name):
    """vLLM and Transformers spell some names differently. None if Transformers lacks it."""
    import transformers

    def plain(text):
        return text.replace("_", "").lower()

    architecture = VARIANTS.get(name, name)
    found = [each for each in dir(transformers) if plain(each) == plain(architecture)]
    return getattr(transformers, found[0]) if found else None


def _shrunk(config, text, changes):
    values, layers = config.to_dict(), getattr(config, "num_hidden_layers", None)
    sizes, count = (_SMALL, checkpoints.LAYERS) if config is text else (_TOWER, 1)
    for key, value in list(values.items()):
        if key in config.sub_configs and value is not None:
            values[key] = _shrunk(getattr(config, key), text, changes)
        elif key == "vision_config" and config.model_type.startswith("gemma4"):
            values[key] = _shrunk(config.sub_configs[key](), text, changes)
        elif key == "vision_feature_layer" and isinstance(value, list):
            values[key] = [0] * len(value)
        elif key.endswith("_token_id"):
            values[key] = _SMALL.get(key, value)
        elif key in sizes and (value > 0 if type(value) is int else key in _UNSAID):
            values[key] = sizes[key]
        elif isinstance(value, list) and len(value) == layers:
            kinds = list(dict.fromkeys(map(json.dumps, value)))
            values[key] = [json.loads(kinds[n % len(kinds)]) for n in range(count)]
    values.pop("per_layer_config", None)
    if "tie_word_embeddings" in values and hasattr(text, "tie_word_embeddings"):
        values["tie_word_embeddings"] = changes.get("tie_word_embeddings", text.tie_word_embeddings)
    if config is text and "kv_lora_rank" in values:
        values |= {"num_key_value_heads": 4, "head_dim": 16, "qk_head_dim": 48}
    return values | copy.deepcopy(changes) if config is text else values


def small_config(name, **more):
    default = model_class(name).config_class()
    text = default.get_text_config()
    changes = (CHANGES.get(name) or CHANGES.get(text.model_type, {})) | more
    config = default.from_dict(_shrunk(default, text, changes))
    for rotation in _rotations(getattr(config.get_text_config(), "rope_parameters", None) or {}):
        if "original_max_position_embeddings" in rotation:
            rotation |= {"original_max_position_embeddings": 128, "factor": 4.0}
    return config


def _rotations(parameters):
    nested = [each for each in parameters.values() if isinstance(each, dict)]
    return nested or [parameters]


def build(name, folder, **changes):
    """Returns the model, which is also saved in `folder`."""
    import torch
    from transformers.models.auto import IMAGE_PROCESSOR_MAPPING

    kind, config = model_class(name), small_config(name, **changes)
    with torch.device("meta"):
        size = kind._from_config(config).num_parameters()
    assert size <= _MAX_PARAMETERS, f"{size} parameters are left after shrinking"
    torch.set_num_threads(1)  # Beside another test, threads would mostly wait for each other.
    torch.manual_seed(0)
    model = kind._from_config(config, dtype=torch.float32, attn_implementation="eager").eval()
    checkpoints.randomize(model)
    model.save_pretrained(folder)
    saved = json.loads((folder / "config.json").read_text())
    saved["architectures"] = [VARIANTS.get(name, name)]
    saved["model_type"] = MODEL_TYPES.get(name, saved["model_type"])
    (folder / "config.json").write_text(json.dumps(saved, indent=2))
    checkpoints.save_tokenizer(folder)
    if name in WITH_IMAGE_PROCESSOR:
        next(iter(IMAGE_PROCESSOR_MAPPING[type(config)].values()))().save_pretrained(folder)
    return model


def greedy(model, token_ids, tokens=TOKENS):
    """With no cache, which is the part of a model that Transformers most often has wrong."""
    import torch

    ids = torch.tensor([token_ids])
    with torch.no_grad():
        for _ in range(tokens):
            logits = model(input_ids=ids, use_cache=False).logits
            ids = torch.cat([ids, logits[:, -1:].argmax(-1)], dim=1)
    return ids[0, len(token_ids) :].tolist()


def save_answers(model, folder):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder)
    answers = [greedy(model, tokenizer(prompt).input_ids) for prompt in PROMPTS]
    (folder / EXPECTED).write_text(json.dumps(answers))


def main(name, folder):
    save_answers(build(name, folder), folder)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
