"""What `--activations int8` saves, and what it does to a model's predictions.

Run with `python -m benchmarks.int8`. Transformers runs the model, and the stages' own codec packs
and unpacks the activations at each cut.
"""

import argparse
import dataclasses
import json
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from p2p.cli.bench.models import fetch_model
from p2p.engine.stage import int8
from p2p.shards.locate import locate
from p2p.shards.plan import Split, layers_of, split_text

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_ANSWER_TOKENS = 128
_QUESTIONS = [
    *(
        f"{task} {subject}."
        for task in ("Explain", "Write a short story about", "Write a poem about")
        for subject in ("tides", "a night train", "inflation", "the Silk Road", "vaccines", "chess")
    ),
    "Write a Python function that merges overlapping intervals.",
    "Write an SQL query for each customer's latest order, and explain it.",
    "Write a C program that counts the words in a file.",
    "Describe three bicycles for sale, as JSON.",
    "A tank fills in 6 hours and drains in 9. How long with both open? Show each step.",
    "Prove that the square root of two is irrational.",
    "Give me a recipe for lentil soup.",
    "Draft a letter that asks a landlord to repair the heating.",
    "Plan three days in Lisbon, as a table.",
    "Argue for and against a four-day working week.",
    "My laptop no longer charges. What should I try?",
    "Pourquoi le ciel est-il bleu ?",
    "Describe un mercado por la mañana.",
    "Wie funktioniert eine Wärmepumpe?",
]


@dataclasses.dataclass(frozen=True)
class Fidelity:
    """`top1` is the share of positions with the same likeliest token. KL is a mean, in nats."""

    positions: int
    split: Split
    bytes_ratio: float  # against exact activations of 16 bits
    top1: float  # int8 against exact, both computed in float32: the codec's own effect
    mean_kl: float
    bfloat16_top1: float  # the same, both computed in bfloat16
    bfloat16_kl: float
    floor_top1: float  # exact in bfloat16 against exact in float32: no int8 at all
    floor_kl: float


@torch.inference_mode()
def measure(model: Path, *, positions: int = 4096, stages: int = 2) -> Fidelity:
    """Compare predictions at the default cut, over answers that the model itself samples."""
    split = locate(str(model), 0, stages).split
    assert split is not None
    wide, narrow = (
        AutoModelForCausalLM.from_pretrained(model, dtype=dtype)
        for dtype in (torch.float32, torch.bfloat16)
    )
    scores = []
    for tokens, start in _conversations(wide, AutoTokenizer.from_pretrained(model), positions):
        exact, packed, exact_16, packed_16 = (
            _logprobs(network, tokens, start, cut)
            for network in (wide, narrow)
            for cut in ((), split)
        )
        pairs = (exact, packed), (exact_16, packed_16), (exact, exact_16)
        scores.append(torch.cat([_compare(*pair) for pair in pairs]))
    every = torch.cat(scores, 1)[:, :positions]
    row = torch.zeros(1, wide.config.hidden_size, dtype=torch.bfloat16)
    ratio = int8.pack(row).nbytes / row.nbytes
    return Fidelity(every.shape[1], split, ratio, *every.mean(1).tolist())


def _conversations(network: Any, tokenizer: Any, positions: int) -> list[tuple[torch.Tensor, int]]:
    """Each one's tokens, and where its answer starts. Greedy answers repeat, and would be easy."""
    count = -(-positions // _ANSWER_TOKENS)
    chats = [[{"role": "user", "content": _QUESTIONS[n % len(_QUESTIONS)]}] for n in range(count)]
    tokenizer.padding_side = "left"
    prompts = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt"
    )
    length = min(_ANSWER_TOKENS, positions)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        rows = network.generate(
            **prompts, do_sample=True, temperature=1.0, min_new_tokens=length, max_new_tokens=length
        )
    starts = prompts["attention_mask"].sum(1).tolist()
    return [(row[-start - length :], start) for row, start in zip(rows, starts, strict=True)]


def _logprobs(network: Any, tokens: torch.Tensor, start: int, split: Split) -> torch.Tensor:
    """What is predicted for each token from `start` on. The prompt crosses the cuts too."""
    with ExitStack() as hooks:
        for stage in range(1, len(split)):
            layer = network.model.layers[layers_of(split, stage).start]
            hooks.enter_context(layer.register_forward_pre_hook(_through_codec))
        output = network(tokens[None, :-1], use_cache=False, logits_to_keep=len(tokens) - start)
    return output.logits[0].float().log_softmax(-1)


def _through_codec(_layer: Any, inputs: tuple[torch.Tensor, ...]) -> None:
    [activations] = inputs[0]
    int8.unpack(int8.pack(activations), activations)


def _compare(expected: torch.Tensor, got: torch.Tensor) -> torch.Tensor:
    agrees = expected.argmax(-1) == got.argmax(-1)
    return torch.stack([agrees.float(), (expected.exp() * (expected - got)).sum(-1)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL, help="a Llama-like chat model: folder or name")
    parser.add_argument("--positions", type=int, default=4096)
    parser.add_argument("--stages", type=int, default=2)
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    if args.positions < 1 or args.stages < 2:
        parser.error("give at least one position and two stages")
    folder = Path(args.model) if Path(args.model).is_dir() else fetch_model(args.model)
    found = measure(folder, positions=args.positions, stages=args.stages)
    if args.json:
        print(json.dumps(dataclasses.asdict(found)))
        return
    print(f"{args.model}, cut {split_text(found.split)}, {found.positions} positions")
    print(f"bytes: {found.bytes_ratio:.3f} of exact 16-bit activations")
    for label, top1, kl in (
        ("int8 against exact, in float32", found.top1, found.mean_kl),
        ("int8 against exact, in bfloat16", found.bfloat16_top1, found.bfloat16_kl),
        ("bfloat16 against float32, no int8", found.floor_top1, found.floor_kl),
    ):
        print(f"{label:34} top-1 {top1:.2%}  KL {kl:.6f}")


if __name__ == "__main__":
    main()
