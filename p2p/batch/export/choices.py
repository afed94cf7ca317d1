"""The choices of responses as typed columns, whichever API gave them."""

from collections.abc import Callable
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from p2p.batch.worker import tokens

Shape = Literal["rows", "lists", "first"]

TEXT = (
    *("response_text", "response_reasoning", "response_answer", "response_tool_calls"),
    *("finish_reason", "response_token_ids", "response_token_texts", "response_logprobs"),
    "response_top_logprobs",
)
_TOP = pa.list_(pa.list_(pa.struct({"token": pa.string(), "logprob": pa.float64()})))


def of_text(responses: pa.Array) -> pa.Array:
    """For each response, a list of structs with the fields of TEXT."""
    return _in_order(_field(responses, "choices"), _typed)


def of_embeddings(responses: pa.Array) -> pa.Array:
    return _in_order(_field(responses, "data"), lambda items: _field(items, "embedding"))


def prompt_token_ids(responses: pa.Array) -> pa.Array:
    """A chat has them once, and a plain completion in each choice."""
    choices = _field(responses, "choices")
    starts, sizes = _spans(choices)
    firsts = pa.array(starts, mask=sizes == 0)
    in_choice = _field(choices.flatten(), "prompt_token_ids").take(firsts)
    return _either(_field(responses, "prompt_token_ids"), in_choice)


def _typed(choices: pa.Array) -> pa.Array:
    message, logprobs = _field(choices, "message"), _field(choices, "logprobs")
    text = _either(_field(message, "content"), _field(choices, "text"))
    apart = _either(_filled(_field(message, "reasoning")), _field(message, "reasoning_content"))

    def of_tokens(in_chat: str, in_completion: str) -> pa.Array:
        listed = each(_field(logprobs, "content"), lambda items: _field(items, in_chat))
        plain = _field(logprobs, in_completion)
        return _either(listed.cast(plain.type), plain)

    values = (
        *(text, *_split(apart, text), _field(message, "tool_calls")),
        *(_field(choices, "finish_reason"), _field(choices, "token_ids")),
        *(of_tokens("token", "tokens"), of_tokens("logprob", "token_logprobs")),
        of_tokens("top_logprobs", "top_logprobs").cast(_TOP),
    )
    return pa.StructArray.from_arrays(values, TEXT)


def _split(apart: pa.Array, text: pa.Array) -> tuple[pa.Array, pa.Array]:
    """The reasoning and the answer. Only a text with a mark in it needs Python."""
    marked = pc.match_substring_regex(text, tokens.MARK.pattern).fill_null(False)
    both = zip(apart.filter(marked).to_pylist(), text.filter(marked).to_pylist(), strict=True)
    found = [tokens.split({"message": {"reasoning": one, "content": other}}) for one, other in both]
    reasoning, answer = (
        pc.replace_with_mask(whole, marked, pa.array([pair[at] for pair in found], pa.string()))
        for at, whole in enumerate((apart, text))
    )
    return _filled(reasoning), answer


def counts(lists: pa.Array) -> np.ndarray:
    return lists.value_lengths().fill_null(0).to_numpy()


def spread(sizes: np.ndarray, shape: Shape) -> tuple[np.ndarray, np.ndarray]:
    """For each row to write: its response, and its choice's number or -1."""
    rows = np.maximum(sizes, 1) if shape == "rows" else np.ones_like(sizes)
    parents = np.repeat(np.arange(len(rows)), rows)
    numbers = np.arange(len(parents)) - (np.cumsum(rows) - rows)[parents]
    return parents, np.where(sizes[parents] > 0, numbers, -1)


def picked(lists: pa.Array, parents: np.ndarray, numbers: np.ndarray) -> pa.Array:
    """An item of each list, or null where it has no such item."""
    starts, sizes = (side[parents] for side in _spans(lists))
    is_absent = (numbers < 0) | (numbers >= sizes)
    return lists.flatten().take(pa.array(starts + numbers, mask=is_absent))


def listed(lists: pa.Array, name: str) -> pa.Array:
    return each(lists, lambda items: _field(items, name))


def _in_order(lists: pa.Array, change: Callable[[pa.Array], pa.Array]) -> pa.Array:
    """A server may list its items in any order, since each has an `index`."""
    sizes, items = counts(lists), lists.flatten()
    parents = np.repeat(np.arange(len(sizes)), sizes)
    order = np.lexsort((_field(items, "index").fill_null(0).to_numpy(), parents))
    is_sorted = (order[1:] > order[:-1]).all()
    return each(lists, lambda _: change(items if is_sorted else items.take(order)))


def each(lists: pa.Array, change: Callable[[pa.Array], pa.Array]) -> pa.Array:
    """The same lists, of the changed items."""
    starts, sizes = _spans(lists)
    offsets = pa.array(np.append(starts, sizes.sum()), pa.int32())
    return pa.ListArray.from_arrays(offsets, change(lists.flatten()), mask=lists.is_null())


def _spans(lists: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """Where each list starts among the flattened items, and its length."""
    sizes = counts(lists)
    return np.cumsum(sizes) - sizes, sizes


def _field(structs: pa.Array, name: str) -> pa.Array:
    return pc.struct_field(structs, name)  # null wherever the struct is


def _either(first: pa.Array, second: pa.Array) -> pa.Array:
    if second.null_count == len(second):
        return first
    return second if first.null_count == len(first) else pc.coalesce(first, second)


def _filled(texts: pa.Array) -> pa.Array:
    return pc.if_else(pc.equal(texts, ""), None, texts)
