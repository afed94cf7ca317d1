"""Counts a request's tokens as a server would, with the model's tokenizer and chat template."""

from typing import Any

from p2p.data.bodies import CHAT, EMBEDDING, INPUT_KEYS
from p2p.data.escaping import printable
from p2p.data.values import BadValue

_TEMPLATE_VALUES = ("tools", "documents", "chat_template", "continue_final_message")


class Lengths:
    def __init__(self, model: str | None, limit: int | None, trust_remote_code: bool) -> None:
        """Without `model`, nothing is counted."""
        self._tokenizer: Any = None
        self._limit, self._why_not = limit, "no tokenizer is at hand"
        self._counted = self._tokens = self._longest = self._left_out = 0
        if model is not None:
            try:
                self._tokenizer = _load_tokenizer(model, trust_remote_code)
            except Exception as error:  # A model's own code may raise anything.
                self._why_not = f"the tokenizer of {model} did not load ({_brief(error)})"

    def check(self, path: str, body: dict[str, Any]) -> None:
        if self._tokenizer is None:
            return
        given = body[INPUT_KEYS[path]]
        tokens = self._count_chat(body) if path == CHAT else self._count_prompt(given)
        if tokens is None:
            self._left_out += 1
            return
        self._counted, self._tokens = self._counted + 1, self._tokens + tokens
        self._longest = max(self._longest, tokens)
        if self._limit is None or body.get("truncate_prompt_tokens"):
            return
        asked = body.get("max_completion_tokens") or body.get("max_tokens")
        asked = asked if type(asked) is int else None
        if tokens + (asked or path != EMBEDDING) > self._limit:
            answer = f" and asks for {asked:,} more" if asked else ""
            raise BadValue(
                f"the prompt has {tokens:,} tokens{answer}, but the model takes {self._limit:,} "
                "with the answer. Shorten it, or raise max-model-len."
            )

    def notes(self) -> list[str]:
        if self._tokenizer is None:
            return [f"Prompt lengths were not checked: {self._why_not}."]
        notes = []
        if self._counted:
            limit = f"the limit is {self._limit:,}" if self._limit else "no limit is known"
            notes.append(
                f"The prompts have {self._tokens:,} tokens, and the longest {self._longest:,}; "
                f"{limit}."
            )
        if self._left_out:
            notes.append(
                f"Chats with images, sound or tool calls, not counted: {self._left_out:,}."
            )
        return notes

    def _count_prompt(self, prompt: Any, special: bool = True) -> int:
        if isinstance(prompt, str):
            return len(self._tokenizer.encode(prompt, add_special_tokens=special, verbose=False))
        if type(prompt[0]) is int:
            return len(prompt)
        return max(
            self._count_prompt(each) if isinstance(each, str) else len(each) for each in prompt
        )

    def _count_chat(self, body: dict[str, Any]) -> int | None:
        messages = [_as_text(message) for message in body["messages"]]
        if None in messages:
            return None
        if not self._tokenizer.chat_template and "chat_template" not in body:
            # The server may be given one, so the text alone is all that is certain.
            return self._count_prompt("".join(each["content"] for each in messages if each))
        try:
            values = {key: body[key] for key in _TEMPLATE_VALUES if key in body}
            values["add_generation_prompt"] = body.get("add_generation_prompt", True)
            values |= body.get("chat_template_kwargs", {}) | {"tokenize": False}
            text = self._tokenizer.apply_chat_template(messages, **values)
        except Exception as error:  # A template raises what it likes.
            raise BadValue(f"the model's chat template refuses the row: {_brief(error)}.") from None
        return self._count_prompt(text, special=False)


def _as_text(message: dict[str, Any]) -> dict[str, Any] | None:
    """None for what servers rewrite, each in its own way, before the template sees it."""
    content = message.get("content")
    if content is None or message.get("tool_calls"):
        return None
    if isinstance(content, list):
        texts = [part if isinstance(part, str) else part.get("text") for part in content]
        if not all(isinstance(text, str) for text in texts):
            return None
        content = "\n".join(map(str, texts))
    return message | {"content": content}


def _load_tokenizer(model: str, trust_remote_code: bool) -> Any:
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(model, trust_remote_code=trust_remote_code)


def _brief(error: Exception) -> str:
    return printable(str(error).strip().partition("\n")[0][:200].rstrip("."))
