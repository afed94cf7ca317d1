import json

import pytest

from p2p.cli.main import main
from tests.batch.worker.conftest import _no_outside_settings, either, rig, server  # noqa: F401


class Exporter:
    """`p2p batch export` on the rig's output folder."""

    def __init__(self, rig, capfd):  # noqa: F811
        self._rig, self._capfd, self.said = rig, capfd, ""

    def call(self, *flags, code=0):
        ended = main(["batch", "export", "--run-dir", *map(str, (self._rig.out, *flags))])
        self.said = "".join(self._capfd.readouterr())
        assert ended == code, self.said
        return self.said

    def table(self, *flags):
        import pyarrow.parquet as pq  # It starts threads, which the isolation must precede.

        self.call("-o", path := self._rig.folder / "answers.parquet", *flags)
        return pq.read_table(path)

    def lines(self, *flags):
        self.call("-o", path := self._rig.folder / "answers.jsonl", *flags)
        return [json.loads(line) for line in path.read_bytes().splitlines()]


@pytest.fixture
def export(rig, capfd):  # noqa: F811
    return Exporter(rig, capfd)
