"""The shape of a chat or a prompt. What a server might take is left for the server to judge."""

import ast
import re
import warnings
from contextlib import suppress
from typing import Any

from p2p.data.json_files import parse_json
from p2p.data.values import BadValue, show, show_all, wrong

_WRITTEN_CHAT = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']""")
_MOST_LITERAL_CHARS = 1 << 20


def check_messages(name: str, messages: Any) -> None:
    if type(messages) is not list or not messages:
        raise wrong(name, "a list of one message or more", messages)
    for at, message in enumerate(messages):
        if not isinstance(message, dict):
            raise wrong(f"{name}[{at}]", 'an object with a "role" and a "content"', message)
        if type(message.get("role")) is not str or type(message.get("content")) is not str:
            _check_unusual(f"{name}[{at}]", message)


def _check_unusual(name: str, message: dict[str, Any]) -> None:
    role, content = message.get("role"), message.get("content")
    given = [key for key, value in message.items() if value is not None]
    # An assistant's turn may consist of tool calls, a refusal, audio or reasoning.
    if role is None or (content is None and (role != "assistant" or len(given) == 1)):
        missing = "role" if role is None else "content"
        raise BadValue(f'"{name}" has no "{missing}" (found {show_all(given) or "nothing"}).')
    if not isinstance(role, str):
        raise wrong(f"{name}.role", "a string", role)
    if content is None or isinstance(content, str):
        return
    if not isinstance(content, list) or not all(isinstance(part, dict | str) for part in content):
        raise wrong(f"{name}.content", "a string or a list of parts", content)


def check_prompt(name: str, prompt: Any) -> None:
    if isinstance(prompt, str):
        if not prompt:
            raise BadValue(f"{show(name)} is empty.")
    elif is_chat(prompt):
        raise BadValue(f"{show(name)} holds messages, which need the chat-completion API.")
    elif type(prompt) is not list or {type(each) for each in prompt} not in ({int}, {str}, {list}):
        raise wrong(name, "text, a list of messages or a list of token ids", prompt)


def is_chat(value: Any) -> bool:
    return type(value) is list and bool(value) and isinstance(value[0], dict)


def holds_chat(text: str) -> bool:
    return _WRITTEN_CHAT.match(text) is not None


def read_cell(name: str, text: str) -> Any:
    """A list or an object that a table holds as JSON, or in Python's spelling as pandas writes."""
    try:
        return parse_json(text)
    except BadValue as problem:
        if len(text) <= _MOST_LITERAL_CHARS and text.lstrip().startswith(("[", "{")):
            failures = suppress(ValueError, TypeError, SyntaxError, MemoryError, RecursionError)
            with failures, warnings.catch_warnings(action="ignore"):
                return ast.literal_eval(text.strip())
        raise BadValue(f"in {show(name)}, {problem}") from None
