"""The shape of a chat or a prompt. What a server might take is left for the server to judge."""

import re
from typing import Any

from p2p.data.values import BadValue, finite, show, show_all, without_nulls, wrong

ROLES = ("system", "developer", "user", "assistant", "tool")
_WRITTEN_CHAT = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']""")


def check_messages(name: str, messages: Any) -> None:
    if type(messages) is not list or not messages:
        raise wrong(name, "a list of one message or more", messages)
    for at, message in enumerate(messages):
        if not isinstance(message, dict):
            raise wrong(f"{name}[{at}]", 'an object with a "role" and a "content"', message)
        if type(message.get("role")) is not str or type(message.get("content")) is not str:
            _check_unusual(f"{name}[{at}]", message)
        # Many chat templates leave out, without a word, a message whose role they do not know.
        if message["role"] not in ROLES and (role := message["role"].strip().lower()) in ROLES:
            message["role"] = role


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


def with_system(messages: list[dict[str, Any]], own: Any, default: str | None) -> list[dict]:
    """`own` is the row's, apart from its messages. The default is for a row that has neither."""
    if own is not None and not isinstance(own, str):
        raise BadValue(f'"system" must be text, not {show(own)}. If it is your data, rename it.')
    if messages[0]["role"] in ("system", "developer"):
        if own and own != messages[0].get("content"):
            raise BadValue('"system" and the first message disagree. Keep one of them.')
        return messages
    text = own or default
    return [{"role": "system", "content": text}, *messages] if text else messages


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


def text_only(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """For the engine in this process, which would download what any other part points to."""
    return [_text_message(f"messages[{at}]", each) for at, each in enumerate(messages)]


def _text_message(name: str, given: dict[str, Any]) -> dict[str, Any]:
    message = {"role": given["role"]} | finite(without_nulls(given))
    if message["role"] not in ROLES:
        raise wrong(f"{name}.role", f"one of {show_all(ROLES)}", message["role"])
    calls = message.get("tool_calls", [])
    if type(calls) is not list or not all(isinstance(call, dict) for call in calls):
        raise wrong(f"{name}.tool_calls", "a list of objects", calls)
    if isinstance(parts := message.get("content"), list):
        message["content"] = [_text_part(f"{name}.content", part) for part in parts]
    return message


def _text_part(name: str, value: str | dict[str, Any]) -> dict[str, str]:
    part = {"text": value} if isinstance(value, str) else without_nulls(value)
    is_text = part.pop("type", "text") in ("text", "input_text", "output_text")
    if not is_text or list(part) != ["text"] or not isinstance(part["text"], str):
        raise BadValue(f'"{name}" has the part {show(value)}, but a pipeline takes only text.')
    return {"type": "text", "text": part["text"]}
