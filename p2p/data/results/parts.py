"""Reads a part's results, in either format."""

from collections.abc import Iterator
from pathlib import Path

from p2p.data.results import jsonl_store, manifest
from p2p.data.results.layout import Layout
from p2p.data.results.responses import Result
from p2p.errors import P2PError


def read(output_dir: Path, output_format: str, part: int, parts: int) -> Iterator[Result]:
    """In no order, and with any that are stale: see `Ledger`. The part's worker may be running."""
    layout = Layout(output_dir, output_format, part, parts)
    manifest.read(layout)
    if output_format == "parquet":
        from p2p.data.results import parquet_store

        results = parquet_store.read(layout)
    else:
        results = jsonl_store.read(layout)
    try:
        yield from results
    except OSError as error:
        raise P2PError(f"cannot read the results in {output_dir}: {error}.") from None
