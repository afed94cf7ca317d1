import json

import pytest

from p2p.cli.main import main


@pytest.fixture
def command(capsys):
    """Runs `p2p estimate`. Gives what it printed, or with `fails` its error."""

    def run(*arguments, fails=False):
        try:
            status = main(["estimate", *map(str, arguments)])
        except SystemExit as refusal:
            status = refusal.code
        printed = capsys.readouterr()
        assert bool(status) == fails, printed.err
        return printed.err if fails else printed.out

    return run


@pytest.fixture
def values(command):
    return lambda *arguments: json.loads(command(*arguments, "--json"))
