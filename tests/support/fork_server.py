"""Imports torch, Transformers and vLLM once, and forks a process for each command it is sent.

Started by `forks`, as `python -m tests.support.fork_server SOCKET_FD`.
"""

import atexit
import ctypes
import gc
import importlib
import json
import os
import runpy
import signal
import socket
import sys
import threading
import weakref
from multiprocessing.connection import Connection
from pathlib import Path

from p2p.engine import environment

# None of the links' modules: iroh's threads would not survive a fork.
PRELOADED = (
    "vllm.engine.arg_utils",
    "vllm.v1.engine.llm_engine",
    "vllm.v1.worker.cpu_worker",
    "vllm.v1.worker.gpu.model_runner",
    "vllm.model_executor.models.transformers",
    "vllm.compilation.backends",
    "transformers.generation.utils",
    "compressed_tensors",
    "numba",
    "p2p.engine.stage.loop",
    "p2p.cpu.worker",
)
_LONGEST_REQUEST = 1 << 20


def die_with_parent(parent):
    ctypes.CDLL(None).prctl(1, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(1)


def preload():
    """Returns the variables that were set on the way, which a fork still needs."""
    before = dict(os.environ)
    environment.prepare(0, (1,), None)
    for name in PRELOADED:
        importlib.import_module(name)
    # With an empty cache, each rank would import vLLM again to inspect its model's class.
    registry = importlib.import_module("vllm.model_executor.models.registry")
    registry._run_in_subprocess = lambda function: function()

    # What the imports would clean up at exit is not a fork's to clean, and takes a second.
    for finalizer in list(weakref.finalize._registry):
        finalizer.atexit = False

    assert len(list(Path("/proc/self/task").iterdir())) == 1, "an import has started a thread"
    sys.stdout.flush()
    # A collection in a fork would copy every page that it looked at.
    gc.freeze()
    return dict(os.environ.items() - before.items())


def serve(requests):
    """Returns in each fork, with its command. The server itself ends when its socket closes."""
    server = os.getpid()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while True:
        message, files, _, _ = socket.recv_fds(requests, _LONGEST_REQUEST, 3)
        if not message:
            os._exit(0)
        if os.fork() == 0:
            die_with_parent(server)
            requests.close()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            fork_and_report(*files)
            return json.loads(message)
        for file in files:
            os.close(file)


def fork_and_report(out, err, status):
    """Returns in a fork. This process stays behind, since only a parent learns an exit code."""
    parent = os.getpid()
    with Connection(status) as reports:
        if child := os.fork():
            try:
                reports.send(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
            finally:
                os._exit(0)
        die_with_parent(parent)
        os.setsid()
        for number, file in ((1, out), (2, err)):
            os.dup2(file, number)
            os.close(file)
        reports.send(os.getpid())


def run(words, env, cwd):
    """As `python *words` would."""
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    sys.orig_argv = [sys.executable, *words]
    if words[0] == "-m":
        sys.argv, sys.path[0] = words[1:], cwd
        runpy.run_module(words[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv, sys.path[0] = words, str(Path(words[0]).resolve().parent)
        runpy.run_path(words[0], run_name="__main__")


def exit_code(function, *arguments):
    try:
        function(*arguments)
    except SystemExit as stop:
        if stop.code is None or isinstance(stop.code, int):
            return stop.code or 0
        print(stop.code, file=sys.stderr)
        return 1
    except Exception:
        sys.excepthook(*sys.exc_info())
        return 1
    return 0


def leave(code):
    """As Python does, up to the point where it would spend seconds taking its modules apart."""
    threading._shutdown()
    atexit._run_exitfuncs()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(code)


if __name__ == "__main__":
    variables = preload()
    command = serve(socket.socket(fileno=int(sys.argv[1])))
    leave(exit_code(run, command["words"], variables | command["env"], command["cwd"]))
