import asyncio

import pytest

from p2p.batch.worker import tokens


@pytest.mark.parametrize(
    ("text", "reasoning", "answer"),
    [
        (" plain\n", "", " plain\n"),
        ("<think>\nhm\n</think>\n\nyes", "hm", "yes"),
        ("hm</think>yes", "hm", "yes"),
        ("<think>hm, and", "hm, and", ""),
        ("a tag such as <think> is text", "", "a tag such as <think> is text"),
        ("hm\n[BEGIN FINAL RESPONSE]\nyes\n[END FINAL RESPONSE]\n<|end|>", "hm", "yes"),
        ("yes<|end|>\n", "", "yes"),
        ("<|end|> is a token", "", "<|end|> is a token"),
    ],
)
def test_an_answer_is_told_from_its_reasoning(text, reasoning, answer):
    assert tokens.split({"text": text}) == (reasoning, answer)
    assert tokens.split({"message": {"content": text}}) == (reasoning, answer)


def test_a_tokenizer_counts_each_choices_answer():
    async def words(text):
        return len(text.split())

    choices = [{"text": "<think>a b c</think>d e"}, {"text": "<think>a"}, {"text": "f"}]
    body = {"choices": choices, "usage": {"completion_tokens": 10}}
    counts = asyncio.run(tokens.count(body, words))
    assert (counts.answer_tokens, counts.estimated) == (3, False)
