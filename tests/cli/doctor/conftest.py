import pytest

from tests.support.ranks import Ranks


@pytest.fixture
def p2p(tmp_path):
    """Starts the command with these variables, in a home folder of its own."""
    home = {"HOME": tmp_path, "XDG_STATE_HOME": "", "HF_HOME": tmp_path / "hf", "HF_TOKEN": ""}
    with Ranks(tmp_path) as ranks:

        def start(*arguments, prefix=(), **env):
            return ranks.start(*arguments, script=None, prefix=prefix, env=home | env)

        yield start
