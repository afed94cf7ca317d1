"""What the output folder of `p2p batch run` keeps of its input, so that `export` can read that."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from p2p import files
from p2p.batch.job import Job
from p2p.data.results.layout import Layout
from p2p.data.spec import Data
from p2p.deploy.cluster.resources import SECRET_TEXT, is_secret
from p2p.errors import P2PError

VERSION = 1


class _Record(msgspec.Struct):
    version: int
    base: str  # where relative paths start
    data: dict[str, Any]


def remember(job: Job, layout: Layout) -> None:
    if job.progress_file:  # It is part of a run, whose config says all this.
        return
    data = replace(
        job.data,
        loader_arguments=_without_secrets(job.data.loader_arguments),
        udf_arguments=_without_secrets(job.data.udf_arguments),
        request_values=_without_secrets(job.data.request_values),
    )
    record = _Record(VERSION, str(Path.cwd()), msgspec.to_builtins(data, enc_hook=str))
    files.write_record(_path(layout), record)


def recall(layout: Layout) -> tuple[Data, Path] | None:
    """The input, and the folder that its paths start at. Older output folders do not say."""
    if (record := files.read_record(_path(layout), _Record, VERSION)) is None:
        return None
    try:
        data = msgspec.convert(record.data, Data, dec_hook=lambda kind, text: kind(text))
    except msgspec.ValidationError as error:
        raise P2PError(f"cannot read {_path(layout)}: {error}.") from None
    return data, Path(record.base)


def _path(layout: Layout) -> Path:
    return layout.private / "input.json"


def _without_secrets(arguments: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: _without_secrets(value) if isinstance(value, dict) else value
        for name, value in arguments.items()
        if isinstance(value, dict)
        or not (is_secret(name, str(value)) or SECRET_TEXT.search(str(value)))
    }
