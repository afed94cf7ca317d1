"""A real model's answers to the chats, and a real drafter's drafts, for emulated GPUs to replay.

python -m benchmarks.recording MODEL DRAFTER TOKENS FILE
"""

import random
import sys
import time
from pathlib import Path

import msgspec

from p2p.cli.bench import prompts
from p2p.planning.drafting import CANDIDATES
from p2p.planning.tree import Node, Tree


class Chat(msgspec.Struct):
    prompt: list[int]
    answer: list[int]
    drafts: list[dict[int, float]]  # for each token of the answer, best first


def read(file: Path | str) -> list[Chat]:
    return msgspec.json.decode(Path(file).read_bytes(), type=list[Chat])


class Replay:
    """Both models. After a wrong token the drafter is as sure as at some other place, and wrong."""

    def __init__(self, file: str, pass_s: float) -> None:
        self._chats = {tuple(chat.prompt): chat for chat in read(file)}
        self._running: dict[str, Chat] = {}
        self._pass_s, self._random = pass_s, random.Random(0)

    def add(self, id_: str, prompt: list[int]) -> None:
        # Other prompts only warm the ring up.
        self._running[id_] = self._chats.get(tuple(prompt)) or Chat(prompt, [], [])

    def sample(self, id_: str, position: int, drafts: list[int]) -> list[int]:
        """After the token at that position, up to the first wrong draft."""
        sampled = [self._true(id_, position + 1)]
        while drafts[: len(sampled)] == sampled:
            sampled.append(self._true(id_, position + 1 + len(sampled)))
        return sampled

    def last_position(self, id_: str) -> int:
        return len(self._running[id_].prompt) + len(self._running[id_].answer) - 2

    def candidates(self, id_: str, tree: Tree, node: Node) -> tuple[dict[int, float], bool]:
        time.sleep(self._pass_s)
        chat, path = self._running[id_], node.since(tree.root.position)
        if all(each.token == self._true(id_, each.position) for each in path):
            return chat.drafts[node.position + 1 - len(chat.prompt)], False
        return self._random.choice(chat.drafts), False

    def leave(self, id_: str, tree: Tree) -> None:
        pass

    def _true(self, id_: str, position: int) -> int:
        chat = self._running[id_]
        index = position - len(chat.prompt)
        return chat.answer[index] if index < len(chat.answer) else 100 + position


def record(model: str, drafter: str, tokens: int, file: Path) -> None:
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model, padding_side="left")
    turns = [[{"role": "user", "content": text}] for text in prompts.CHATS]
    given = tokenizer.apply_chat_template(
        turns, add_generation_prompt=True, padding=True, return_tensors="pt"
    )
    large, small = (
        AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32) for name in (model, drafter)
    )
    chats, width = [], given["input_ids"].shape[1]
    with torch.inference_mode():
        texts = large.generate(**given, max_new_tokens=tokens, do_sample=False).tolist()
        for text, length in zip(texts, given["attention_mask"].sum(1).tolist(), strict=True):
            prompt, answer = text[width - length : width], text[width:]
            if tokenizer.eos_token_id in answer:
                answer = answer[: answer.index(tokenizer.eos_token_id) + 1]
            logits = small(torch.tensor([prompt + answer])).logits[0, length - 1 : -1]
            chances, ids = (each.tolist() for each in logits.softmax(-1).topk(CANDIDATES))
            drafts = [dict(zip(*pair, strict=True)) for pair in zip(ids, chances, strict=True)]
            chats.append(Chat(prompt, answer, drafts))
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(msgspec.json.encode(chats))


if __name__ == "__main__":
    record(sys.argv[1], sys.argv[2], int(sys.argv[3]), Path(sys.argv[4]))
