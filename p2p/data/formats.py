"""Tells an input's format, and opens its reader. Arrow and `datasets` load only when needed."""

import difflib
import logging
import os
import re
from pathlib import Path

from p2p.data.csv_files import Csv
from p2p.data.json_files import open_json
from p2p.data.layout import ID_COLUMNS, INPUT_COLUMNS
from p2p.data.source import Source, unreadable
from p2p.data.spec import Data, Kind
from p2p.data.values import show_all
from p2p.errors import P2PError

log = logging.getLogger(__name__)

_SUFFIXES: dict[str, Kind] = {
    **dict.fromkeys((".jsonl", ".json", ".ndjson", ".jsonlines"), "jsonl"),
    **dict.fromkeys((".csv", ".tsv", ".tab"), "csv"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
}
_ARGUMENTS = {
    "jsonl": ("encoding",),
    "csv": ("encoding", "delimiter"),
    "parquet": (),
    "hf-disk": ("split",),
}
_OTHER_STARTS = {
    (b"\x28\xb5\x2f\xfd", b"\xfd7zXZ", b"BZh91AY"): "is compressed. Unpack it, or use gzip.",
    (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"): "is an archive or a workbook. Unpack it, or save as CSV.",
    (b"ARROW1\0", b"\xff\xff\xff\xff"): "is an Arrow file. Name the folder that save_to_disk made.",
    (b"version https://git-lfs",): "is a Git LFS pointer. Fetch the file with `git lfs pull`.",
}
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def open_source(data: Data) -> Source:
    path = Path(os.path.expanduser(data.path))  # noqa: PTH111 (Path raises for an unknown user)
    try:
        return _open(data, path, data.kind or _tell_kind(data.path, path))
    except FileNotFoundError:
        raise _missing(path) from None
    except OSError as error:
        raise unreadable(path, error) from None


def _open(data: Data, path: Path, kind: Kind) -> Source:
    arguments = data.loader_arguments
    if kind != "hf":
        _check_file(path)
        if unused := [key for key in arguments if key not in _ARGUMENTS[kind]]:
            log.warning("%s is read as %s, which does not use %s.", path, kind, show_all(unused))
    if kind == "hf-disk" or (kind == "hf" and _is_saved_dataset(path)):
        from p2p.data.arrow_files import open_saved

        return open_saved(path, arguments.get("split"))
    if kind == "hf":
        from p2p.data.hugging_face import open_dataset

        return open_dataset(str(path), arguments)
    if kind == "parquet":
        from p2p.data.tables import Parquet

        return Parquet(path)
    if kind == "jsonl":
        return open_json(path, arguments.get("encoding"))
    expected = filter(None, (data.id_column, data.input_column, *ID_COLUMNS, *INPUT_COLUMNS))
    return Csv(path, arguments.get("encoding"), arguments.get("delimiter"), list(expected))


def _tell_kind(name: str, path: Path) -> Kind:
    if path.is_dir():
        return "hf-disk" if _is_saved_dataset(path) else "parquet"
    if kind := _SUFFIXES.get(Path(path.name.lower().removesuffix(".gz")).suffix):
        return kind
    if not path.exists() and _HUB_NAME.fullmatch(name):
        return "hf"
    return "parquet" if _check_file(path).startswith(b"PAR1") else "jsonl"


def _is_saved_dataset(folder: Path) -> bool:
    return any((folder / name).is_file() for name in ("state.json", "dataset_dict.json"))


def _check_file(path: Path) -> bytes:
    """Refuses what no reader takes, and returns a file's first bytes."""
    path.stat()
    if path.is_dir():
        return b""
    if not path.is_file():
        raise P2PError(f"{path} is not a file. The input is read more than once, so save it first.")
    with path.open("rb") as file:
        start = file.read(32)
    for starts, problem in _OTHER_STARTS.items():
        if start.startswith(starts):
            raise P2PError(f"{path} {problem}")
    return start


def _missing(path: Path) -> P2PError:
    beside = [each.name for each in path.parent.glob("*")]
    close = difflib.get_close_matches(path.name, beside, 1, cutoff=0.8)
    hint = f"Did you mean {path.with_name(close[0])}?" if close else "Check the path."
    return P2PError(f"the input {path} does not exist. {hint}")
