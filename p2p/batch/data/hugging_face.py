"""Hugging Face datasets, from the Hub or from `save_to_disk`."""

import os
import sys
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import datasets

from p2p.batch.data.source import MARK_EVERY, Mark, Record
from p2p.batch.data.tables import BATCH_ROWS, Batch, TableSource
from p2p.errors import P2PError
from p2p.prompts.escaping import printable
from p2p.prompts.values import show, show_all

# A stream can be neither counted nor entered half-way, and a table in memory has no limit.
_NOT_PASSED = ("streaming", "keep_in_memory")


class Dataset(TableSource):
    def __init__(self, path: str, arguments: Mapping[str, Any], on_disk: bool) -> None:
        self.name = Path(path).name if Path(path).exists() else path
        loaded = _load(path, arguments, on_disk)
        split = arguments.get("split")
        if isinstance(loaded, datasets.DatasetDict):
            split = split or _only_split(path, loaded)
            if split not in loaded:
                raise P2PError(f"{path} has no split {show(split)}. It has {show_all(loaded)}.")
            loaded = loaded[split]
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


def _load(path: str, arguments: Mapping[str, Any], on_disk: bool) -> Any:
    if not sys.stderr.isatty():
        datasets.disable_progress_bars()
    passed = {key: value for key, value in arguments.items() if key not in _NOT_PASSED}
    try:
        if on_disk:
            return datasets.load_from_disk(path, keep_in_memory=False)
        return datasets.load_dataset(path, keep_in_memory=False, **passed)
    except Exception as error:  # Each loader and file system has errors of its own.
        cause = " ".join(str(error.__cause__ or error).split()).rstrip(".")
        for secret in filter(None, (arguments.get("token"), os.environ.get("HF_TOKEN"))):
            cause = cause.replace(str(secret), "...")
        message = f"cannot load the dataset {path}: {printable(cause[:500])}."
        if not Path(path).exists():
            message += " No file or folder has that name either."
            if datasets.config.HF_HUB_OFFLINE:
                message += (
                    " HF_HUB_OFFLINE is set: download the dataset first, with `p2p batch validate`"
                    " on a machine that reaches the Hub and has the same HF_HOME."
                )
        raise P2PError(message) from None


def _only_split(path: str, splits: Collection[str]) -> str:
    if len(splits) != 1:
        raise P2PError(
            f"{path} has the splits {show_all(splits)}. Name one as `split` in the dataset's "
            "arguments (dataset_kwargs)."
        )
    return next(iter(splits))
