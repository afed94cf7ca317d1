import pytest

from tests.support import reference
from tests.support.pools import PROMPTS, TOKENS, Pool


@pytest.fixture
def pool(tmp_path):
    with Pool(tmp_path) as pool:
        yield pool


@pytest.fixture(scope="session")
def expected(model):
    """The unsplit model's tokens for each prompt."""
    return lambda kind: {p: reference.greedy(model(kind), p, TOKENS) for p in PROMPTS}
