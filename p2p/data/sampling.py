"""What request values mean, whoever answers them, and how the engine and a server spell them."""

import os
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from p2p.data import fields
from p2p.data import values as v
from p2p.data.spec import ServerKind
from p2p.data.values import BadValue

ALIASES = {
    "max_completion_tokens": "max_tokens",
    "max_output_tokens": "max_tokens",
    "max_new_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "num_return_sequences": "n",
    "stop_sequences": "stop",
    "stop_strings": "stop",
}
# Objects that hold nothing but request values. A later one overrides an earlier one.
GROUPS = ("sampling_params", "sampling", "extra_body")
# Keys whose author expects another answer than the one that ignoring them would give.
SERVER_ONLY = ("tools", "tool_choice", "chat_template", "truncate_prompt_tokens", "use_beam_search")
UNSUPPORTED = {
    **dict.fromkeys(
        ("output_kind", "skip_clone", "output_text_buffer_length"), "the engine sets it"
    ),
    **dict.fromkeys(("best_of", "num_beams"), 'use "n" for several samples'),
    "do_sample": 'use "temperature": 0 for greedy output',
    "temp": 'write "temperature"',
}
NO_EFFECT = {"best_of": 1, "use_beam_search": False, "num_beams": 1, "do_sample": True}
KEYS = (*fields.TYPES, *ALIASES, *SERVER_ONLY, *UNSUPPORTED)
_MISSPELLABLE = (*fields.TYPES, *ALIASES, *GROUPS)

# What vLLM's server takes besides, and the fields of SamplingParams that it would ignore.
SERVER_KEYS = frozenset(
    """add_special_tokens cache_salt documents ec_transfer_params echo include_reasoning
    kv_transfer_params length_penalty media_io_kwargs mm_payload mm_processor_kwargs
    parallel_tool_calls priority prompt_embeds reasoning_effort request_id return_mm_kwargs
    return_prompt_text return_token_ids return_token_offsets return_tokens_as_token_ids
    return_weight_versions session_id suffix truncation_side user vllm_xargs""".split()  # noqa: SIM905
)
ENGINE_ONLY = frozenset(
    """detokenize extra_args flat_logprobs prompt_logprob_start prompt_logprob_token_ids
    skip_reading_prefix_cache trace_decode_token_ids""".split()  # noqa: SIM905
)
# Arguments of OpenAI's client that change no answer.
_INERT = frozenset(
    """extra_headers extra_query metadata prompt_cache_key safety_identifier service_tier store
    timeout""".split()  # noqa: SIM905
)
NO_LIMIT = -1  # as the "max_tokens" of a plain completion, for our own server
NEVER_SENT = ("model", "stream", "stream_options")

# The variable with which vLLM caps a value (or a list's length), and its default.
CAPS = {
    "n": ("VLLM_MAX_N_SEQUENCES", 16384),
    "stop": ("VLLM_MAX_STOP_STRINGS", 4),
    "stop_token_ids": ("VLLM_MAX_STOP_TOKEN_IDS", 128),
    "bad_words": ("VLLM_MAX_NUM_BAD_WORDS", 128),
}
GREEDY_BELOW = 1e-5
MAX_LOGPROB_TOKEN_IDS = 256


class Value(NamedTuple):
    meaning: Any
    key: str  # as the user wrote them
    written: Any


# By vLLM's name for each, so that a row's value replaces a default however either is spelt.
Values = dict[str, Value]


def flattened(given: Mapping[str, Any]) -> dict[str, Any]:
    flat = v.without_nulls(given)
    for group in GROUPS:
        if group in flat:
            flat |= flattened(v.mapping(group, flat.pop(group)))
    return flat


def read_values(given: Mapping[str, Any], server: ServerKind | None) -> Values:
    values: Values = {}
    for key, written in flattened(given).items():
        if key in NEVER_SENT or (key in NO_EFFECT and written == NO_EFFECT[key]):
            continue
        field = ALIASES.get(key, key)
        name = "structured_outputs" if key in fields.STRUCTURED else field
        if server == "other" and key in ("response_format", "structured_outputs"):
            meaning = None if written == {"type": "text"} else written  # It has kinds of its own.
        elif field in fields.TYPES and not (server == "own" and key in ENGINE_ONLY):
            meaning = fields.convert(field, key, written)
        elif server is None and key in SERVER_ONLY and written in ([], "none"):
            continue
        else:
            _check_passes(key, server)
            meaning = written
        if (first := values.get(name)) and first.meaning is not None:
            if meaning not in (None, first.meaning):
                raise BadValue(f'"{first.key}" and "{key}" disagree. Keep one of them.')
        else:
            values[name] = Value(meaning, key, written)
    return values


def misspelt(keys: Iterable[str]) -> tuple[str, str] | None:
    """The first of these unknown keys that nearly is a known one, and that one."""
    return next(((key, meant) for key in keys if (meant := v.near_miss(key, _MISSPELLABLE))), None)


