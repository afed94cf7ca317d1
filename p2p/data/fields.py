"""The type of each request value. A contract test holds them to vLLM's own classes."""

import json
import re
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, TypeAdapter, ValidationError

from p2p.data.values import MAX_INT, BadValue, leaves, mapping, show, show_all, suggest, wrong
from p2p.data.values import without_nulls as given

MAX_SCHEMA_DEPTH = 64
_THOUSANDS = re.compile(r"[1-9]\d{0,2}\.000")
_SCIENTIFIC = re.compile(r"\d(\.\d+)?[eE]\+?0?[0-5]")


def _no_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("must be a number")
    return value


def _no_thousands(value: Any) -> Any:
    if isinstance(value, str) and _THOUSANDS.fullmatch(value.strip()):
        raise ValueError("must be written with no point, which could mark thousands")
    # Only a short number: a spreadsheet writes a long one so by itself, and drops digits.
    if isinstance(value, str) and _SCIENTIFIC.fullmatch(value.strip()):
        return float(value)
    return _no_bool(value)


def _whole(low: int, high: int = 2**31 - 1) -> Any:
    return Annotated[int, Field(ge=low, le=high), BeforeValidator(_no_thousands)]


def _number(**limits: Any) -> Any:
    return Annotated[float, Field(allow_inf_nan=False, **limits), BeforeValidator(_no_bool)]


def _some(item: Any) -> Any:
    return Annotated[list[item], Field(min_length=1)]


def _then(kind: Any, function: Any) -> Any:
    return Annotated[kind, AfterValidator(function)]


def _schema(value: Any) -> dict[str, Any]:
    try:
        schema = mapping("schema", json.loads(value) if isinstance(value, str) else value)
    except (ValueError, RecursionError, BadValue):
        raise ValueError("must be a JSON schema") from None
    # OpenAI's wrapper, {"name": ..., "schema": ...}, is itself a schema that allows anything.
    if "schema" in schema and "type" not in schema:
        return _schema(schema["schema"])
    for key, leaf in leaves(schema, MAX_SCHEMA_DEPTH):
        if key == "$ref" and isinstance(leaf, str) and not leaf.startswith("#"):
            raise BadValue(
                f'the schema refers to {show(leaf)}, and nothing is fetched. Copy it into "$defs".'
            )
    _check_schema(spelled := json.dumps(schema, allow_nan=False, default=str))
    # A data frame writes a length of 30 as 30.0.
    return json.loads(spelled, parse_float=lambda text: json.loads(text.removesuffix(".0")))


@lru_cache(maxsize=256)  # Rows mostly share one schema.
def _check_schema(spelled: str) -> None:
    import jsonschema  # Slow to import, and most files have no schema.

    schema = json.loads(spelled)
    validator = jsonschema.Draft7Validator
    if isinstance(schema.get("$schema"), str):
        validator = jsonschema.validators.validator_for(schema, default=validator)
    try:
        # Format checks would hold "pattern" to Python's dialect, which is not the engine's.
        validator.check_schema(schema, format_checker=None)
    except jsonschema.SchemaError as error:
        raise BadValue(
            f"in the JSON schema, {show(error.instance)} cannot stand at {show(error.json_path)}."
        ) from None


_Regex = Annotated[str, Field(pattern=r"^[^\x00]*$")]
_Source = Annotated[str, Field(pattern=r"\S")]
_Tag = Annotated[_Source, BeforeValidator(lambda x: json.dumps(x) if isinstance(x, dict) else x)]
_Strings = Annotated[
    list[Annotated[str, Field(min_length=1)]],
    BeforeValidator(lambda value: [value] if isinstance(value, str) else value),
]
_Count: Any = _whole(0)
_Schema: Any = _then(Any, _schema)
_Choices: Any = _some(str)
_CONSTRAINTS = ("json", "regex", "choice", "grammar", "json_object", "structural_tag")


@dataclass
class StructuredOutputs:
    __pydantic_config__ = {"extra": "forbid"}  # noqa: RUF012

    json: _Schema | None = None
    regex: _Regex | None = None
    choice: _Choices | None = None
    grammar: _Source | None = None
    json_object: Literal[True] | None = None
    structural_tag: _Tag | None = None
    disable_any_whitespace: bool | None = None
    disable_additional_properties: bool | None = None
    whitespace_pattern: _Regex | None = None

    def __post_init__(self) -> None:
        if sum(getattr(self, name) is not None for name in _CONSTRAINTS) != 1:
            raise ValueError(f"must have exactly one of {show_all(_CONSTRAINTS)}")


@dataclass
class RepetitionDetection:
    __pydantic_config__ = {"extra": "forbid"}  # noqa: RUF012

    min_pattern_size: _Count = 0
    max_pattern_size: _Count = 0
    min_count: _Count = 0

    def __post_init__(self) -> None:
        if self.min_pattern_size > self.max_pattern_size:
            raise ValueError('must have no "min_pattern_size" above its "max_pattern_size"')
        if self.max_pattern_size and self.min_count < 2:
            raise ValueError('must have a "min_count" of at least 2')


