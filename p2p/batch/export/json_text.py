"""An Arrow array's values as JSON text, made a column at a time, with no Python object for each."""

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from p2p.batch.export.choices import each

_NEEDS_ESCAPES = r'[\x00-\x1f"\\]'


def json_text(values: pa.Array) -> pa.Array:
    """For structs, lists, strings, truth values and finite numbers. A null stays null."""
    if values.null_count == len(values):
        return pa.nulls(len(values), pa.string())
    if pa.types.is_struct(values.type):
        return _objects(values)
    if pa.types.is_list(values.type):
        items = each(values, lambda items: json_text(items).fill_null("null"))
        return _joined("[", pc.binary_join(items, ","), "]")
    if pa.types.is_string(values.type):
        return _strings(values)
    return values.cast(pa.string())


def _objects(values: pa.Array) -> pa.Array:
    parts, fixed = [], "{"
    for field, column in zip(values.type, values.flatten(), strict=True):
        fixed += f'"{field.name}":'
        if column.null_count == len(column):
            fixed += "null,"
        else:
            parts += [fixed, json_text(column).fill_null("null")]
            fixed = ","
    ends = pc.if_else(values.is_valid(), fixed.removesuffix(",") + "}", None)
    return _joined(*parts, ends)


def _strings(values: pa.Array) -> pa.Array:
    quoted = _joined('"', values, '"')
    is_special = pc.match_substring_regex(values, _NEEDS_ESCAPES).fill_null(False)
    if not is_special.true_count:
        return quoted
    escaped = [*map(msgspec.json.encode, values.filter(is_special).to_pylist())]
    return pc.replace_with_mask(quoted, is_special, pa.array(escaped, pa.string()))


def _joined(*parts: str | pa.Array) -> pa.Array:
    return pc.binary_join_element_wise(*parts, "")
