"""Text from users and models, made safe for a line of JSON or for a terminal."""

import json
import re
from typing import Any

from p2p.data.values import finite

# OpenAI's API and vLLM's server write this for the logarithm of 0.
LOWEST_LOGPROB = -9999.0

# What a terminal obeys, what some readers take for the end of a line, the marks that reorder
# text, and halves of characters, which UTF-8 cannot hold.
_UNSAFE = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    return _UNSAFE.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


def json_line(value: Any) -> str:
    """Strict JSON on one line, with other scripts left readable."""
    try:
        line = json.dumps(value, ensure_ascii=False, allow_nan=False)
    except ValueError:
        line = json.dumps(finite(value, LOWEST_LOGPROB), ensure_ascii=False)
    # These characters can only stand inside strings, where JSON reads the same escapes.
    return printable(line)
