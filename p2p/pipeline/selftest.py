"""Runs the same prompts unsplit and split, as users would, and compares what comes out."""

import json
import os
import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from p2p.errors import P2PError
from p2p.settings import Settings

PROMPTS = (
    "The three primary colours are",
    "def fibonacci(n):\n",
    "Translate to French: The library opens at nine and closes at five.\n",
    "1, 1, 2, 3, 5, 8, 13,",
    "Dear committee,\n\nI am writing to ask",
    "東京は日本の",
    "Q: Why do ships float?\nA:",
    "It rained on the first day, and on the second the river rose. " * 12 + "At last,",
)
_SAMPLING = {"temperature": 0, "max_tokens": 32, "logprobs": 5, "ignore_eos": True}

# How far apart two tokens' logprobs may be for rounding to have swapped them. The order of sums
# changes with a batch's shape, and a split run has other batches than an unsplit one.
_TIE_FLOAT32 = 1e-3
_TIE_16_BIT = 0.25


@dataclass(frozen=True)
class Run:
    records: list[dict[str, Any]]
    tokens_per_second: float


@dataclass(frozen=True)
class Comparison:
    """One prompt's two answers."""

    tokens: int
    equal_tokens: int  # before the first that differs
    logprob_error: float  # the largest, over the equal tokens
    near_tie: bool  # whether the first difference is one that rounding explains

    @property
    def passed(self) -> bool:
        return self.equal_tokens == self.tokens or self.near_tie


def run(settings: Settings, stages: int) -> Run:
    chosen = settings.model_dump(mode="json", exclude_defaults=True) | {"stages": stages}
    if stages == 1:
        chosen.pop("layers", None)
    with tempfile.TemporaryDirectory(prefix="p2p-") as name:
        config, prompts, results = (Path(name, f) for f in ("c.json", "p.json", "r.jsonl"))
        config.write_text(json.dumps(chosen))
        prompts.write_text(json.dumps([{"prompt": p, "n": 1, **_SAMPLING} for p in PROMPTS]))
        files = [f"--config={config}", f"--prompt-file={prompts}", f"--output-file={results}"]
        # The environment would beat the config file, which already holds what it said.
        environment = {k: v for k, v in os.environ.items() if not k.startswith("P2P_")}
        rate = 0.0
        with subprocess.Popen(
            [sys.executable, "-P", "-m", "p2p", "generate", *files],
            env=environment,
            stderr=subprocess.PIPE,
            text=True,
            errors="replace",
        ) as process:
            try:
                for line in process.stderr or ():
                    sys.stderr.write(line)
                    if found := re.search(r": ([\d.]+) tokens/s$", line):
                        rate = float(found[1])
            except KeyboardInterrupt:
                process.terminate()
                raise
        what = "unsplit" if stages == 1 else "split"
        if process.returncode != 0:
            raise P2PError(f"the {what} run failed; its error is above.")
        records = [json.loads(line) for line in results.read_bytes().splitlines()]
    for record in records:
        if "error" in record:
            raise P2PError(f"the {what} run refused a test prompt: {record['error']}")
    return Run(records, rate)


def compare(unsplit: dict[str, Any], split: dict[str, Any], dtype: str) -> Comparison:
    tolerance = _TIE_FLOAT32 if dtype in ("float32", "float") else _TIE_16_BIT
    tokens = max(len(unsplit["logprobs"]), len(split["logprobs"]))
    equal, error = 0, 0.0
    for expected, got in zip(unsplit["logprobs"], split["logprobs"], strict=False):
        if expected["token_id"] != got["token_id"]:
            rivals = {rival["token_id"]: rival["logprob"] for rival in expected["top"]}
            gap = expected["logprob"] - rivals.get(got["token_id"], float("-inf"))
            return Comparison(tokens, equal, error, near_tie=gap <= tolerance)
        equal += 1
        error = max(error, abs(expected["logprob"] - got["logprob"]))
    return Comparison(tokens, equal, error, near_tie=False)
