"""Joins a run's responses to their input rows, in the input's order and in bounded memory."""

import secrets
import sqlite3
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import msgspec

from p2p.batch.runs import fixed, tables
from p2p.batch.runs.config import Config
from p2p.batch.runs.folder import Run
from p2p.data.results import parts
from p2p.data.results.responses import Result
from p2p.data.rows import Rows
from p2p.errors import P2PError
from p2p.shards.files import disk_errors

Format = Literal["parquet", "jsonl"]


@dataclass(frozen=True)
class Exported:
    succeeded: int
    failed: int
    unfinished: int


@disk_errors()
def export(run: Run, path: Path, kind: Format) -> Exported:
    config, path = run.config(), path.resolve()
    fixed.check_outside_input(config, path, "--output")
    if path.is_relative_to(run.output_folder(config).resolve()):
        raise P2PError("--output lies among the run's results. Choose another place.")
    if path.is_dir():
        raise P2PError(f"{path} is a folder. Give --output a file's name.")

    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{secrets.token_hex(8)}.tmp")
    sorting = draft.with_suffix(".sqlite")
    unlocked = f"{sorting.as_uri()}?nolock=1"  # It is ours alone, and clusters may have no locks.
    try:
        with config.as_in_a_job(), closing(sqlite3.connect(unlocked, uri=True)) as answers:
            rows = fixed.unchanged_input(run, config)
            succeeded, failed = _gather(run, config, answers)
            write = tables.write_parquet if kind == "parquet" else tables.write_jsonl
            write(draft, tables.survey(row for _, row in rows.originals()), _joined(rows, answers))
        draft.replace(path)
    except sqlite3.Error as error:
        raise P2PError(f"cannot sort the responses in {path.parent}: {error}.") from None
    finally:
        draft.unlink(missing_ok=True)
        sorting.unlink(missing_ok=True)
    return Exported(succeeded, failed, rows.total - succeeded - failed)


def _gather(run: Run, config: Config, answers: sqlite3.Connection) -> tuple[int, int]:
    """Results lie in the order that they came in, so they are sorted on disk."""
    answers.executescript(
        """
        PRAGMA journal_mode = OFF;
        PRAGMA synchronous = OFF;
        PRAGMA locking_mode = EXCLUSIVE;
        CREATE TABLE answers (position INTEGER PRIMARY KEY, failed INTEGER, added BLOB);
        """
    )
    folder, count = run.output_folder(config), len(run.parts)
    found = (
        (result.index, result.error is not None, msgspec.json.encode(_added(result)))
        for part in run.parts
        for result in parts.read(folder, config.output_format, part, count)
    )
    with answers:
        answers.executemany("INSERT OR REPLACE INTO answers VALUES (?, ?, ?)", found)
    rows, failed = answers.execute("SELECT count(*), total(failed) FROM answers").fetchone()
    return rows - int(failed), int(failed)


def _added(result: Result) -> dict[str, Any]:
    """Another server's response may have any shape."""
    choice = _at(_at(result.response, "choices", list), 0, dict)
    text = _at(_at(choice, "message", dict), "content", str)
    is_answered = result.response is not None
    return {
        "row_id": None if result.id is None else str(result.id),
        "response_text": _at(choice, "text", str) if text is None else text,
        "finish_reason": _at(choice, "finish_reason", str),
        "prompt_tokens": result.counts.prompt_tokens if is_answered else None,
        "completion_tokens": result.counts.completion_tokens if is_answered else None,
        "response": result.response,
        "error": result.error,
    }


def _at(holder: Any, key: str | int, kind: type) -> Any:
    try:
        return value if isinstance(value := holder[key], kind) else None
    except (LookupError, TypeError):
        return None


def _joined(
    rows: Rows, answers: sqlite3.Connection
) -> Iterator[tuple[dict[str, Any], dict[str, Any]]]:
    originals = rows.originals()
    for position, added in answers.execute("SELECT position, added FROM answers ORDER BY position"):
        yield next(row for index, row in originals if index == position), msgspec.json.decode(added)
