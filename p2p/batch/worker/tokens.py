"""Tells an answer from the reasoning before it, and counts the tokens of each."""

import re
from collections.abc import Awaitable, Callable
from typing import Any

from p2p.data.results.responses import Counts

_THINK, _THOUGHT = "<think>", "</think>"
_FINAL, _END_OF_FINAL, _END = "[BEGIN FINAL RESPONSE]", "[END FINAL RESPONSE]", "<|end|>"
MARK = re.compile("|".join(map(re.escape, (_THINK, _THOUGHT, _FINAL, _END_OF_FINAL, _END))))

Tokenizer = Callable[[str], Awaitable[int | None]]


def split(choice: dict[str, Any]) -> tuple[str, str]:
    """The reasoning and the answer, without the marks around them."""
    reasoning, text = _texts(choice)
    if _FINAL in text:
        before, _, text = text.rpartition(_FINAL)
    elif _THOUGHT in text:  # A chat template may have put the opening tag in the prompt.
        before, _, text = text.partition(_THOUGHT)
    elif text.lstrip().startswith(_THINK):  # cut off while it thought
        before, text = text, ""
    else:
        before = None
    if before is not None:
        reasoning, text = reasoning + before.replace(_THINK, "", 1).strip(), text.strip()
    for mark in (_END, _END_OF_FINAL):
        if text.rstrip().endswith(mark):
            text = text.rstrip().removesuffix(mark).rstrip()
    return reasoning, text


async def count(body: dict[str, Any], tokenizer: Tokenizer | None) -> Counts:
    """`body` has a list of choices, or none. All else in it may be missing, or of any type."""
    usage, choices = body.get("usage", {}), body.get("choices", ())
    total = _number(usage, "completion_tokens")
    cut_off = any(choice.get("finish_reason") == "length" for choice in choices)
    counts = Counts(_number(usage, "prompt_tokens"), total, total, cut_off=cut_off)
    if not total:
        return counts
    if reported := _number(usage.get("completion_tokens_details"), "reasoning_tokens"):
        counts.answer_tokens = max(total - reported, 0)
        return counts
    answers = [split(choice)[1] for choice in choices]
    kept = sum(map(len, answers))
    generated = sum(len(text) for choice in choices for text in _texts(choice))
    if kept == generated:
        return counts
    sizes = [await tokenizer(each) if tokenizer else None for each in answers if each]
    if None in sizes:
        counts.answer_tokens, counts.estimated = round(total * kept / generated), True
    else:
        counts.answer_tokens = min(total, sum(filter(None, sizes)))
    return counts


def _texts(choice: dict[str, Any]) -> tuple[str, str]:
    """The reasoning that the server has set apart, and the rest."""
    message = choice.get("message")
    if not isinstance(message, dict):
        message = {"content": choice.get("text")}
    apart, rest = (
        message.get("reasoning") or message.get("reasoning_content"),
        message.get("content"),
    )
    return (apart if isinstance(apart, str) else "", rest if isinstance(rest, str) else "")


def _number(values: Any, name: str) -> int:
    value = values.get(name) if isinstance(values, dict) else None
    return value if type(value) is int and 0 <= value < 2**40 else 0
