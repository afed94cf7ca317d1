"""A forked rank is a process like any other, or the tests that use one would prove nothing."""

import json
import os
import signal
import subprocess

import psutil
import pytest

from tests.support.ranks import Ranks

DESCRIBE = """
import atexit, json, os, signal, sys
atexit.register(print, "at exit", file=sys.stderr)
print(json.dumps({
    "argv": [sys.argv, sys.orig_argv, __name__, __file__, sys.path[0], os.getcwd()],
    "given": os.environ["GIVEN"],
    "leads_a_session": os.getsid(0) == os.getpid(),
    "network": os.readlink("/proc/self/ns/net"),
    "handlers": [str(signal.getsignal(n)) for n in (signal.SIGTERM, signal.SIGCHLD)],
    "input": sys.stdin.read(),
    "forked": "vllm" in sys.modules,
}))
sys.exit(7)
"""


@pytest.fixture
def start(tmp_path):
    with Ranks(tmp_path) as ranks:

        def start_script(text, *arguments, **options):
            (tmp_path / "script.py").write_text(text)
            return ranks.start(*arguments, script=tmp_path / "script.py", **options)

        yield start_script


def test_a_fork_sees_and_leaves_what_a_fresh_interpreter_does(start):
    seen = {}
    for cold in (False, True):
        rank = start(DESCRIBE, "a b", 3, env={"GIVEN": 1}, cold=cold)
        assert (rank.process.wait(30), rank.log) == (7, "at exit\n")
        seen[cold] = json.loads(rank.printed)
        assert seen[cold].pop("forked") != cold
    assert seen[False] == seen[True]
    assert seen[False]["network"] == os.readlink("/proc/self/ns/net")  # noqa: PTH115


def test_a_variable_that_is_read_on_import_gets_a_fresh_interpreter(start, tmp_path):
    rank = start(DESCRIBE, env={"GIVEN": 1, "HF_HOME": tmp_path})
    assert rank.process.wait(30) == 7
    assert not json.loads(rank.printed)["forked"]


def test_a_fork_runs_until_a_signal_ends_it(start):
    process = start("import time; time.sleep(60)").process
    assert process.poll() is None
    with pytest.raises(subprocess.TimeoutExpired):
        process.wait(0.05)
    process.terminate()
    assert process.wait(30) == process.returncode == -signal.SIGTERM
    assert not psutil.pid_exists(process.pid)
