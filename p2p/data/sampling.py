"""Sampling values, checked as vLLM would check them but before it is imported.

Limits that depend on the model (vocabulary size, context length) are left to the engine.
"""

import os
from collections.abc import Mapping
from typing import Any

from p2p.data import structured
from p2p.data import values as v
from p2p.data.values import BadValue, Check

_token_id = v.integer(0, v.MAX_TOKEN_ID)
_count = v.integer(0, v.MAX_TOKEN_ID)
_bias = v.number(-100, 100)


def _strings(name: str, value: Any) -> list[str]:
    return [v.text(name, value)] if isinstance(value, str) else v.list_of(v.text)(name, value)


def _logprobs(name: str, value: Any) -> int | None:
    """How many alternatives to list beside each token. As in OpenAI's API, true means none."""
    if isinstance(value, bool):
        return 0 if value else None
    return v.integer(-1, v.MAX_TOKEN_ID)(name, value)


def _logit_bias(name: str, value: Any) -> dict[int, float]:
    biases = {}
    for key, bias in v.without_nulls(v.mapping(name, value)).items():
        digits = str(key)
        if not (digits.isdecimal() and len(digits) <= 10):
            raise BadValue(f'the keys of "{name}" must be token ids, not {v.show(key)}.')
        biases[_token_id(name, int(digits))] = _bias(f"{name}.{digits}", bias)
    return biases


def _extra_args(name: str, value: Any) -> dict[str, Any]:
    for _, leaf in v.leaves(f'"{name}"', v.mapping(name, value), structured.MAX_SCHEMA_DEPTH):
        if type(leaf) in (int, float) and not -(2**63) <= leaf < 2**64:
            raise BadValue(f'"{name}" holds {v.show(leaf)}, which is not a 64-bit number.')
    return value


def _repetition_detection(name: str, value: Any) -> dict[str, int]:
    keys = ("min_pattern_size", "max_pattern_size", "min_count")
    checked = v.fields(name, value, dict.fromkeys(keys, _count))
    shortest, longest, count = (checked.get(key, 0) for key in keys)
    if shortest > longest:
        raise BadValue(f'"{name}" has a "min_pattern_size" above its "max_pattern_size".')
    if longest and count < 2:
        raise BadValue(f'"{name}" needs a "min_count" of at least 2.')
    return checked


# The fields of vLLM's SamplingParams, but for "structured_outputs" and those in REFUSED.
FIELDS: dict[str, Check] = {
    "n": v.integer(1),
    "temperature": v.number(0, 2),
    "top_p": v.number(0, 1, above=True),
    "top_k": v.integer(-1, v.MAX_TOKEN_ID),
    "min_p": v.number(0, 1),
    "seed": v.integer(-v.MAX_INT - 1),
    "presence_penalty": v.number(-2, 2),
    "frequency_penalty": v.number(-2, 2),
    "repetition_penalty": v.number(0, 1e38, above=True),  # The sampler holds it in float32.
    "repetition_detection": _repetition_detection,
    "max_tokens": v.integer(1, v.MAX_TOKEN_ID),
    "min_tokens": _count,
    "thinking_token_budget": v.integer(-1, v.MAX_TOKEN_ID),
    "stop": _strings,
    "stop_token_ids": v.list_of(_token_id),
    "ignore_eos": v.boolean,
    "bad_words": _strings,
    "logit_bias": _logit_bias,
    "allowed_token_ids": v.list_of(_token_id, empty=False),
    "trace_decode_token_ids": v.list_of(_token_id, empty=False),
    "logprobs": _logprobs,
    "logprob_token_ids": v.list_of(_token_id),
    "prompt_logprobs": _logprobs,
    "prompt_logprob_start": _count,
    "prompt_logprob_token_ids": v.list_of(v.list_of(v.integer(-1, v.MAX_TOKEN_ID)), empty=False),
    "flat_logprobs": v.boolean,
    "detokenize": v.boolean,
    "skip_special_tokens": v.boolean,
    "spaces_between_special_tokens": v.boolean,
    "include_stop_str_in_output": v.boolean,
    "skip_reading_prefix_cache": v.boolean,
    "watermarking": v.boolean,
    "stream_interval": v.integer(1),
    "routed_experts_prompt_start": _count,
    "extra_args": _extra_args,
}

ALIASES = {
    "max_completion_tokens": "max_tokens",
    "max_output_tokens": "max_tokens",
    "max_new_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "num_return_sequences": "n",
    "stop_sequences": "stop",
    "stop_strings": "stop",
    "top_logprobs": "logprobs",
}

