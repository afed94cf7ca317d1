"""The one lock, on file systems with flock, without it, and with one for each node."""

import errno
import fcntl
import math
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from p2p import locks
from p2p.locks import Held, Lock

ENOTSUPP = 524


@pytest.fixture(params=["flock", "each node's own", ENOTSUPP, errno.ENOLCK, errno.ENOSYS])
def path(request, tmp_path, monkeypatch):
    def flock(*_):
        raise OSError(request.param, "no locks here")

    monkeypatch.setattr(locks, "BEAT_S", 0.03)
    if request.param == "each node's own":
        monkeypatch.setattr(fcntl, "flock", lambda *_: None)
        read_text, nodes = locks.Path.read_text, map(str, range(10**6, 10**7))
        monkeypatch.setattr(
            locks.Path,
            "read_text",
            lambda self, **how: next(nodes) if self.name == "boot_id" else read_text(self, **how),
        )
    elif request.param != "flock":
        monkeypatch.setattr(fcntl, "flock", flock)
    return tmp_path / "lock"


def test_a_second_process_is_told_who_holds_it_and_nothing_is_left(path):
    with Lock(path), pytest.raises(Held, match=r"process \d+ on "), Lock(path):
        pass
    with Lock(path):
        pass
    assert list(path.parent.iterdir()) == []


def test_those_that_wait_take_turns(path):
    inside, seen = [], []

    def take_a_turn(number):
        with Lock(path, math.inf):
            inside.append(number)
            time.sleep(0.02)
            seen.append(len(inside))
            inside.remove(number)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(take_a_turn, range(6)))
    assert seen == [1] * 6


def test_what_a_job_killed_on_another_node_left_is_taken_over(path):
    path.write_text("4242\nnode7\n")
    path.with_name("lock.owner").write_text("0123456789abcdef its-kernel 1.0 process 7 on node7")
    with Lock(path) as lock:
        lock.check()
    assert list(path.parent.iterdir()) == []


def test_a_holder_that_was_replaced_finds_out_before_it_writes(path):
    with Lock(path) as lock:
        for _ in range(20):
            path.with_name("lock.owner").write_text("theirs - 1.0 process 7 on node7")
            time.sleep(0.005)
        with pytest.raises(Held, match="process 7 on node7"):
            lock.check()
    assert path.with_name("lock.owner").exists()


def test_after_a_kill_on_this_machine_there_is_no_wait(tmp_path, monkeypatch):
    code = "import os, sys, pathlib, p2p.locks as l; lock = l.Lock(pathlib.Path(sys.argv[1])); "
    code += "lock.__enter__(); os.kill(os.getpid(), 9)"
    subprocess.run([sys.executable, "-c", code, tmp_path / "lock"], check=False)
    assert (tmp_path / "lock.owner").exists()
    monkeypatch.setattr(time, "sleep", lambda _: pytest.fail("it waited"))
    with Lock(tmp_path / "lock"):
        pass
