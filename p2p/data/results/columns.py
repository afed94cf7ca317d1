"""The one schema of Parquet results. It does not depend on what any row holds."""

from collections.abc import Iterable
from typing import Any

import msgspec
import pyarrow as pa

from p2p.data.results.responses import Counts, Response, Result

# A dict is a struct, a list holds the shape of its items, and the rest are Python's types.
Shape = Any
Place = tuple[str | int, ...]

_TOKEN = {"token": str, "bytes": [int], "logprob": float}
_CALL = {"name": str, "arguments": str}
_RESPONSE = {
    "id": str,
    "object": str,
    "created": int,
    "model": str,
    "system_fingerprint": str,
    "service_tier": str,
    "choices": [
        {
            "index": int,
            "finish_reason": str,
            "text": str,
            "message": {
                "role": str,
                "content": str,
                "reasoning": str,
                "reasoning_content": str,
                "refusal": str,
                "function_call": _CALL,
                "tool_calls": [{"id": str, "type": str, "function": _CALL}],
            },
            "logprobs": {
                "content": [_TOKEN | {"top_logprobs": [_TOKEN]}],
                "tokens": [str],
                "token_logprobs": [float],
                "text_offset": [int],
            },
        }
    ],
    "usage": {
        "prompt_tokens": int,
        "completion_tokens": int,
        "total_tokens": int,
        "prompt_tokens_details": {"cached_tokens": int},
        "completion_tokens_details": {"reasoning_tokens": int},
    },
}
_COLUMNS = {
    "response": _RESPONSE,
    "error": {"code": str, "message": str, "status_code": int},
    "extra": str,  # JSON: [place, value] for all of a response that has no field above
    "index": int,
    "rank": int,
    "counts": {field.name: field.type for field in msgspec.structs.fields(Counts)},
}
_TYPES = {str: pa.string(), int: pa.int64(), float: pa.float64(), bool: pa.bool_()}
WITHOUT_RESPONSE = ["id", "error", "index", "counts"]


def schema(id_type: type) -> pa.Schema:
    return pa.schema(_arrow_type({"id": id_type} | _COLUMNS))


def to_table(results: Iterable[Result], rank: int, id_type: type) -> pa.Table:
    rows = []
    for result in results:
        # A failed row's `response` is null, so all that the server said of it is extra.
        extra: list[tuple[Place, Any]] = [((), result.refusal)] if result.refusal else []
        rows.append(
            {
                "id": None if result.id is None else id_type(result.id),
                "response": result.response and _fitted(result.response, _RESPONSE, (), extra),
                "error": result.error,
                "extra": msgspec.json.encode(extra).decode() if extra else None,
                "index": result.index,
                "rank": rank,
                "counts": msgspec.structs.asdict(result.counts),
            }
        )
    return pa.Table.from_pylist(rows, schema(id_type))


def to_result(row: dict[str, Any]) -> Result:
    response, extra = row.get("response"), msgspec.json.decode(row.get("extra") or "[]")
    refusal = Response(**extra.pop()[1]) if extra and row["error"] else None
    for (*way, last), value in extra:
        holder: Any = response
        for step in way:
            holder = holder[step]
        holder[last] = value
    return Result(row["index"], row["id"], response, row["error"], Counts(**row["counts"]), refusal)


def _arrow_type(shape: Shape) -> pa.DataType:
    if isinstance(shape, dict):
        return pa.struct({name: _arrow_type(each) for name, each in shape.items()})
    return pa.list_(_arrow_type(shape[0])) if isinstance(shape, list) else _TYPES[shape]


def _fitted(value: Any, shape: Shape, place: Place, extra: list[tuple[Place, Any]]) -> Any:
    """`value` without what `shape` cannot hold, which goes to `extra`."""
    kind = type(value)
    if kind is shape and (kind is not int or abs(value) < 2**63):
        return value
    if kind is dict and type(shape) is dict:
        return {
            name: _fitted(each, shape.get(name), (*place, name), extra)
            for name, each in value.items()
            if each is not None
        }
    if kind is list and type(shape) is list:
        return [_fitted(each, shape[0], (*place, at), extra) for at, each in enumerate(value)]
    if kind is int and shape is float and abs(value) < 2**53:
        return float(value)
    if value is not None:
        extra.append((place, value))
    return None
