"""The server that a worker uses: its own pipeline, a shell line, or one that already runs."""

import os
import re
import secrets
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from string import Template
from typing import Self
from urllib.parse import urlsplit

from p2p.batch.job import Job
from p2p.batch.worker import guard, pipeline
from p2p.batch.worker.pool import Pool
from p2p.batch.worker.process import Process
from p2p.configs.files import read_dotenv
from p2p.deploy.cluster import replica
from p2p.deploy.fleet import routing
from p2p.deploy.fleet.launchers import places
from p2p.errors import P2PError
from p2p.serve.connector import Connector, OwnerConnector, ProvingConnector

_KEY_VARIABLES = ("VLLM_API_KEY", "OPENAI_API_KEY")
_SECRET_VARIABLES = (*_KEY_VARIABLES, "HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "WANDB_API_KEY")
_SHORTEST_SECRET = 8  # "EMPTY" and "none" are what people give a server that needs no key
# They describe the worker's place among workers, and `p2p serve` would take them for a stage's.
_NOT_THE_SERVERS = ("RANK", "WORLD_SIZE", "SLURM_STEP_NUM_TASKS")
_OTHERS_CONNECTIONS = 256
_QUEUE = 1024  # what `p2p serve` lets wait, and the most that vLLM runs at once by default


@dataclass(eq=False)
class _Replica:
    base_url: str | None = None
    folder: Path | None = None  # in which one of our own says where it listens
    load: int = 0  # open requests
    prefixes: routing.Prefixes = field(default_factory=routing.Prefixes)
    is_full: bool = False


class Server:
    def __init__(self, job: Job, folder: Path) -> None:
        """Refuses bad settings, and starts nothing. All nodes must see `folder`."""
        self._how, self._model, self._folder = job.server, job.data.model, folder.absolute()
        self.is_own = not (self._how.command or self._how.base_url)
        self._command: list[str] | None = None
        self._pool: Pool | None = None
        self._replicas = [_Replica()]
        self._processes: list[Process] = []
        # A row's answer is saved as the model wrote it, unless the user asks for a parser.
        self._env = {"P2P_PARSERS": "off"} | dict(os.environ)
        known = read_dotenv() | {name: value for name, value in self._env.items() if value}
        self.key = next((known[name].strip() for name in _KEY_VARIABLES if name in known), "")
        if self.is_own:
            self._plan_pipeline(job)
        else:
            self._plan_other()
        if not (self.key.isascii() and self.key.isprintable()):
            raise P2PError(f"the key in {' or '.join(_KEY_VARIABLES)} must be one line of ASCII.")
        hidden = {self.key, *(known.get(name, "").strip() for name in _SECRET_VARIABLES)}
        self._secrets = [each for each in hidden if len(each) >= _SHORTEST_SECRET]

    def _plan_pipeline(self, job: Job) -> None:
        self._pipeline = pipeline.read(self._how)
        if self._pipeline.settings.leads_a_pool:
            self._pool = Pool(job, self._pipeline.settings, self._folder)
        self.key = secrets.token_hex(24)
        self._env = {k: v for k, v in self._env.items() if k not in _NOT_THE_SERVERS}
        self._env["VLLM_API_KEY"] = self.key

    def _plan_other(self) -> None:
        url = self._how.base_url
        if self._how.command:
            line = _unescaped(self._how.command).strip()
            node = os.environ.get("SLURMD_NODENAME") or socket.gethostname()
            names = {"MASTER_NODE": node, "SERVER_PORT": str(_free_port())}
            names["IH_PORT"] = names["SERVER_PORT"]  # as inference-hive calls it
            outside_slurm = {"SLURM_NODEID": "0", "SLURM_JOB_NUM_NODES": "1"}
            self._env = outside_slurm | self._env | names
            self._command = replica.on_every_node(["bash", "-c", line], self._how.nodes)
            if not url and not re.search("SERVER_PORT|IH_PORT", line):
                raise P2PError(
                    "where will the server command listen? Give its base URL, or have it use the "
                    "port in $SERVER_PORT."
                )
        url = _unescaped(url or "http://127.0.0.1:$SERVER_PORT")
        self._replicas = [_Replica(_checked_url(Template(url).safe_substitute(self._env)))]

    @property
    def base_urls(self) -> list[str]:
        """Each replica's. Empty until all of the worker's own listen."""
        for each in self._replicas:
            if each.base_url is None and each.folder and (url := replica.url(each.folder)):
                each.base_url = f"{url}/v1"
        urls = [each.base_url for each in self._replicas if each.base_url]
        return urls if len(urls) == len(self._replicas) else []

    @property
    def base_url(self) -> str | None:
        """As messages name it."""
        return ", ".join(self.base_urls) or None

    @contextmanager
    def routed(self, request: bytes) -> Iterator[str]:
        """The base URL of the replica to send it to, where it counts as open meanwhile."""
        chosen = self._replicas[0]
        if self._replicas[1:]:
            marks = routing.marks_of(request)
            chosen = routing.choose(self._replicas, marks)
            chosen.prefixes.add(marks)
        chosen.load += 1
        try:
            yield chosen.base_url or ""
        finally:
            chosen.load -= 1

    @property
    def connections(self) -> int:
        """Enough to keep it full."""
        if not self.is_own:
            return _OTHERS_CONNECTIONS
        given = self._how.flag("max-num-seqs") or ""
        running = int(given) if given.isdecimal() else 0
        each = running + min(max(running, 32), _QUEUE) if running else _QUEUE
        return each * len(self._replicas)

    @property
    def is_waiting(self) -> bool:
        """Whether it is a pool that lacks members or is mending. No time limit runs meanwhile."""
        return self._pool is not None and self._pool.is_waiting

    def connector(self) -> Connector:
        """Another program can take the port of a server that has died, or has yet to open it."""
        if self.is_own:
            return ProvingConnector()
        return OwnerConnector() if self._how.command else Connector()

    def redacted(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, "[secret]")
        return text

    def wait_for_port(self) -> None:
        """A killed worker's server may still be ending. A neighbour's may have another model."""
        deadline = time.monotonic() + guard.GRACE_S
        if self._pool:
            self._pool.wait_until_free(deadline)
        while self._how.command and _listens(self.base_url or ""):
            if time.monotonic() > deadline:
                raise P2PError(
                    f"something already listens at {self.base_url}, which the server command "
                    "needs. If workers share a node, write $SERVER_PORT for the port in the "
                    "command and in the URL."
                )
            time.sleep(0.1)

    def __enter__(self) -> Self:
        try:
            if self.is_own:
                self._start_pipeline()
            elif self._command:
                self._start(None, self._command)
        except BaseException:
            self.__exit__()
            raise
        return self

    def _start_pipeline(self) -> None:
        nodes, flags = self._how.nodes, [*self._pipeline.flags, "--drain-timeout=0"]
        flags += ["--rank=0"] * (nodes == 1)
        if self._pool:
            self._pool.open()
            flags += self._pool.flags
        self._replicas = []
        for number, place in enumerate(self._pipeline.places(places.here()), 1):
            folder = self._folder / f"r{number}" if place else self._folder
            folder.mkdir(parents=True, exist_ok=True)
            replica.forget_url(folder)
            self._replicas.append(_Replica(folder=folder))
            command = replica.serve_command(self._model, flags, folder, nodes)
            if place:
                self._start(f"replica {number}, {place}", place.confine(command))
            else:
                self._start(None, command)

    def _start(self, name: str | None, command: list[str]) -> None:
        self._processes.append(Process(name, command, self._env, self._how.log_file, self.redacted))

    def finish(self) -> None:
        """Call it before it ends, if no row is left."""
        if self._pool:
            self._pool.finish()

    def __exit__(self, *_: object) -> None:
        if self._pool:
            self._pool.close()
        for process in self._processes:
            process.ask_to_end()
        for process in self._processes:
            process.wait()

    def death(self) -> str | None:
        """How it ended, if it was ours to start and has. One replica's end is that of all."""
        return next(filter(None, (process.death() for process in self._processes)), None)

    def with_last_error(self, problem: str) -> str:
        spoke = next((process for process in self._processes if process.last_error), None)
        return spoke.with_last_error(problem) if spoke else problem


def _unescaped(text: str) -> str:
    """inference-hive's files go through a shell once more than ours, so they write \\$NAME."""
    return text.replace("\\$", "$")


def _checked_url(url: str) -> str:
    try:
        parts = urlsplit(url.strip().rstrip("/"))
        host = (parts.hostname or "").encode("idna")
        is_valid = parts.scheme in ("http", "https") and bool(host) and parts.port != 0
    except ValueError:
        is_valid = False
    if "@" in url or "?" in url:
        raise P2PError("the base URL may hold no password or query. Put a key in OPENAI_API_KEY.")
    if not is_valid:
        raise P2PError(f"the base URL {url!r} should look like http://HOST:PORT/v1.")
    return parts._replace(path=parts.path or "/v1", fragment="").geturl()


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def _listens(url: str) -> bool:
    parts = urlsplit(url)
    with suppress(OSError), socket.create_connection((parts.hostname, parts.port or 80), 1):
        return True
    return False
