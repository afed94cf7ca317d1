"""The names of a part's files in the output folder."""

from dataclasses import dataclass
from pathlib import Path

# Readers of Parquet folders pass over a name that starts with a dot. Nothing in it ends in
# .parquet, since some recursive globs do not.
_PRIVATE = ".p2p"


@dataclass(frozen=True)
class Layout:
    folder: Path
    format: str
    part: int
    parts: int

    @property
    def private(self) -> Path:
        return self.folder / _PRIVATE

    @property
    def manifest(self) -> Path:
        return self.private / "job.json"

    @property
    def ledger(self) -> Path:
        return self.private / "ledger.npz"

    @property
    def scan(self) -> Path:
        return self.private / "rows.index"

    def own(self, name: str) -> Path:
        """A file that only this part's worker writes."""
        return self.private / f"rank_{self.part}" / name

    @property
    def progress(self) -> Path:
        return self.own("progress.json")

    @property
    def superseded(self) -> Path:
        return self.own("superseded.jsonl")

    def beside_results(self, name: str) -> Path:
        return (self.private if self.format == "parquet" else self.folder) / name

    @property
    def results(self) -> Path:
        return self.folder / self._ranked("results.jsonl")

    @property
    def metadata(self) -> Path:
        return self.beside_results(self._ranked("metadata.json"))

    def table(self, number: int) -> Path:
        return self.folder / f"shard{self.part:06}_part{number:06}.parquet"

    def tables(self) -> list[Path]:
        return sorted(self.folder.glob(f"shard{self.part:06}_part{'[0-9]' * 6}.parquet"))

    def journal(self, number: int) -> Path:
        return self.own(f"{number:09}.journal")

    def journals(self) -> list[Path]:
        return sorted(self.own("").glob("*.journal"))

    def _ranked(self, name: str) -> str:
        return name if self.parts == 1 else f"rank_{self.part}_{name}"