# Keys whose author expects another answer than the one that ignoring them would give.
REFUSED = {
    **dict.fromkeys(
        ("output_kind", "skip_clone", "output_text_buffer_length"), "the engine sets it"
    ),
    **dict.fromkeys(("best_of", "use_beam_search", "num_beams"), 'use "n" for several samples'),
    **dict.fromkeys(
        ("tools", "tool_choice", "chat_template", "chat_template_kwargs"),
        'apply the chat template yourself and send the text as "prompt"',
    ),
    "temp": 'write "temperature"',
    "truncate_prompt_tokens": "shorten the prompt",
    "do_sample": 'use "temperature": 0 for greedy output',
}

# The value with which a refused key asks for nothing.
NO_EFFECT = {
    "best_of": 1,
    "use_beam_search": False,
    "num_beams": 1,
    "do_sample": True,
    "tools": [],
    "tool_choice": "none",
    "chat_template_kwargs": {},
}

KEYS = (*FIELDS, *ALIASES, *structured.SPELLINGS)

# The variable with which vLLM caps a value (or a list's length), and its default.
CAPS = {
    "n": ("VLLM_MAX_N_SEQUENCES", 16384),
    "stop": ("VLLM_MAX_STOP_STRINGS", 4),
    "stop_token_ids": ("VLLM_MAX_STOP_TOKEN_IDS", 128),
    "bad_words": ("VLLM_MAX_NUM_BAD_WORDS", 128),
}
GREEDY_BELOW = 1e-5
MAX_LOGPROB_TOKEN_IDS = 256


def check_sampling(values: Mapping[str, Any], where: str) -> dict[str, Any]:
    """`values` under the names of vLLM's SamplingParams. None counts as not given.

    The result passes this check unchanged, so merged results can be checked again for clashes.
    "structured_outputs" and "repetition_detection" are dicts of their vLLM classes' fields.
    """
    given = v.without_nulls(values)
    if given.get("logprobs") is True and "top_logprobs" in given:
        del given["logprobs"]
    checked: dict[str, Any] = {}
    spelled: dict[str, str] = {}
    with v.located(where):
        for key, value in given.items():
            if key in NO_EFFECT and value == NO_EFFECT[key]:
                continue
            name, check = _field(key)
            if (plain := check(key, value)) is None:
                continue
            if checked.setdefault(name, plain) != plain:
                raise BadValue(f'"{spelled[name]}" and "{key}" disagree. Keep one of them.')
            spelled[name] = key
        _check_caps(checked)
        _check_clashes(checked)
    return checked


def _field(key: str) -> tuple[str, Check]:
    if key in structured.SPELLINGS:
        return "structured_outputs", structured.SPELLINGS[key]
    if key in REFUSED:
        raise BadValue(f'"{key}" is not supported: {REFUSED[key]}.')
    name = ALIASES.get(key, key)
    if name not in FIELDS:
        meant = v.near_miss(key, KEYS)
        hint = f' Did you mean "{meant}"?' if meant else ""
        raise BadValue(f"{v.show(key)} is not a sampling value.{hint}")
    return name, FIELDS[name]


def _check_caps(checked: dict[str, Any]) -> None:
    for name, (variable, default) in CAPS.items():
        if name not in checked:
            continue
        setting = os.environ.get(variable, str(default)).strip()
        if not setting.isdecimal():
            raise BadValue(f"{variable} must be a whole number, not {v.show(setting)}.")
        count = checked[name] if name == "n" else len(set(checked[name]))
        if count > int(setting):
            raise BadValue(
                f'"{name}" asks for {count}, and vLLM allows {setting}. '
                f"Ask for fewer, or set {variable}={count}."
            )


def _check_clashes(checked: dict[str, Any]) -> None:
    if checked.get("n", 1) > 1 and checked.get("temperature", 1) < GREEDY_BELOW:
        raise BadValue(
            f'"n" is {checked["n"]}, but "temperature" 0 has only one answer. '
            'Raise "temperature" or set "n" to 1.'
        )
    if checked.get("min_tokens", 0) > checked.get("max_tokens", v.MAX_INT):
        raise BadValue(
            f'"min_tokens" ({checked["min_tokens"]}) is above '
            f'"max_tokens" ({checked["max_tokens"]}).'
        )
    if checked.get("stop") and not checked.get("detokenize", True):
        raise BadValue('"stop" needs text, so "detokenize" cannot be false. Use "stop_token_ids".')
    scores_prompt = "prompt_logprobs" in checked or "prompt_logprob_token_ids" in checked
    if "prompt_logprob_start" in checked and not scores_prompt:
        raise BadValue('"prompt_logprob_start" needs "prompt_logprobs".')
    if "logprob_token_ids" in checked:
        count = len(checked["logprob_token_ids"])
        if count > MAX_LOGPROB_TOKEN_IDS:
            raise BadValue(f'"logprob_token_ids" has more than {MAX_LOGPROB_TOKEN_IDS} ids.')
        if checked.get("logprobs", count) != count:
            raise BadValue('"logprobs" and "logprob_token_ids" disagree. Keep one of them.')
