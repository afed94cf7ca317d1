"""Runs a tiny model of an architecture unsplit, in two stages and in three."""

import json
import re
from dataclasses import dataclass

from tests.conformance.tiny import EXPECTED, PROMPTS, TOKENS
from tests.support.ranks import EXACT, PATIENCE_S, Ranks

_SMALL = ["--max-num-batched-tokens", 48, "--max-num-seqs", 4, "--max-model-len", 256]


@dataclass(frozen=True)
class Verdict:
    kind: str  # exact, needs a GPU, refused; or WRONG, FAILED or UNBUILT, which are faults
    reason: str = ""


class _Ended(Exception):
    pass


def _finish(process):
    if process.process.wait(PATIENCE_S):
        last = process.log.strip().splitlines()[-1]
        raise _Ended(re.sub(r"^.*?error: (rank \d+ (failed|stopped): )?", "", last))


def check(name, folder, stage_counts=(3, 2, 1)):
    """A checkpoint that is already in the folder is used again."""
    model = folder / "model"
    with Ranks(folder) as ranks:
        try:
            if not (model / EXPECTED).exists():
                _finish(ranks.start(name, model, script="tests/conformance/tiny.py"))
        except _Ended as error:
            return Verdict("UNBUILT", str(error))
        expected = json.loads((model / EXPECTED).read_text())
        try:
            for stages in stage_counts:
                if generate(ranks, model, stages) != expected:
                    return Verdict("WRONG", f"on {stages} stages")
        except _Ended as error:
            reason = str(error).replace(str(model), "the model")
            if re.search(r"needs? a GPU", reason):
                return Verdict("needs a GPU", reason)
            return Verdict("FAILED" if "--log-level debug" in reason else "refused", reason)
    return Verdict("exact")


def generate(ranks, model, stages, *flags):
    source, name = model, f"stages-{stages}"
    if stages > 1:
        source = ranks.folder / name
        cut = ["--model", model, "--local-dir", source, "--num-shards", stages]
        _finish(ranks.start(*cut, script="shard.py"))
    rows = [{"prompt": prompt, "max_tokens": TOKENS, "ignore_eos": True} for prompt in PROMPTS]
    (ranks.folder / f"{name}.jsonl").unlink(missing_ok=True)
    files = ranks.files(rows, name)
    _finish(ranks.start("--model", source, "--stages", stages, *EXACT, *_SMALL, *files, *flags))
    return [record.get("token_ids") for record in ranks.results(name)]
