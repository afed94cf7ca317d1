"""Opens an input by its name. Arrow and `datasets` load only when needed."""

import difflib
import logging
import os
import re
import sys
import tempfile
import weakref
from contextlib import nullcontext
from pathlib import Path

from p2p.data.csv_files import Csv
from p2p.data.escaping import printable
from p2p.data.folders import Folder, files_under, matches
from p2p.data.json_files import Json
from p2p.data.layout import ID_COLUMNS, INPUT_COLUMNS
from p2p.data.source import Source, in_temporary_folder, unreadable
from p2p.data.spec import Data, Kind
from p2p.data.text import Text
from p2p.data.values import show_all
from p2p.errors import P2PError

log = logging.getLogger(__name__)

MAX_PIPE_BYTES = 1 << 30

_SUFFIXES: dict[str, Kind] = {
    **dict.fromkeys((".jsonl", ".json", ".ndjson", ".jsonlines"), "jsonl"),
    **dict.fromkeys((".csv", ".tsv", ".tab"), "csv"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    ".txt": "text",
}
_OTHER_SUFFIXES = re.compile(
    r"\.(ya?ml|toml|xml|html?|xlsx?|ods|docx?|rtf|pdf|zip|tar|7z|xz|bz2|arrow)"
)
_ARGUMENTS = {
    "jsonl": ("encoding",),
    "text": ("encoding",),
    "csv": ("encoding", "delimiter", "quotes"),
    "parquet": (),
}
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
# A pipe has no suffix. Prompts such as "[INST] Hello", "[1] Cite this" or "{name} is" stay text.
_JSON_START = re.compile(r"""[\s\ufeff]*+(\[\s*+([{"'\u201c]|\]\s*\Z)|\{\s*+(["'\u201c]|\w+:))""")
_NOT_ROWS = {
    "version https://git-lfs": "is a Git LFS pointer. Fetch the file with `git lfs pull`.",
    "{\\rtf": "is a formatted document. Save it as plain text.",
}


def open_source(data: Data) -> Source:
    path = Path(os.path.expanduser(data.path))  # noqa: PTH111 (Path raises for an unknown user)
    try:
        return _open(data, path)
    except FileNotFoundError:
        beside = [each.name for each in path.parent.glob("*")]
        close = difflib.get_close_matches(path.name, beside, 1, cutoff=0.8)
        hint = f"Did you mean {path.with_name(close[0])}?" if close else "Check the path."
        raise P2PError(f"the input {path} does not exist. {hint}") from None
    except OSError as error:
        raise unreadable(error.filename or path, error) from None


def _open(data: Data, path: Path) -> Source:
    is_saved = any((path / name).is_file() for name in ("state.json", "dataset_dict.json"))
    if data.kind == "hf-disk" or (is_saved and data.kind in (None, "hf")):
        from p2p.data.arrow_files import open_saved

        return open_saved(path, data.loader_arguments.get("split"))
    is_on_hub = _HUB_NAME.fullmatch(data.path) and not (path.exists() or _kind(path.name))
    if data.kind == "hf" or (is_on_hub and not data.kind):
        from p2p.data.hugging_face import open_dataset

        return open_dataset(str(path), data.loader_arguments)
    if data.path != "-" and path.is_file():
        return _open_file(data, path, path.name)
    if data.path == "-" or (path.exists() and not path.is_dir()):
        return _open_pipe(data, path)
    root, files = (path, _choose(data, path)) if path.is_dir() else matches(path)
    if not files:
        raise FileNotFoundError
    sources = [_open_file(data, file, str(file.relative_to(root))) for file in files]
    return Folder(printable(path.name or path.resolve().name), sources)


def _suffix(name: str) -> str:
    path = Path(name.lower())
    return (path.with_suffix("") if path.suffix in (".gz", ".zst") else path).suffix


def _kind(name: str) -> Kind | None:
    return _SUFFIXES.get(_suffix(name))


def _choose(data: Data, folder: Path) -> list[Path]:
    """A folder's files of one format. Parquet often has notes in other formats beside it."""
    by_kind: dict[Kind, list[Path]] = {}
    for file in files_under(folder):
        if kind := _kind(file.name):
            by_kind.setdefault(kind, []).append(file)
    kinds = [data.kind] if data.kind else ["parquet"] if "parquet" in by_kind else list(by_kind)
    if len(kinds) != 1 or kinds[0] not in by_kind:
        raise P2PError(
            f"{folder} must hold files of {data.kind or 'one format'}, or a dataset from "
            f"save_to_disk (found {show_all(by_kind) or 'none'}). Name the format, or the files "
            f"with a glob such as '{folder}/*.jsonl'."
        )
    chosen = by_kind.pop(kinds[0])
    if by_kind and not data.kind:
        left = (file.name for files in by_kind.values() for file in files)
        log.warning("%s is read as Parquet, without %s.", folder, show_all(left))
    return chosen


def _open_file(data: Data, path: Path, name: str) -> Source:
    name, arguments = printable(name), data.loader_arguments
    if not data.kind and _OTHER_SUFFIXES.fullmatch(_suffix(name)):
        raise P2PError(
            f"{name} is in no format that holds rows. Unpack it, or save as CSV, JSON Lines, "
            "Parquet or text. Of a saved dataset, name the folder."
        )
    kind, encoding = data.kind or _kind(name), arguments.get("encoding")
    start = Text(path, name, encoding if kind != "parquet" else None, False).start(4096)
    for sign, problem in _NOT_ROWS.items():
        if start.startswith(sign):
            raise P2PError(f"{name} {problem}")
    if not data.kind and kind in (None, "text"):
        is_parquet = start.startswith("PAR1\x15")
        kind = "parquet" if is_parquet else "jsonl" if _JSON_START.match(start) else "text"
    if unused := [key for key in arguments if key not in _ARGUMENTS[str(kind)]]:
        log.warning("%s is read as %s, which does not use %s.", name, kind, show_all(unused))
    if kind == "parquet":
        from p2p.data.tables import Parquet

        return Parquet(path, name)
    if kind == "csv":
        expected = (data.id_column, data.input_column, *ID_COLUMNS, *INPUT_COLUMNS)
        return Csv(path, name, arguments, list(filter(None, expected)))
    if kind == "jsonl":
        return Json(path, name, encoding)
    return Text(path, name, encoding, is_certain=data.kind == "text")


def _open_pipe(data: Data, path: Path) -> Source:
    """Rows are read more than once, so from a copy that has no name and goes when we do."""
    name = "standard input" if data.path == "-" else data.path
    if data.server is not None:
        raise P2PError(f"{name} is not a file. The input is read more than once, so save it first.")
    if data.path == "-" and sys.stdin is None:
        raise P2PError("standard input is closed. Pipe the prompts in, or name a file.")
    copy = tempfile.TemporaryFile()  # noqa: SIM115
    with nullcontext(sys.stdin.buffer) if data.path == "-" else path.open("rb") as pipe:
        if pipe.isatty():
            log.warning("Type the prompts, one a line, then press Ctrl-D.")
        while chunk := pipe.read1(1 << 20):  # type: ignore[union-attr]
            if copy.tell() + len(chunk) > MAX_PIPE_BYTES:
                raise P2PError(f"{name} has over {MAX_PIPE_BYTES >> 20} MiB. Save it as a file.")
            with in_temporary_folder():
                copy.write(chunk)
                copy.flush()
    source = _open_file(data, Path(f"/proc/self/fd/{copy.fileno()}"), name)
    weakref.finalize(source, copy.close)
    return source
