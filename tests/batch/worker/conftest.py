import os
import signal

import pytest

from p2p.batch.worker import sender
from tests.batch.worker.rig import Rig
from tests.support.stand_in import StandIn


@pytest.fixture(autouse=True)
def _no_outside_settings(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    for name in list(os.environ):
        if name.startswith("SLURM") or name.endswith("_API_KEY"):
            monkeypatch.delenv(name)
    monkeypatch.setattr(sender, "FIRST_BACKOFF_S", 0.002)
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    yield
    for number, handler in handlers.items():
        signal.signal(number, handler)


@pytest.fixture
def server():
    with StandIn() as server:
        yield server


@pytest.fixture
def rig(tmp_path, server, capfd):
    with Rig(tmp_path, server, capfd) as rig:
        yield rig


@pytest.fixture(params=["jsonl", "parquet"])
def either(request, rig):
    """The rig, in each output format."""
    rig.format = request.param
    return rig
