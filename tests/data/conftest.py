import json

import pytest

from p2p.data.rows import Rows
from p2p.data.spec import Data


@pytest.fixture
def write(tmp_path):
    """Writes text, bytes, or a list of rows as JSONL, where a string is a line as it stands."""

    def write(content, name="in.jsonl"):
        if isinstance(content, list):
            lines = (row if isinstance(row, str) else json.dumps(row) for row in content)
            content = "".join(f"{line}\n" for line in lines)
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write


@pytest.fixture
def read():
    return lambda path, **settings: list(Rows(Data(str(path), "m", **settings)).requests())


@pytest.fixture
def function(write):
    """The settings that apply `f` from the given source."""
    return lambda source: {"udf_file": write(source, "udf.py"), "udf_name": "f"}
