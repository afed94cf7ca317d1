import logging
import shutil
import signal

import pytest
from huggingface_hub import constants

from p2p.cli.main import main
from tests.support.checkpoints import build
from tests.support.hub import serve_hub


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """Each test has a cache and a working folder of its own."""
    monkeypatch.setenv("CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.chdir(tmp_path)
    return tmp_path / "cache"


@pytest.fixture(scope="session")
def built(tmp_path_factory):
    folders = {}

    def once(kind):
        if kind not in folders:
            folders[kind] = build(kind, tmp_path_factory.mktemp(kind))
        return folders[kind]

    return once


@pytest.fixture
def llama(built, tmp_path):
    """A copy that the test may damage."""
    return shutil.copytree(built("llama"), tmp_path / "llama")


@pytest.fixture
def shard(capsys, monkeypatch):
    """Runs `p2p shard` in this process, and returns its output, or else its complaints."""

    def run(model, *flags, status=0, warned=False):
        try:
            code = main(["shard", "--model", str(model), *map(str, flags)])
        except SystemExit as stop:
            code = stop.code
        out, err = capsys.readouterr()
        assert code == status, err
        return err if status or warned else out

    # The command takes over logging and SIGTERM, which later tests need as they were.
    log, on_sigterm = logging.getLogger("p2p"), signal.getsignal(signal.SIGTERM)
    level = log.level
    monkeypatch.setattr(log, "handlers", [])
    yield run
    log.setLevel(level)
    signal.signal(signal.SIGTERM, on_sigterm)


@pytest.fixture
def hub(tmp_path, monkeypatch, cache):
    """A stand-in Hub, which both this process and its children use."""
    with serve_hub(tmp_path / "hub") as hub:
        for name, value in hub.env(tmp_path / "home").items():
            if name != "CACHE_DIR":
                monkeypatch.setenv(name, value)
        # The client read these when it was imported.
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, hub.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "home" / "token"))
        monkeypatch.setattr(constants, "AGENT_HARNESSES_PATH", str(tmp_path / "home" / "agents"))
        monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", hub.url)
        yield hub


@pytest.fixture
def waits(monkeypatch):
    """The seconds of each sleep, none of which is slept."""
    asked = []
    monkeypatch.setattr("time.sleep", asked.append)
    return asked
