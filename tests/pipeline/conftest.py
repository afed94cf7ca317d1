import functools

import pytest

from tests.support import checkpoints
from tests.support.ranks import Ranks


@pytest.fixture(scope="session")
def model(tmp_path_factory, smol, gpt2):
    """The folder of a real model, or of a tiny random one, by name."""

    @functools.cache
    def folder(kind):
        real = {"smol": smol, "gpt2": gpt2}
        return real.get(kind) or checkpoints.build(kind, tmp_path_factory.mktemp(kind))

    return folder


@pytest.fixture
def ranks(tmp_path):
    with Ranks(tmp_path) as started:
        yield started
