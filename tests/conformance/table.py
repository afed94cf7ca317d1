"""The table of models in the docs."""

import re
from collections import defaultdict

from tests.support.ranks import ROOT

PAGE = ROOT / "docs" / "models.md"
_TABLE = re.compile(r"^\| Result \|.*\n(\|.*\n)+", re.MULTILINE)
_ORDER = ["exact", "as in vLLM", "needs a GPU", "refused", "not checked", "WRONG", "FAILED"]


def write(results):
    """Each is a result and its reason, by short name."""
    groups = defaultdict(list)
    for name in sorted(results, key=str.lower):
        groups[results[name]].append(name)
    lines = ["| Result | Why | Architectures |", "| --- | --- | --- |"]
    for kind, reason in sorted(groups, key=lambda group: (_ORDER.index(group[0]), group)):
        names = groups[kind, reason]
        lines.append(f"| {kind} ({len(names)}) | {reason} | {', '.join(names)} |")
    PAGE.write_text(_TABLE.sub(lambda _: "\n".join(lines) + "\n", PAGE.read_text(), count=1))


def short(name):
    return name.removesuffix("ForCausalLM").replace("ForConditionalGeneration", "†")


def read():
    rows = [line.split(" | ") for line in _TABLE.search(PAGE.read_text())[0].splitlines()[2:]]
    return {
        name: (result[2:].split(" (")[0], reason)
        for result, reason, names in rows
        for name in names.rstrip(" |").split(", ")
    }
