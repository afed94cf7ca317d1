"""Finds, before a run, the rows that would fail in it."""

import logging
from collections import Counter
from dataclasses import dataclass, field

from p2p.data.bodies import CHAT, EMBEDDING, value_columns
from p2p.data.lengths import Lengths
from p2p.data.messages import ROLES
from p2p.data.rows import Row, Rows
from p2p.data.sampling import GROUPS
from p2p.data.spec import Data
from p2p.data.values import BadValue, show_all

log = logging.getLogger(__name__)

MAX_PROBLEMS = 20
SAMPLES = 3
_LOG_EVERY = 100_000


@dataclass
class Findings:
    rows: int
    problems: list[str] = field(default_factory=list)  # the first few, each with its place
    problem_count: int = 0
    notes: list[str] = field(default_factory=list)
    samples: list[Row] = field(default_factory=list)


def check(
    data: Data,
    max_model_len: int | None,
    tokenizer_from: str | None,
    trust_remote_code: bool = False,
) -> Findings:
    """Builds every request. What spoils the whole input is a P2PError."""
    rows = Rows(data)
    findings = Findings(rows.total, notes=_column_notes(data, rows))
    lengths = Lengths(tokenizer_from, max_model_len, trust_remote_code)
    doubts: Counter[str] = Counter()
    first_places: dict[str, str] = {}
    for row in rows.requests():
        if row.index and not row.index % _LOG_EVERY:
            log.info("Checked %s of %s rows.", f"{row.index:,}", f"{rows.total:,}")
        if row.given is not None:
            continue
        try:
            if row.body is None:
                raise BadValue(row.problem)
            lengths.check(row.path, row.body)
        except BadValue as problem:
            findings.problem_count += 1
            if len(findings.problems) < MAX_PROBLEMS:
                findings.problems.append(f"{row.place}: {problem}")
            continue
        if len(findings.samples) < SAMPLES:
            findings.samples.append(row)
        if doubt := _doubt(row.path, row.body):
            doubts[doubt] += 1
            first_places.setdefault(doubt, row.place)
    for doubt, count in doubts.items():
        more = f" and {count - 1:,} more" if count > 1 else ""
        findings.notes.append(f"{first_places[doubt]}{more}: {doubt}")
    findings.notes += lengths.notes()
    return findings


def _column_notes(data: Data, rows: Rows) -> list[str]:
    layout, notes = rows.layout, []
    if layout.id_column is None:
        notes.append("The data has no id column, so a row's id is its position, from 0.")
    elif layout.function_makes_ids:
        notes.append(f"{data.udf_name} makes the ids, so a scan calls it on every row.")
    if rows.function and rows.function.asks:
        return [*notes, f"{data.udf_name} makes its requests as it runs, so none was checked."]
    if data.num_samples is not None and data.num_samples > rows.total:
        notes.append(f"The input has only {rows.total:,} rows, so the sample is all of them.")
    values = [name for name in value_columns(tuple(layout.columns), False)[0] if name not in GROUPS]
    if values and data.input_column is None:
        notes.append(f"These columns are sent as request values: {show_all(values)}.")
    elif values:
        notes.append(
            f"These columns are not sent, since the input column is named: {show_all(values)}. "
            'To send them, put them in a column "sampling_params".'
        )
    return notes


def _doubt(path: str, body: dict) -> str | None:
    """What a server may well take, but is seldom meant."""
    if path == EMBEDDING:
        return None
    if path != CHAT:
        if "max_tokens" not in body:
            return "no max_tokens is set, and servers end a completion after 16 tokens by default."
        return None
    roles = [message["role"] for message in body["messages"]]
    if any(role not in ROLES and role != "function" for role in roles):
        return f"a role is none of {show_all(ROLES)}, and a chat template may drop its message."
    if roles[-1] == "assistant" and not body.get("continue_final_message"):
        return (
            "the last message is the assistant's, and the model will start a new one. "
            "For a prefill, set continue_final_message."
        )
    return None
