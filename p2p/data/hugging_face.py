"""Has `datasets` fetch and prepare a dataset, and finds its files again offline."""

import os
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import datasets
import msgspec
from datasets.arrow_reader import ArrowReader

from p2p import files
from p2p.data.arrow_files import ArrowFiles, Piece, choose_split
from p2p.data.escaping import printable
from p2p.data.source import digest
from p2p.data.values import MAX_INT, show
from p2p.errors import P2PError

# Rows are always streamed from disk, and no dataset's code is run.
_IGNORED = ("streaming", "keep_in_memory", "save_infos", "trust_remote_code")
_FOR_PREPARING = ("num_proc", "verification_mode", "download_mode", "storage_options")
_NOT_FOR_THE_BUILDER = (*_IGNORED, "split", "num_proc", "verification_mode")


def open_dataset(path: str, arguments: Mapping[str, Any]) -> ArrowFiles:
    """`arguments` are those of `load_dataset`."""
    if Path(path).exists() or "/" not in path:
        # Local files may have changed, which only the loader can tell.
        return ArrowFiles(Path(path).resolve().name, _prepare(path, arguments))
    # Offline, `datasets` takes the newest download of a name whatever its revision, and finds
    # none that was made with `data_files`. So each download leaves a receipt.
    folder = Path(datasets.config.HF_DATASETS_CACHE, "p2p-receipts-v1")
    receipt = folder / f"{digest([path, {**arguments, 'token': None}])}.json"
    if datasets.config.HF_HUB_OFFLINE:
        with suppress(OSError, msgspec.DecodeError):
            pieces = msgspec.json.decode(receipt.read_bytes(), type=list[Piece])
            pieces = [each._replace(file=str(folder / each.file)) for each in pieces]
            if all(Path(each.file).exists() for each in pieces):
                return ArrowFiles(path, pieces)
        return ArrowFiles(path, _prepare(path, arguments))
    pieces = _prepare(path, arguments)
    relative = [each._replace(file=os.path.relpath(each.file, folder)) for each in pieces]
    files.replace(receipt, msgspec.json.encode(relative))
    return ArrowFiles(path, pieces)


def _prepare(path: str, arguments: Mapping[str, Any]) -> list[Piece]:
    """The steps of `load_dataset`, but for the last, which maps the files into memory."""
    if not isinstance(split := arguments.get("split") or "", str):
        raise P2PError(f'the split must be one name, or a sum as in "a+b", not {show(split)}.')
    if not sys.stderr.isatty():
        datasets.disable_progress_bars()
    try:
        builder = datasets.load_dataset_builder(
            path, **{key: arguments[key] for key in arguments if key not in _NOT_FOR_THE_BUILDER}
        )
        builder.download_and_prepare(
            **{key: arguments[key] for key in _FOR_PREPARING if key in arguments}
        )
        splits = builder.info.splits
        split = "+".join(splits) if split == "all" else split or choose_split(path, splits, None)
        reader = ArrowReader(builder.cache_dir, builder.info)
        found = reader.get_file_instructions(builder.dataset_name, split, splits.values())
    except P2PError:
        raise
    except Exception as error:  # Each loader and file system has errors of its own.
        raise _explain(path, arguments, error) from None
    return [_piece(**each) for each in found]


def _piece(filename: str, skip: int, take: int) -> Piece:
    return Piece(filename, skip, MAX_INT if take < 0 else skip + take)


def _explain(path: str, arguments: Mapping[str, Any], error: Exception) -> P2PError:
    # The loader's own wrapper says only that something went wrong.
    wraps = isinstance(error, datasets.exceptions.DatasetGenerationError)
    cause = " ".join(str((wraps and error.__cause__) or error).split()).rstrip(".")
    for secret in filter(None, (arguments.get("token"), os.environ.get("HF_TOKEN"))):
        cause = cause.replace(str(secret), "***")
    message = f"cannot load the dataset {path}: {printable(cause[:500])}."
    if not Path(path).exists() and isinstance(error, OSError):
        message += " No file or folder has that name either."
    if not Path(path).exists() and datasets.config.HF_HUB_OFFLINE:
        message += (
            " HF_HUB_OFFLINE is set: download the dataset first, with `p2p batch validate` on a "
            "machine that reaches the Hub and has the same HF_HOME."
        )
    return P2PError(message)
