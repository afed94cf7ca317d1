"""Reads a part's results, in either format."""

from collections.abc import Iterator
from pathlib import Path

from p2p.data.results import jsonl_store, manifest
from p2p.data.results.layout import Layout
from p2p.data.results.responses import Result, Seen
from p2p.errors import P2PError


def read(output_dir: Path, output_format: str, part: int, parts: int) -> Iterator[Result]:
    """Each finished row once, in no order. The part's worker may be running."""
    layout, seen = Layout(output_dir, output_format, part, parts), Seen()
    manifest.read(layout)
    if output_format == "parquet":
        from p2p.data.results import parquet_store

        results = parquet_store.read(layout)
    else:
        results = jsonl_store.read(layout)
    try:
        yield from (result for result in results if seen.add(result.index))
    except OSError as error:
        raise P2PError(f"cannot read the results in {output_dir}: {error}.") from None
