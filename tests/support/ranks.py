"""Runs generate.py as users do, one process for each rank."""

import json
import os
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil

from tests.support.forks import ForkServer

ROOT = Path(__file__).parents[2]
PATIENCE_S = 300
EXACT = ["--dtype", "float32", "--temperature", "0"]

# Libraries read these as they are imported, which in a fork has already happened.
_READ_ON_IMPORT = (
    *("HF_", "VLLM_", "TORCH", "TRITON_", "NUMBA_", "OMP_", "CUDA_", "PYTHON", "LD_"),
    *("HOME", "XDG_CACHE_HOME", "TMPDIR", "P2P_LOG_LEVEL"),
)


def _inherited():
    ours = ("P2P_", "IROH_", "SLURM_", "RANK", "WORLD_SIZE", "LOCAL_RANK")
    kept = {name: value for name, value in os.environ.items() if not name.startswith(ours)}
    return kept | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}


_server = ForkServer()


def settle_fork_server():
    """Not on import, which may come before the run is cut off from the network."""
    _server.settle(_inherited())


class Rank:
    """A running command, with its standard output and error in files.

    It is a fork of a process that has imported vLLM, unless it is `cold`, has a `prefix`, or sets
    something that is read on import. Ask for `cold` to test the order of imports, what happens
    while a rank loads, or what /proc shows of its command line and variables.
    """

    def __init__(
        self, folder, name, arguments, env=None, prefix=(), script="generate.py", cold=False
    ):
        self._out, self._err = folder / f"{name}.out", folder / f"{name}.log"
        inherited = _inherited()
        own = {key: str(value) for key, value in (env or {}).items()}
        command = ["-m", "p2p"] if script is None else [ROOT / script]
        words = [*map(str, command), *map(str, arguments)]
        with self._out.open("wb") as out, self._err.open("wb") as err:
            if cold or prefix or _steers_imports(words, own):
                self.process = subprocess.Popen(
                    [*prefix, sys.executable, *words],
                    env=inherited | own,
                    cwd=folder,
                    stdin=subprocess.DEVNULL,
                    stdout=out,
                    stderr=err,
                    start_new_session=True,
                )
            else:
                _server.ensure_running()
                self.process = _server.fork(words, inherited | own, folder, out, err)

    @property
    def log(self):
        return self._err.read_text(errors="replace")

    @property
    def printed(self):
        return self._out.read_text()

    def wait_for(self, text):
        self.wait_until(lambda: text in self.log)

    def wait_until(self, condition):
        deadline = time.monotonic() + PATIENCE_S
        while True:
            ended = self.process.poll() is not None
            if condition():
                return
            assert not ended and time.monotonic() < deadline, self.log
            time.sleep(0.05)

    def succeeds(self):
        assert self.process.wait(PATIENCE_S) == 0, self.log
        assert "Traceback" not in self.log, self.log
        return self

    def fails(self, within_s=PATIENCE_S):
        """Its error line."""
        assert self.process.wait(within_s) > 0, self.log
        assert "Traceback" not in self.log, self.log
        return self.log[self.log.rindex("error: ") :]

    def child(self, title):
        """Its process of that title, such as worker-1, once there is one."""
        self.wait_until(lambda: titled(self.process.pid, title))
        return titled(self.process.pid, title)

    def stop(self):
        if self.process.poll() is None:
            self.process.kill()
            self.process.wait()


def titled(pid, title):
    with suppress(psutil.Error):
        family = psutil.Process(pid).children(recursive=True)
        return next((each for each in family if each.name() == f"p2p-{title}"), None)


def is_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def _steers_imports(words, env):
    sets_log_level = any(word.startswith(("--log-level", "--log_level")) for word in words)
    return sets_log_level or any(name.startswith(_READ_ON_IMPORT) for name in env)


class Ranks(ExitStack):
    """Starts commands in one folder, and ends those that still run when it closes."""

    def __init__(self, folder):
        super().__init__()
        self.folder = folder
        self._started = 0

    def start(self, *arguments, **options):
        self._started += 1
        rank = Rank(self.folder, f"process-{self._started}", arguments, **options)
        self.callback(rank.stop)
        return rank

    def ring(self, *each_ranks_arguments, **options):
        """Ranks that meet in a folder."""
        meeting = self.folder / f"meeting-{self._started}"
        together = {"WORLD_SIZE": len(each_ranks_arguments), "P2P_RENDEZVOUS": meeting}
        return [
            self.start(*arguments, env=together | {"RANK": rank}, **options)
            for rank, arguments in enumerate(each_ranks_arguments)
        ]

    def run(self, stages, source, *rank_0s_arguments):
        """A whole run that succeeds, with a node for each stage."""
        for rank in self.ring([*source, *rank_0s_arguments], *[source] * (stages - 1)):
            rank.succeeds()

    def files(self, rows, name="run"):
        """The flags that read these rows and write `results(name)`."""
        prompts = self.folder / f"{name}-prompts.jsonl"
        prompts.write_text("".join(json.dumps(row) + "\n" for row in rows))
        return ["--prompt-file", prompts, "--output-file", self.folder / f"{name}.jsonl"]

    def results(self, name="run"):
        path = self.folder / f"{name}.jsonl"
        whole_lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
        return [json.loads(line) for line in whole_lines]

    def shard(self, model, *arguments, name="shards"):
        target = self.folder / name
        self.start(
            "--model", model, "--local-dir", target, *arguments, script="shard.py", cold=True
        ).succeeds()
        return target
