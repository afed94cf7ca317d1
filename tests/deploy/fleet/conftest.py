import pytest

from tests.deploy.fleet.fleets import Fleets


@pytest.fixture
def fleets(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    with Fleets(tmp_path) as fleets:
        yield fleets
