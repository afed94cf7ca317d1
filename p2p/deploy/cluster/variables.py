"""`$NAME`, `${NAME}` and `${NAME:-default}` in a config's text. `\\$` is a dollar sign.

Nothing else is special, so no command is ever run.
"""

import re
import shlex
from collections.abc import Mapping

_REFERENCE = re.compile(
    r"\\\$|\$(?P<brace>\{)?(?P<name>[A-Za-z_]\w*)"
    r"(?(brace)(?::-(?P<default>(?:[^{}]|\{\w+\})*))?\})",
    re.ASCII,
)


def expand(text: str, values: Mapping[str, str]) -> str:
    """As in a shell, a variable that is not set is empty."""

    def value(found: re.Match[str]) -> str:
        if found["name"] is None:
            return "$"
        return values.get(found["name"]) or expand(found["default"] or "", values)

    return _REFERENCE.sub(value, text)


def names(text: str) -> list[str]:
    found = [each for each in _REFERENCE.finditer(text) if each["name"]]
    return [name for each in found for name in (each["name"], *names(each["default"] or ""))]


def unset(text: str, values: Mapping[str, str]) -> list[str]:
    """The variables that `text` needs, and has no default for."""
    missing: list[str] = []
    for each in _REFERENCE.finditer(text):
        if each["name"] and not values.get(each["name"]):
            missing += [each["name"]] if each["default"] is None else unset(each["default"], values)
    return missing


def is_reference(text: str) -> bool:
    found = _REFERENCE.fullmatch(text)
    return bool(found and found["name"] and not found["default"])


def escape(text: str) -> str:
    """What expands to `text`."""
    return text.replace("$", "\\$")


def for_shell(text: str) -> str:
    """One word, which bash expands as `expand` would."""
    words, end = [], 0
    for each in _REFERENCE.finditer(text):
        words.append(_quoted(text[end : each.start()]))
        if each["name"] is None:
            words.append("'$'")
        else:
            words.append(f"${{{each['name']}:-{for_shell(each['default'] or '')}}}")
        end = each.end()
    return "".join([*words, _quoted(text[end:])])


def _quoted(text: str) -> str:
    return shlex.quote(text) if text else ""
