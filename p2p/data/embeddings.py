"""The request values of an embedding, which has none of those that steer generation."""

from collections.abc import Mapping
from typing import Any

from p2p.data import fields, sampling
from p2p.data import values as v
from p2p.data.spec import Api
from p2p.data.values import BadValue

_OWN = ("dimensions", "encoding_format", "use_activation")
_SHARED = ("truncate_prompt_tokens", "truncation_side", "add_special_tokens", "priority", "user")
# A vector is stored as numbers, so that it has one type however a row asks for it.
_PACKING = ("encoding_format", "embed_dtype", "endianness")


def divide(defaults: Mapping[str, Any], api: Api | None) -> tuple[dict[str, Any], dict[str, Any]]:
    """The defaults for generation, and those for embeddings: a batch file may ask for both."""
    flat = sampling.flattened(defaults)
    if api == "embedding":
        return {}, for_server({}, flat)
    for_text = {key: value for key, value in flat.items() if key not in _OWN}
    return for_text, for_server({}, {key: flat[key] for key in (*_OWN, *_SHARED) if key in flat})


def for_server(defaults: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    values = defaults | sampling.flattened(own)
    for key, value in values.items():
        if key in fields.TYPES or key in sampling.ALIASES:
            raise BadValue(f'"{key}" means nothing for an embedding. Remove it.')
        if key == "input":
            raise BadValue('"input" comes from each row. Remove it.')
        if key == "dimensions" and (type(value) is not int or value < 1):
            raise v.wrong(key, "a whole number of at least 1", value)
        if key not in _OWN and (meant := v.near_miss(key, _OWN)):
            raise BadValue(f'{v.show(key)} is not a request value. Did you mean "{meant}"?')
    return {key: value for key, value in values.items() if key not in _PACKING}
