"""The supervisor's children, and the pipes between a node and its neighbours on one machine."""

import asyncio
import os
import subprocess
import sys
import threading

import psutil
import pytest

from p2p.node import pipe
from p2p.node.process import Child
from tests.support.ranks import is_running
from tests.support.serving import eventually

A_PARENT = """
import os, signal, subprocess, sys, time
from p2p.node.process import Child
Child.run("a program", ["sh", "-c", "sleep 600 & sleep 600"])
Child.fork("a fork", lambda: (Child.fork("its fork", lambda: time.sleep(600), []).wait()), [])
input()
"""


@pytest.mark.parametrize(
    "end",
    [
        "os.kill(os.getpid(), signal.SIGKILL)",
        "os._exit(1)",
        "os.execv(sys.executable, [sys.executable, '-c', 'input()'])",
    ],
)
def test_children_that_cannot_even_run_end_with_their_parent_and_so_do_theirs(end):
    command = [sys.executable, "-c", A_PARENT + end]
    with Child.run("the parent", command, stdin=subprocess.PIPE, bufsize=0) as parent:
        eventually(lambda: len(psutil.Process(parent.pid).children(recursive=True)) >= 4, 30)
        family = psutil.Process(parent.pid).children(recursive=True)
        for process in family:
            process.suspend()
        with parent.stdin:
            parent.stdin.write(b"\n")
            eventually(lambda: not any(map(is_running, family)), 10)


def test_a_child_is_named_with_how_it_ended():
    assert Child.run("it", ["sh", "-c", "exit 3"]).stop(30) == "it ended with exit code 3."
    assert Child.run("it", ["sleep", "600"]).stop().startswith("it was killed")


def test_a_fork_holds_none_of_its_parents_files_open():
    program = """
import os, time
from p2p.node.process import Child
heard, told = os.pipe()
Child.fork("a fork", lambda: time.sleep(600), [])
os.close(told)
print(os.read(heard, 1))
"""
    assert subprocess.check_output([sys.executable, "-c", program], timeout=30) == b"b''\n"


def test_frames_of_any_size_cross_a_pipe_in_order_and_the_node_never_waits():
    frames = [os.urandom(size) for size in (1, 30_000_000, 13, 70_000, *[5] * 200)]
    ours, theirs = pipe.pair()

    def echo():
        with theirs:
            worker = pipe.Pipe(theirs)
            for at, _ in enumerate(frames):
                frame, arrived_at = worker.receive()
                worker.send([frame[:1], frame[1:]] if arrived_at == at else [b"late"])

    async def exchange():
        heard, ended = [], asyncio.Event()
        node = pipe.NodePipe(ours, heard.append, ended.set)
        for at, frame in enumerate(frames):
            node.send([frame], at)
        threading.Thread(target=echo).start()
        await asyncio.wait_for(ended.wait(), 30)
        return heard

    assert asyncio.run(exchange()) == frames


def test_a_node_imports_neither_torch_nor_vllm():
    program = "import sys, p2p.cli.generate, p2p.cli.serve, p2p.node.node; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert "iroh" in loaded and not {"torch", "vllm", "transformers"} & set(loaded)
