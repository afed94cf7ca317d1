"""Downloads the test models, then takes the whole run off the network."""

import functools
import logging
import sys
from pathlib import Path

import pytest
from hypothesis import settings

from p2p.cli.bench.isolation import isolate, isolate_thread
from p2p.cli.bench.models import fetch_model
from p2p.errors import P2PError

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
SYSTEM_FIXTURES = {"slurm", "driver", "browser"}
FOLDERS = pytest.StashKey[dict]()

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=100
)
settings.load_profile("seeded")


def pytest_configure(config):
    try:
        if hasattr(config, "workerinput"):
            config.stash[FOLDERS] = {k: Path(v) for k, v in config.workerinput["models"].items()}
            isolate_thread()  # so that two workers may use the same port
            return
        config.stash[FOLDERS] = {name: fetch_model(name) for name in (SMOL, GPT2, MINILM)}
        isolate()
        if hub := sys.modules.get("huggingface_hub.constants"):
            hub.HF_HUB_OFFLINE = True
    except P2PError as error:
        raise pytest.UsageError(str(error)) from None


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """The everyday suite needs no program but uv."""
    for item in items:
        if item.get_closest_marker("slurm") or SYSTEM_FIXTURES & set(item.fixturenames):
            item.add_marker("system")
        if item.get_closest_marker("system"):
            item.add_marker("slow")


def pytest_configure_node(node):
    node.workerinput["models"] = {k: str(v) for k, v in node.config.stash[FOLDERS].items()}


@pytest.fixture(scope="session", autouse=True)
def _fork_server():
    from tests.support.ranks import settle_fork_server

    settle_fork_server()


@pytest.fixture
def caplog(caplog, monkeypatch):
    """A command keeps its lines from the root logger, where pytest listens."""
    logger = logging.getLogger("p2p")
    monkeypatch.setattr(logger, "propagate", False)
    logger.addHandler(caplog.handler)
    yield caplog
    logger.removeHandler(caplog.handler)


@pytest.fixture(scope="session")
def smol(pytestconfig):
    """The folder of SmolLM2-135M-Instruct."""
    return pytestconfig.stash[FOLDERS][SMOL]


@pytest.fixture(scope="session")
def gpt2(pytestconfig):
    """The folder of GPT-2."""
    return pytestconfig.stash[FOLDERS][GPT2]


@pytest.fixture(scope="session")
def model(tmp_path_factory, pytestconfig, smol, gpt2):
    """The folder of a real model, or of a tiny random one, by name."""
    from tests.support import checkpoints

    @functools.cache
    def folder(kind):
        real = {"smol": smol, "gpt2": gpt2, "minilm": pytestconfig.stash[FOLDERS][MINILM]}
        return real.get(kind) or checkpoints.build(kind, tmp_path_factory.mktemp(kind))

    return folder


@pytest.fixture(scope="session")
def _cluster():
    from tests.support.slurm import Cluster  # its imports may start threads

    with Cluster() as cluster:
        yield cluster


@pytest.fixture
def slurm(_cluster, monkeypatch):
    """A real cluster with an empty queue, which SLURM's commands in this process reach."""
    monkeypatch.setenv("SLURM_CONF", _cluster.env["SLURM_CONF"])
    yield _cluster
    _cluster.clear()
