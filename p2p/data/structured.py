"""Structured output, from each spelling to the fields of vLLM's StructuredOutputsParams."""

import json
import math
from functools import lru_cache
from typing import Any

from p2p.data import values as v
from p2p.data.values import BadValue, Check

MAX_SCHEMA_DEPTH = 64


def _schema(name: str, value: Any) -> dict[str, Any]:
    if isinstance(value, str):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            raise v.wrong(name, "a JSON schema", value) from None
    for key, leaf in v.leaves(f'"{name}"', v.mapping(name, value), MAX_SCHEMA_DEPTH):
        if isinstance(leaf, float) and not math.isfinite(leaf):
            raise BadValue(f'"{name}" holds {v.show(leaf)}, which is not a JSON number.')
        if key == "$ref" and isinstance(leaf, str) and not leaf.startswith("#"):
            raise BadValue(
                f'"{name}" refers to {v.show(leaf)}, and nothing is fetched. '
                'Copy that schema into "$defs".'
            )
    if fault := _schema_fault(json.dumps(value)):
        raise BadValue(f'"{name}" is not a valid JSON schema: {fault}.')
    return value


@lru_cache(maxsize=256)  # Rows mostly share one schema.
def _schema_fault(spelled: str) -> str | None:
    import jsonschema  # Slow to import, and most files have no schema.

    schema = json.loads(spelled)
    validator = jsonschema.Draft7Validator
    if isinstance(schema.get("$schema"), str):
        validator = jsonschema.validators.validator_for(schema, default=validator)
    try:
        # Format checks would hold "pattern" to Python's dialect, which is not the engine's.
        validator.check_schema(schema, format_checker=None)
    except jsonschema.SchemaError as error:
        return f"{v.show(error.instance)} cannot stand at {v.show(error.json_path)}"
    except RecursionError:
        return "it nests too deeply"
    return None


def _regex(name: str, value: Any) -> str:
    if "\0" in v.string(name, value):
        raise BadValue(f'"{name}" holds a NUL character. Remove it.')
    return value


def _source(name: str, value: Any) -> str:
    v.text(name, v.string(name, value).strip())
    return value


def _tag(name: str, value: Any) -> str:
    return json.dumps(value) if isinstance(value, dict) else _source(name, value)


def _true(name: str, value: Any) -> bool:
    if value is not True:
        raise v.wrong(name, "true or left out", value)
    return True


CONSTRAINTS: dict[str, Check] = {
    "json": _schema,
    "regex": _regex,
    "choice": v.list_of(v.string, empty=False),
    "grammar": _source,
    "json_object": _true,
    "structural_tag": _tag,
}
OPTIONS: dict[str, Check] = {
    "disable_any_whitespace": v.boolean,
    "disable_additional_properties": v.boolean,
    "whitespace_pattern": _regex,
}


def _structured_outputs(name: str, value: Any) -> dict[str, Any]:
    checked = v.fields(name, value, CONSTRAINTS | OPTIONS)
    if len(checked.keys() & CONSTRAINTS.keys()) != 1:
        raise BadValue(f'"{name}" needs exactly one of {v.show_all(CONSTRAINTS)}.')
    return checked


def _json_schema(name: str, value: Any) -> dict[str, Any]:
    # OpenAI's wrapper, {"name": ..., "schema": ...}, is itself a schema that allows anything.
    if isinstance(value, dict) and "schema" in value and "type" not in value:
        return {"json": _schema(f"{name}.schema", value["schema"])}
    return {"json": _schema(name, value)}


def _response_format(name: str, value: Any) -> dict[str, Any] | None:
    given = v.without_nulls(v.mapping(name, value))
    kind = given.get("type")
    if kind == "text":
        return None
    if kind == "structural_tag":
        return {"structural_tag": json.dumps(given)}
    if kind not in ("json_object", "json_schema"):
        wanted = '"text", "json_object", "json_schema" or "structural_tag"'
        raise v.wrong(f"{name}.type", wanted, kind)
    for key in ("json_schema", "schema"):
        if key in given:
            return _json_schema(f"{name}.{key}", given[key])
    if kind == "json_schema":
        raise BadValue(f'"{name}" has the type "json_schema" but no "json_schema" key.')
    return {"json_object": True}


def _only(constraint: str) -> Check:
    return lambda name, value: {constraint: CONSTRAINTS[constraint](name, value)}


# Each gives the value of "structured_outputs", or None for free text.
SPELLINGS: dict[str, Check] = {
    "structured_outputs": _structured_outputs,
    "guided_decoding": _structured_outputs,
    "response_format": _response_format,
    "json_schema": _json_schema,
    "guided_json": _only("json"),
    "guided_regex": _only("regex"),
    "guided_choice": _only("choice"),
    "guided_grammar": _only("grammar"),
}
