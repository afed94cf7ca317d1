"""The shape of a chat. Only text passes: vLLM would download what any other part points to."""

from typing import Any

from p2p.data import values as v
from p2p.data.values import BadValue

ROLES = ("system", "developer", "user", "assistant", "tool")


def check_messages(name: str, value: Any) -> list[dict[str, Any]]:
    return v.list_of(_message, empty=False)(name, value)


def _message(name: str, value: Any) -> dict[str, Any]:
    message = v.without_nulls(v.mapping(name, value))
    calls_tools = message.get("role") == "assistant" and bool(message.get("tool_calls"))
    for key in ("role",) if calls_tools else ("role", "content"):
        if key not in message:
            found = v.show_all(message) or "nothing"
            raise BadValue(f'"{name}" has no "{key}" (found {found}).')
    # Many chat templates leave out, without a word, a message whose role they do not know.
    role = v.string(f"{name}.role", message["role"]).strip().lower()
    if role not in ROLES:
        raise v.wrong(f"{name}.role", f"one of {v.show_all(ROLES)}", message["role"])
    del message["role"]
    if "tool_calls" in message:
        v.list_of(v.mapping)(f"{name}.tool_calls", message["tool_calls"])
    content = message.get("content", "")
    if isinstance(content, list):
        message["content"] = v.list_of(_part, empty=False)(f"{name}.content", content)
    elif not isinstance(content, str):
        raise v.wrong(f"{name}.content", "a string or a list of text parts", content)
    return {"role": role, **v.finite(message)}


def _part(name: str, value: Any) -> dict[str, str]:
    part = {"text": value} if isinstance(value, str) else v.without_nulls(v.mapping(name, value))
    kind = part.pop("type", "text")
    others = [key for key in part if key != "text"]
    if kind not in ("text", "input_text", "output_text") or others:
        found = f"the key {v.show(others[0])}" if kind == "text" else f"the type {v.show(kind)}"
        raise BadValue(f'"{name}" has {found}, but a pipeline takes only text. Remove it.')
    return {"type": "text", "text": v.string(f"{name}.text", part.get("text"))}