def _check_passes(key: str, server: ServerKind | None) -> None:
    """Only another server may know a key that we do not."""
    if key in SERVER_ONLY or key in SERVER_KEYS or key in _INERT:
        if server is None:
            raise BadValue(f'"{key}" is not supported without a server. Use `p2p batch run`.')
    elif key in UNSUPPORTED and (server != "other" or key == "temp"):
        raise BadValue(f'"{key}" is not supported: {UNSUPPORTED[key]}.')
    elif key in ENGINE_ONLY:
        raise BadValue(f'"{key}" is not supported by vLLM\'s server. Use generate.py.')
    elif miss := misspelt([key]):
        raise BadValue(f'{v.show(key)} is not a request value. Did you mean "{miss[1]}"?')
    elif server != "other":
        meant = v.near_miss(key, tuple(SERVER_KEYS))
        hint = f'Did you mean "{meant}"?' if meant else "Remove it."
        raise BadValue(f"{v.show(key)} is not a request value, and vLLM would ignore it. {hint}")


def _meanings(values: Values) -> dict[str, Any]:
    """Fields of SamplingParams and of the chat template. False turns `logprobs` off."""
    meant = {name: value.meaning for name, value in values.items() if value.meaning is not None}
    top = meant.pop("top_logprobs", None)
    if type(meant.get("logprobs")) is int and top not in (None, meant["logprobs"]):
        raise BadValue('"logprobs" and "top_logprobs" disagree. Keep one of them.')
    if meant.get("logprobs", top is not None) is True:
        meant["logprobs"] = top or 0  # As in OpenAI's API, true lists no alternatives.
    return meant


def for_server(values: Values, is_chat: bool, server: ServerKind | None) -> dict[str, Any]:
    body = _meanings(values)
    if server == "own":
        check_together(body)
    if is_chat and (length := values.get("max_tokens")) and length.key == "max_completion_tokens":
        body[length.key] = body.pop("max_tokens")  # Some of OpenAI's models take no other.
    if (shape := values.get("structured_outputs")) and shape.key != "structured_outputs":
        if shape.key == "response_format" and (server == "other" or "schema" not in shape.written):
            body.pop("structured_outputs", None)
            body[shape.key] = shape.written
        elif server == "other" and list(shape.meaning) == ["json"]:  # All know OpenAI's spelling.
            schema = {"name": "answer", "schema": body.pop("structured_outputs")["json"]}
            body["response_format"] = {"type": "json_schema", "json_schema": schema}
        elif server == "other":  # It may know only the spelling that the user chose for it.
            body[shape.key] = shape.written
    count = body.pop("logprobs", len(body.get("logprob_token_ids", ())) or False)
    if count is not False:
        body["logprobs"] = True if is_chat else count
        if is_chat and count:
            body["top_logprobs"] = count
    if is_chat and body.get("continue_final_message"):
        # Servers add the prompt for a new turn by default, and refuse to do both.
        body.setdefault("add_generation_prompt", False)
    return body


def check_sampling(given: Mapping[str, Any], where: str) -> dict[str, Any]:
    """For the engine in this process. The result passes this check unchanged."""
    with v.located(where):
        return read_for_engine(given)


def read_for_engine(given: Mapping[str, Any]) -> dict[str, Any]:
    meant = _meanings(read_values(given, None))
    for name in CAPS.keys() & meant.keys():
        variable, default = CAPS[name]
        cap = os.environ.get(variable, str(default)).strip()
        if not cap.isdecimal():
            raise BadValue(f"{variable} must be a whole number, not {v.show(cap)}.")
        if (count := meant[name] if name == "n" else len(set(meant[name]))) > int(cap):
            raise BadValue(
                f'"{name}" asks for {count}, and vLLM allows {cap}. '
                f"Ask for fewer, or set {variable}={count}."
            )
    check_together(meant)
    return meant


def check_together(meant: dict[str, Any]) -> None:
    """What vLLM refuses, and another server may take. The model's own limits are left to it."""
    get = meant.get
    if get("temperature", 1) > 2:
        raise v.wrong("temperature", "at most 2", get("temperature"))
    if get("max_tokens") == 0 and not get("echo"):
        raise v.wrong("max_tokens", "at least 1", 0)
    if get("n", 1) > 1 and get("temperature", 1) < GREEDY_BELOW:
        raise BadValue(
            f'"n" is {get("n")}, but "temperature" 0 has only one answer. '
            'Raise "temperature" or set "n" to 1.'
        )
    if get("min_tokens", 0) > get("max_tokens", v.MAX_INT):
        raise v.wrong(
            "min_tokens", f'at most "max_tokens" ({get("max_tokens")})', get("min_tokens")
        )
    if get("stop") and not get("detokenize", True):
        raise BadValue('"stop" needs text, so "detokenize" cannot be false. Use "stop_token_ids".')
    if get("continue_final_message") and get("add_generation_prompt"):
        raise BadValue('"continue_final_message" and "add_generation_prompt" cannot both be true.')
    scores_prompt = "prompt_logprobs" in meant or "prompt_logprob_token_ids" in meant
    if "prompt_logprob_start" in meant and not scores_prompt:
        raise BadValue('"prompt_logprob_start" needs "prompt_logprobs".')
    if count := len(get("logprob_token_ids", ())):
        if count > MAX_LOGPROB_TOKEN_IDS:
            raise BadValue(f'"logprob_token_ids" has more than {MAX_LOGPROB_TOKEN_IDS} ids.')
        if get("logprobs") not in (None, 0, count):
            raise BadValue('"logprobs" and "logprob_token_ids" disagree. Keep one of them.')
