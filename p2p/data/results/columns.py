"""The one schema of Parquet results. It does not depend on what any row holds."""

from collections.abc import Iterable
from typing import Any

import msgspec
import pyarrow as pa

from p2p.data.results.responses import Counts, Response, Result

# A dict is a struct, a list holds the shape of its items, and the rest are types.
Shape = Any
Place = tuple[str | int, ...]

_TOKEN = {"token": str, "bytes": [int], "logprob": float}
_VECTOR = [pa.float32()]  # No model gives more digits.
_BY_TOKEN = [{"token": str, "logprob": float}]  # stands for an object whose keys are tokens
_CALL = {"name": str, "arguments": str}
_RESPONSE = {
    "id": str,
    "object": str,
    "created": int,
    "model": str,
    "system_fingerprint": str,
    "service_tier": str,
    "prompt_token_ids": [int],
    "data": [{"index": int, "object": str, "embedding": _VECTOR}],
    "choices": [
        {
            "index": int,
            "finish_reason": str,
            "stop_reason": str,
            "text": str,
            "token_ids": [int],
            "prompt_token_ids": [int],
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
                "top_logprobs": [_BY_TOKEN],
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
    "key": int,
    "output": str,  # JSON, as is the next
    "turns": str,
}
_TYPES = {str: pa.string(), int: pa.int64(), float: pa.float64(), bool: pa.bool_()}
WITHOUT_RESPONSE = ["id", "error", "index", "counts", "key"]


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
                "extra": _json(extra or None),
                "index": result.index,
                "rank": rank,
                "counts": msgspec.structs.asdict(result.counts),
                "key": result.key or None,
                "output": _json(result.output),
                "turns": _json(result.turns),
            }
        )
    return pa.Table.from_pylist(rows, schema(id_type))


def upgraded(table: pa.Table, id_type: type) -> pa.Table:
    """With today's schema, into which more of an older file's responses may fit."""
    if "key" in table.column_names or not table.num_rows:
        return table
    rank, batches = table["rank"][0].as_py(), table.to_batches(1024)
    return pa.concat_tables(
        to_table(map(to_result, batch.to_pylist()), rank, id_type) for batch in batches
    )


def to_result(row: dict[str, Any]) -> Result:
    result = Result(row["index"], row["id"], None, row["error"], Counts(**row["counts"]))
    result.key = row.get("key") or 0
    if "response" in row:
        if row["response"] is not None:
            result.response = whole_response(row["response"], row["extra"])
        elif row["extra"]:
            result.refusal = Response(**msgspec.json.decode(row["extra"])[0][1])
        result.output = msgspec.json.decode(row.get("output") or "null")
        result.turns = msgspec.json.decode(row.get("turns") or "null")
    return result


def whole_response(response: dict[str, Any], extra: str | None) -> dict[str, Any]:
    """As the server gave it, but for nulls. It changes `response`."""
    for choice in response["choices"] or ():
        if tops := choice and choice["logprobs"] and choice["logprobs"].get("top_logprobs"):
            tops[:] = (top and {each["token"]: each["logprob"] for each in top} for top in tops)
    for (*way, last), value in msgspec.json.decode(extra) if extra else ():
        holder: Any = response
        for step in way:
            holder = holder[step]
        holder[last] = value
    return response


def _json(value: Any) -> str | None:
    return None if value is None else msgspec.json.encode(value).decode()


def _arrow_type(shape: Shape) -> pa.DataType:
    if isinstance(shape, dict):
        return pa.struct({name: _arrow_type(each) for name, each in shape.items()})
    return pa.list_(_arrow_type(shape[0])) if isinstance(shape, list) else _TYPES.get(shape, shape)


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
    if kind is dict and shape is _BY_TOKEN and {*map(type, value.values())} == {float}:
        return [{"token": token, "logprob": logprob} for token, logprob in value.items()]
    if kind is list and shape is _VECTOR and {*map(type, value)} <= {float, int}:
        return [*map(float, value)]
    if kind is list and type(shape) is list and shape is not _BY_TOKEN and shape is not _VECTOR:
        return [_fitted(each, shape[0], (*place, at), extra) for at, each in enumerate(value)]
    if kind is int and shape is float and abs(value) < 2**53:
        return float(value)
    if value is not None:
        extra.append((place, value))
    return None
