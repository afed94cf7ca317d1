import pytest

from tests.support.ranks import Ranks
from tests.support.serving import Server

KEY = "a-key-for-the-tests"


@pytest.fixture(scope="session")
def server(tmp_path_factory, smol):
    """SmolLM2-135M in two stages. Rank 1 runs `generate`, and follows all the same."""
    with Ranks(tmp_path_factory.mktemp("server")) as ranks:
        ring = {"WORLD_SIZE": 2, "P2P_RENDEZVOUS": ranks.folder / "meeting"}
        ours = ["--dtype", "float32", "--max-model-len", 1024, "--port", 0, "--api-key", KEY]
        ours += ["--allowed-origins", '["http://friend.test"]']
        vllms = ["--served-model-name", "smol", "--max-logprobs", 7]
        vllms += ["--enable-auto-tool-choice", "--tool-call-parser", "hermes"]
        vllms += ["--structured-outputs-config.backend", "xgrammar"]
        vllms += ["--structured-outputs-config.disable_any_whitespace", "true"]
        leader = ranks.start("serve", smol, *ours, *vllms, env=ring | {"RANK": 0}, script=None)
        follower = ranks.start("--model", smol, env=ring | {"RANK": 1})
        server = Server(leader, KEY)
        server.ranks = [leader, follower]
        yield server
