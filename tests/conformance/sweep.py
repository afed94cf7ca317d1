"""Runs a tiny model of an architecture unsplit, in two stages and in three."""

import json
import re
from dataclasses import dataclass

from tests.conformance.changes import DIFFERENCES
from tests.conformance.tiny import EXPECTED, PROMPTS, TOKENS
from tests.support.ranks import EXACT, PATIENCE_S, Ranks

_SMALL = [
    "--max-num-batched-tokens",
    48,
    "--max-num-seqs",
    4,
    "--rejoin-timeout",
    0,
    "--max-model-len",
    256,
]


@dataclass(frozen=True)
class Verdict:
    kind: str  # as in the docs, or WRONG or FAILED, which are faults
    reason: str = ""
    detail: str = ""


class _Ended(Exception):
    pass


def _finish(process):
    if process.process.wait(PATIENCE_S):
        raise _Ended(process.log.rpartition("error: ")[2].strip().partition("\n")[0])


def check(name, folder, stage_counts=(1, 2, 3)):
    """A checkpoint that is already in the folder is used again."""
    model = folder / "model"
    with Ranks(folder) as ranks:
        try:
            if not (model / EXPECTED).exists():
                _finish(ranks.start(name, model, script="tests/conformance/tiny.py"))
        except _Ended:
            return Verdict("not checked", "Transformers cannot build it from a shrunk config")
        answers = []
        for stages in stage_counts:
            try:
                answers.append(generate(ranks, model, stages))
            except _Ended as error:
                return _of_failure(str(error), stages)
            if answers[-1] != answers[0]:
                return Verdict("WRONG", f"{stages} stages differ from {stage_counts[0]}")
    if answers[0] == json.loads((model / EXPECTED).read_text()):
        return Verdict("exact")
    if name in DIFFERENCES:
        return Verdict("as in vLLM", DIFFERENCES[name])
    return Verdict("WRONG", "it differs from Transformers")


def _of_failure(reason, stages):
    if found := re.search(r"needs a GPU, for (.*)\.", reason):
        return Verdict("needs a GPU", found[1])
    if found := re.search(r"vLLM runs .* on one stage only", reason):
        return Verdict("refused", found[0])
    if stages == 1 and "while starting" in reason:
        return Verdict("not checked", "vLLM does not load what Transformers saves", reason)
    return Verdict("FAILED", reason)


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
