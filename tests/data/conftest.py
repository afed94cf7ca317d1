import json

import pytest

from p2p.data.prompts import read_requests
from p2p.data.rows import Rows
from p2p.data.spec import Data
from p2p.errors import P2PError


@pytest.fixture
def write(tmp_path):
    """Writes text, bytes, or a list of rows as JSONL, where a string is a line as it stands."""

    def write(content, name="in.jsonl"):
        if isinstance(content, list):
            lines = (row if isinstance(row, str) else json.dumps(row) for row in content)
            content = "".join(f"{line}\n" for line in lines)
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write


@pytest.fixture
def read():
    """The rows of a batch command."""
    return lambda path, **settings: list(Rows(Data(str(path), "m", **settings)).requests())


@pytest.fixture
def requests():
    """The requests of generate.py."""

    def requests(path, chat=False, **settings):
        return list(read_requests(Data(str(path), "", server=None, **settings), chat=chat))

    return requests


@pytest.fixture
def prompts(read, requests):
    """Each row's id and prompt, on which both commands must agree."""

    def prompts(path, **settings):
        found = [(str(each.id), each.prompt) for each in requests(path, **settings)]
        assert [(str(row.id), row.body["prompt"]) for row in read(path, **settings)] == found
        return found

    return prompts


@pytest.fixture
def refusal(read, requests):
    """The error of generate.py, which a batch command must give too, for a row or for all."""

    def refusal(path, **settings):
        with pytest.raises(P2PError) as caught:
            requests(path, **settings)
        try:
            rows = read(path, server="own", **settings)
            first = next(f"{row.place}: {row.problem}" for row in rows if row.problem)
        except P2PError as error:
            first = str(error)
        assert first == str(caught.value)
        return first

    return refusal


@pytest.fixture
def function(write):
    """The settings that apply `f` from the given source."""
    return lambda source: {"udf_file": write(source, "udf.py"), "udf_name": "f"}
