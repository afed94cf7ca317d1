import json
from contextlib import chdir

import pytest

from p2p.data.prompts import read_requests
from p2p.errors import P2PError


@pytest.fixture(scope="session")
def read(tmp_path_factory):
    """Reads a prompt file that holds the given bytes, text, or list of rows."""
    folder = tmp_path_factory.mktemp("prompts")

    def read(content, name="p.jsonl", **options):
        if isinstance(content, list):
            content = "".join(json.dumps(row) + "\n" for row in content)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
        with chdir(folder):
            return read_requests(name, **options)

    return read


@pytest.fixture(scope="session")
def refusal(read):
    """The error that such a file gets."""

    def refusal(*args):
        with pytest.raises(P2PError) as caught:
            read(*args)
        return str(caught.value)

    return refusal