@dataclass
class _ResponseFormat:
    __pydantic_config__ = {"extra": "allow"}  # noqa: RUF012

    type: Literal["text", "json_object", "json_schema", "structural_tag"]
    json_schema: _Schema | None = None
    schema: _Schema | None = None

    def constraint(self) -> dict[str, Any] | None:
        if self.type == "text":
            return None
        if self.type == "structural_tag":
            return {"structural_tag": json.dumps(given(vars(self)))}
        if (schema := self.schema if self.json_schema is None else self.json_schema) is not None:
            return {"json": schema}
        if self.type == "json_schema":
            raise ValueError('must have a "json_schema" key')
        return {"json_object": True}


def _64_bits(value: dict[str, Any]) -> dict[str, Any]:
    if any(
        type(leaf) in (int, float) and not -(2**63) <= leaf < 2**64 for _, leaf in leaves(value)
    ):
        raise ValueError("must hold only 64-bit numbers")
    return value


def _constraint(name: str, kind: Any) -> Any:
    return _then(kind, lambda value: {name: value})


_Bias: Any = _then(_number(), lambda bias: min(max(bias, -100.0), 100.0))  # as vLLM's server does
_SPELT_BOOLS = {"0": 0, "1": 1}
_Logprobs = Annotated[bool | _whole(-1), BeforeValidator(lambda x: _SPELT_BOOLS.get(str(x), x))]  # type: ignore[valid-type]
_Structured: Any = _then(StructuredOutputs, lambda value: given(vars(value)))

# The fields of vLLM's SamplingParams that a request may set.
SAMPLING: dict[str, Any] = {
    "n": _whole(1),
    "temperature": _number(ge=0),
    "top_p": _number(gt=0, le=1),
    "top_k": _whole(-1),
    "min_p": _number(ge=0, le=1),
    "seed": _whole(-MAX_INT - 1, MAX_INT),
    "presence_penalty": _number(ge=-2, le=2),
    "frequency_penalty": _number(ge=-2, le=2),
    "repetition_penalty": _number(gt=0, le=1e38),  # The sampler holds it in float32.
    "repetition_detection": _then(RepetitionDetection, vars),
    "max_tokens": _Count,
    "min_tokens": _Count,
    "thinking_token_budget": _whole(-1),
    "stop": _Strings,
    "stop_token_ids": list[_Count],
    "ignore_eos": bool,
    "bad_words": _Strings,
    "logit_bias": Annotated[
        dict[_Count, _Bias], BeforeValidator(lambda x: given(x) if isinstance(x, dict) else x)
    ],
    "allowed_token_ids": _some(_Count),
    "trace_decode_token_ids": _some(_Count),
    "logprobs": _Logprobs,
    "logprob_token_ids": list[_Count],
    "prompt_logprobs": _then(_Logprobs, lambda x: None if x is False else 0 if x is True else x),
    "prompt_logprob_start": _Count,
    "prompt_logprob_token_ids": _some(list[_whole(-1)]),  # type: ignore[misc]
    "flat_logprobs": bool,
    "detokenize": bool,
    "skip_special_tokens": bool,
    "spaces_between_special_tokens": bool,
    "include_stop_str_in_output": bool,
    "skip_reading_prefix_cache": bool,
    "watermarking": bool,
    "stream_interval": _whole(1),
    "routed_experts_prompt_start": _Count,
    "extra_args": _then(dict[str, Any], _64_bits),
    "structured_outputs": _Structured,
}
# Each gives the value of "structured_outputs", or None for free text.
STRUCTURED: dict[str, Any] = {
    "guided_decoding": _Structured,
    "response_format": _then(_ResponseFormat, _ResponseFormat.constraint),
    "json_schema": _constraint("json", _Schema),
    "guided_json": _constraint("json", _Schema),
    "guided_regex": _constraint("regex", _Regex),
    "guided_choice": _constraint("choice", _Choices),
    "guided_grammar": _constraint("grammar", _Source),
}
TEMPLATE: dict[str, Any] = {
    "add_generation_prompt": bool,
    "continue_final_message": bool,
    "chat_template_kwargs": dict[str, Any],
}
TYPES = SAMPLING | STRUCTURED | TEMPLATE | {"top_logprobs": _whole(-1)}


def convert(field: str, key: str, value: Any) -> Any:
    """`value` as the field's type. The user called it `key`, and may have written it as text."""
    try:
        return _validator(field)(value)
    except ValidationError as error:
        fault = error.errors()[-1]
    steps = [each for each in fault["loc"] if "[" not in str(each)]  # not pydantic's own labels
    if fault["type"] == "unexpected_keyword_argument":
        model = RepetitionDetection if field == "repetition_detection" else StructuredOutputs
        hint = suggest(str(steps[-1]), model.__annotations__)
        raise BadValue(f'"{key}" has an unknown key {show(steps[-1])}. {hint}')
    name = key + "".join(f"[{each}]" if type(each) is int else f".{each}" for each in steps)
    if fault["type"] in ("dataclass_type", "missing"):
        raise wrong(key, f"an object{' with a ' + show(steps[-1]) if steps else ''}", value)
    rule = re.sub(r"^\w+ should|^Value error, must", "must", fault["msg"])
    rule = re.sub(r", (unable|got) .*| after validation.*", "", rule).replace(" valid ", " ")
    raise BadValue(f"{show(name)} {rule.replace(' a int', ' an int')}, not {show(fault['input'])}.")


@cache
def _validator(field: str) -> Any:
    return TypeAdapter(TYPES[field]).validator.validate_python
