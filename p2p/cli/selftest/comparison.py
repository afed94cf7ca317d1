"""Runs the same prompts unsplit and split, as users would, and compares what comes out."""

import json
import math
import os
import re
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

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
_SAMPLING = {"n": 1, "temperature": 0, "max_tokens": 32, "logprobs": 5, "ignore_eos": True}
ROWS = [{"prompt": prompt, **_SAMPLING} for prompt in PROMPTS]

# How far rounding may move logprobs, on average. The order of sums changes with a batch's shape,
# and a split run has other batches than an unsplit one.
_TOLERANCE_FLOAT32 = 0.005
_TOLERANCE_16_BIT = 0.25


@dataclass(frozen=True)
class Run:
    records: list[dict[str, Any]]
    tokens_per_second: float


@dataclass(frozen=True)
class Comparison:
    """One prompt's two answers."""

    tokens: int
    equal_tokens: int  # before the first that differs
    logprob_error: float  # the mean over the likeliest tokens, up to and at the first difference
    verdict: Literal["equal", "near-tie", "DIFFERENT"]


def run(settings: Settings, stages: int) -> Run:
    chosen = settings.model_dump(mode="json", exclude_defaults=True) | {"stages": stages}
    if stages == 1:
        chosen.pop("layers", None)
    with tempfile.TemporaryDirectory(prefix="p2p-") as name:
        config, prompts, results = (Path(name, f) for f in ("c.json", "p.json", "r.jsonl"))
        config.write_text(json.dumps(chosen))
        prompts.write_text(json.dumps(ROWS))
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


def tolerance(settings: Settings) -> float:
    is_wide = settings.engine_options.get("dtype") in ("float32", "float")
    return _TOLERANCE_FLOAT32 if is_wide and settings.activations == "exact" else _TOLERANCE_16_BIT


def compare(unsplit: dict[str, Any], split: dict[str, Any], tolerance: float) -> Comparison:
    tokens = max(len(unsplit["logprobs"]), len(split["logprobs"]))
    equal, gap = 0, math.inf
    errors: list[float] = []
    for expected, got in zip(unsplit["logprobs"], split["logprobs"], strict=False):
        theirs, ours = _by_token(expected), _by_token(got)
        errors += [abs(theirs[token] - ours[token]) for token in theirs.keys() & ours.keys()]
        if expected["token_id"] != got["token_id"]:
            gap = expected["logprob"] - theirs.get(got["token_id"], -math.inf)
            break
        equal += 1
    error = statistics.fmean(errors) if errors else math.inf
    # Two tokens change places if each moves by the tolerance towards the other.
    if error <= tolerance and (equal == tokens or gap <= 2 * tolerance):
        return Comparison(tokens, equal, error, "equal" if equal == tokens else "near-tie")
    return Comparison(tokens, equal, error, "DIFFERENT")


def _by_token(position: dict[str, Any]) -> dict[int, float]:
    return {each["token_id"]: each["logprob"] for each in (position, *position["top"])}
