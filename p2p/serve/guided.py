"""The `guided_*` fields that vLLM once had. It now ignores them, and answers in free text."""

import json

from p2p.data import fields
from p2p.data.values import BadValue

_FIELD = "structured_outputs"


def translated(body: bytes) -> bytes:
    """Raises BadValue. A body that is no request is left for vLLM to refuse."""
    try:
        asked = json.loads(body) if b'"guided_' in body else None
    except (ValueError, RecursionError):
        return body
    if not isinstance(asked, dict):
        return body
    for key in fields.STRUCTURED:
        if key.startswith("guided_") and (value := asked.pop(key, None)) is not None:
            if asked.get(_FIELD):
                raise BadValue(f'"{key}" is a second constraint on the answer. Give only one')
            asked[_FIELD] = fields.convert(key, key, value)
    return json.dumps(asked).encode()
