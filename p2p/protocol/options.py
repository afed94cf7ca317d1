"""Which vLLM options hold for the whole ring, which for one stage, and which cannot be used."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

from p2p.errors import P2PError
from p2p.protocol.messages import ProtocolError, Scalar

# Rank 0 decides these for all. They are plain values that name no file and no code.
ADOPTED = frozenset(
    """
    dtype max_model_len max_num_seqs max_num_batched_tokens seed quantization kv_cache_dtype
    block_size enable_prefix_caching enable_chunked_prefill enable_extensible_kv_cache
    disable_sliding_window disable_hybrid_kv_cache_manager prefix_match_unit
    mamba_block_size mamba_cache_dtype mamba_ssm_cache_dtype
    max_logprobs logprobs_mode use_fp64_gumbel enable_trace_replay allow_deprecated_quantization
    enable_lora max_loras max_lora_rank max_expert_lora_rank lora_dtype lora_target_modules
    enable_lora_embedding_modules enable_mixed_moe_lora_format enable_moe_shared_loras
    """.split()  # noqa: SIM905
)

# These change what a stage computes but are not safe or simple to send, so each rank is given them.
MATCHED = frozenset(
    """
    hf_overrides model_impl model_class_overrides logits_processors masked_token_ids
    watermark_config kv_cache_dtype_skip_layers language_model_only limit_mm_per_prompt
    """.split()  # noqa: SIM905
)
# Of those, these name code or hold a secret. A pool's leader hands out the others.
_NEVER_SENT = frozenset({"model_class_overrides", "logits_processors", "watermark_config"})
# A worker is told the token ids that come of these, and so needs no tokenizer.
_OF_REASONING = frozenset({"reasoning_parser", "reasoning_parser_plugin", "reasoning_config"})

# vLLM's variables that limit a request. Every stage checks them, so it takes rank 0's values.
LIMITS = (
    "VLLM_MAX_STOP_STRINGS",
    "VLLM_MAX_STOP_TOKEN_IDS",
    "VLLM_MAX_NUM_BAD_WORDS",
    "VLLM_MAX_BAD_WORDS_TOTAL_TOKENS",
)

_INSTEAD = {
    "model": "use --model",
    "revision": "use --revision",
    "download_dir": "use --download-dir",
    "hf_token": "set HF_TOKEN",
    "pipeline_parallel_size": "set WORLD_SIZE or use --stages",
}

_ONE_STAGE_ONLY = frozenset(
    """
    data_parallel_size decode_context_parallel_size
    prefill_context_parallel_size nnodes device_ids distributed_executor_backend scheduler_cls
    async_scheduling load_format diffusion_config
    enable_prompt_embeds enable_sleep_mode return_sampling_mask
    enable_return_routed_experts aux_output_config kv_transfer_config kv_offloading_size
    ec_transfer_config weight_transfer_config kv_sharing_fast_prefill
    model_share_config enable_prefill_hold
    """.split()  # noqa: SIM905
)

_HEADS = ("num_attention_heads", "n_head", "n_heads")
_KV_HEADS = ("num_key_value_heads", "n_head_kv", "num_kv_heads", "multi_query_group_num")
_MAX_HEADS = 4096


def check_options(options: Mapping[str, Any], stages: int) -> None:
    for name, value in options.items():
        if name in _INSTEAD:
            raise P2PError(f"{name} cannot be given as an engine option: {_INSTEAD[name]}.")
        is_off = not value or (value == 1 and name.endswith("_parallel_size"))
        if stages > 1 and name in _ONE_STAGE_ONLY and not is_off:
            raise P2PError(f"the engine option {name} works only with one stage. Leave it out.")


def workers(options: Mapping[str, Any]) -> int:
    """How many tensor-parallel workers a stage with these options has."""
    size = options.get("tensor_parallel_size", 1)
    if type(size) is not int or size < 1:
        raise P2PError(f"--tensor-parallel-size must be a whole number from 1 up, not {size!r}.")
    return size


def check_heads(options: Mapping[str, Any], config: Mapping[str, Any]) -> None:
    """Refuse workers that cannot share out the heads. `config` is the language model's."""
    size = workers(options)
    if isinstance(overrides := options.get("hf_overrides"), dict):
        config = {**config, **overrides}
    if (heads := _count(config, _HEADS)) is None:
        return  # A recurrent model has none, and vLLM checks what we cannot read.
    kv_heads = _count(config, _KV_HEADS) or heads

    def suits(n: int) -> bool:
        # Where there are more workers than KV heads, each head is copied to equally many.
        return heads % n == 0 and (kv_heads % n == 0 or n % kv_heads == 0)

    if not suits(size):
        *others, largest = (str(n) for n in range(1, heads + 1) if suits(n))
        sizes = f"{', '.join(others)} or {largest}" if others else largest
        raise P2PError(
            f"--tensor-parallel-size {size} does not divide this model's heads: it has {heads} "
            f"attention heads and {kv_heads} KV heads. Use {sizes}."
        )


def _count(config: Mapping[str, Any], keys: tuple[str, ...]) -> int | None:
    values = (config.get(key) for key in keys)
    return next((n for n in values if type(n) is int and 0 < n <= _MAX_HEADS), None)


def matched(options: Mapping[str, Any]) -> dict[str, str]:
    return {k: json.dumps(v, sort_keys=True) for k, v in options.items() if k in MATCHED}


def handed_out(options: Mapping[str, Any]) -> dict[str, str]:
    """What a pool's leader tells its members of these."""
    return {
        name: hashlib.sha256(text.encode()).hexdigest() if name in _NEVER_SENT else text
        for name, text in matched(options).items()
    }


def taken(own: Mapping[str, Any], leader: Mapping[str, str]) -> dict[str, Any]:
    """A member's options, with those that its leader has handed out."""
    mine = handed_out(own)
    for name in sorted(_NEVER_SENT):
        if mine.get(name) != leader.get(name):
            raise P2PError(
                f"the engine option {name} differs from the leader's. It can name code or hold a "
                "secret, so it is never sent: give the same with --engine-arg."
            )
    sent = {name: json.loads(leader[name]) for name in leader.keys() & (MATCHED - _NEVER_SENT)}
    return {k: v for k, v in own.items() if k not in MATCHED or k in _NEVER_SENT} | sent


def adopt(own: Mapping[str, Any], leader: Mapping[str, Scalar]) -> dict[str, Any]:
    """A stage's options under rank 0's."""
    if foreign := leader.keys() - ADOPTED:
        raise ProtocolError(f"rank 0 may not set {min(foreign)!r} on another stage.")
    return {k: v for k, v in own.items() if k not in ADOPTED | _OF_REASONING} | dict(leader)


def overruled(own: Mapping[str, Any], leader: Mapping[str, Scalar]) -> list[str]:
    """A line for each of a stage's own options that gives way."""
    return [
        f"using rank 0's {name} ({leader.get(name, 'the default')}), not this rank's ({value})"
        for name, value in own.items()
        if name in ADOPTED and value not in ("auto", -1, leader.get(name))
    ]
