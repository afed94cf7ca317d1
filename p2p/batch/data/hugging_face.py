"""Hugging Face datasets, from the Hub or from `save_to_disk`."""

import os
import sys
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import datasets
import msgspec
from datasets.arrow_reader import ArrowReader

from p2p import files
from p2p.batch.data.source import MARK_EVERY, Mark, Record, digest
from p2p.batch.data.tables import BATCH_ROWS, Batch, TableSource
from p2p.errors import P2PError
from p2p.prompts.escaping import printable
from p2p.prompts.values import show, show_all

# A stream can be neither counted nor entered half-way, and a table in memory has no limit.
_NOT_PASSED = ("streaming", "keep_in_memory")


class _Receipt(msgspec.Struct):
    """Where a download went. Offline, `datasets` takes the newest that it has of a name, whatever
    the revision, and finds none that was made with `data_files`."""

    folder: str  # from the receipt's own
    split: str


class Dataset(TableSource):
    def __init__(self, path: str, arguments: Mapping[str, Any], on_disk: bool) -> None:
        self.name = printable(Path(path).name if Path(path).exists() else path)
        if not sys.stderr.isatty():
            datasets.disable_progress_bars()
        try:
            loaded, split = (_from_disk if on_disk else _load)(path, arguments)
        except P2PError:
            raise
        except Exception as error:  # Each loader and file system has errors of its own.
            raise _explain(path, arguments, error) from None
        self._table = loaded.with_format("arrow")
        self.files = [Path(each["filename"]) for each in loaded.cache_files]
        # A split such as train[:100] has the files of the whole.
        self.options = {"split": split}

    def read(
        self, start: Mark, columns: Collection[str] | None = None, marks: list[Mark] | None = None
    ) -> Iterator[Record]:
        for position in range(start.position, len(self._table), BATCH_ROWS):
            if marks is not None and not position % MARK_EVERY:
                marks.append(Mark(position))
            table = self._table[position : position + BATCH_ROWS]
            if columns is not None:
                table = table.select([name for name in table.column_names if name in columns])
            yield from Batch(table, {}).records(position)


def _from_disk(path: str, arguments: Mapping[str, Any]) -> tuple[Any, str | None]:
    loaded = datasets.load_from_disk(path, keep_in_memory=False)
    if isinstance(loaded, datasets.DatasetDict):
        return _choose_split(path, loaded, arguments.get("split"))
    return loaded, None


def _load(path: str, arguments: Mapping[str, Any]) -> tuple[Any, str]:
    passed = {key: value for key, value in arguments.items() if key not in _NOT_PASSED}
    if not isinstance(split := passed.get("split") or "", str):
        raise P2PError(f'the split must be one name, or a sum as in "a+b", not {show(split)}.')
    # Local files may have changed, which only the loader can tell.
    is_on_hub = "/" in path and not Path(path).exists()
    name = f"{digest([path, passed | {'token': None}])}.json"
    receipt = Path(datasets.config.HF_DATASETS_CACHE, "p2p-receipts-v1", name)
    if is_on_hub and datasets.config.HF_HUB_OFFLINE:
        with suppress(OSError, msgspec.DecodeError):
            return _from_receipt(receipt)
    loaded = datasets.load_dataset(path, keep_in_memory=False, **passed)
    if not split:
        loaded, split = _choose_split(path, loaded, None)
    if is_on_hub and loaded.cache_files and not datasets.config.HF_HUB_OFFLINE:
        folder = os.path.relpath(Path(loaded.cache_files[0]["filename"]).parent, receipt.parent)
        files.replace(receipt, msgspec.json.encode(_Receipt(folder, split)))
    return loaded, split


def _from_receipt(path: Path) -> tuple[Any, str]:
    receipt = msgspec.json.decode(path.read_bytes(), type=_Receipt)
    folder = os.path.normpath(path.parent / receipt.folder)
    info = datasets.DatasetInfo.from_directory(folder)
    parts = ArrowReader(folder, info).read(info.dataset_name, receipt.split, info.splits.values())
    return datasets.Dataset(**parts, fingerprint=path.stem), receipt.split


def _choose_split(path: str, splits: Mapping[str, Any], split: Any) -> tuple[Any, str]:
    if not split and len(splits) != 1:
        raise P2PError(
            f"{path} has the splits {show_all(splits)}. Name one as `split` in the dataset's "
            "arguments."
        )
    split = str(split or next(iter(splits)))
    if split not in splits:
        raise P2PError(f"{path} has no split {show(split)}. It has {show_all(splits)}.")
    return splits[split], split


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
