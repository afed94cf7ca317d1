import pytest

from tests.support.ranks import Ranks


@pytest.fixture
def ranks(tmp_path):
    with Ranks(tmp_path) as started:
        yield started
