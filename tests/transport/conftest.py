import logging

import pytest

from tests.transport.stages import ProcessStage, ThreadStage


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch, caplog):
    """Keeps default keys out of the real home folder."""
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.delenv("XDG_STATE_HOME", raising=False)
    caplog.set_level(logging.INFO, "p2p.transport")
    return tmp_path / "home"


@pytest.fixture
def started():
    stages = []
    yield stages
    for stage in stages:
        stage.stop()


@pytest.fixture
def start(started):
    """Starts a stage in this process."""

    def start(**fields):
        started.append(ThreadStage(**fields))
        return started[-1]

    return start


@pytest.fixture
def spawn(started, tmp_path):
    """Starts a stage as a process of its own."""

    def spawn(**fields):
        started.append(ProcessStage(tmp_path / f"stage-{len(started)}.log", **fields))
        return started[-1]

    return spawn
