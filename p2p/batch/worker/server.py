"""The server that a worker uses: its own pipeline, a shell line, or one that already runs."""

import os
import re
import secrets
import socket
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from string import Template
from typing import BinaryIO, Self
from urllib.parse import urlsplit

from p2p.batch.job import Job
from p2p.batch.worker import guard
from p2p.configs.files import read_dotenv
from p2p.data.escaping import printable
from p2p.data.results.disk import cannot_write
from p2p.deploy.cluster import replica
from p2p.errors import P2PError
from p2p.node.process import Child, ending
from p2p.serve.connector import Connector, OwnerConnector, ProvingConnector

_KEY_VARIABLES = ("VLLM_API_KEY", "OPENAI_API_KEY")
_SECRET_VARIABLES = (*_KEY_VARIABLES, "HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "WANDB_API_KEY")
_SHORTEST_SECRET = 8  # "EMPTY" and "none" are what people give a server that needs no key
# They describe the worker's place among workers, and `p2p serve` would take them for a stage's.
_NOT_THE_SERVERS = ("RANK", "WORLD_SIZE", "SLURM_STEP_NUM_TASKS")
_SET_BY_US = ("--host", "--port", "--api-key", "--served-model-name", "--url-file", "--rank")
_ERROR_LINE = re.compile(r"\berror: |(Error|Exception):|\b(FATAL|CRITICAL)\b|not found")
_OTHERS_CONNECTIONS = 256
_QUEUE = 1024  # what `p2p serve` lets wait, and the most that vLLM runs at once by default


class Server:
    def __init__(self, job: Job, folder: Path) -> None:
        """Refuses bad settings, and starts nothing. All nodes must see `folder`."""
        self._how, self._folder = job.server, folder.absolute()
        self.is_own = not (self._how.command or self._how.base_url)
        self._command: list[str] | None = None
        self._base_url: str | None = None
        self._process: Child | None = None
        self._last_line = self._last_error = ""
        self._is_ending = False
        # A row's answer is saved as the model wrote it, unless the user asks for a parser.
        self._env = {"P2P_PARSERS": "off"} | dict(os.environ)
        known = read_dotenv() | {name: value for name, value in self._env.items() if value}
        self.key = next((known[name].strip() for name in _KEY_VARIABLES if name in known), "")
        if self.is_own:
            self._plan_pipeline(job.data.model)
        else:
            self._plan_other()
        if not (self.key.isascii() and self.key.isprintable()):
            raise P2PError(f"the key in {' or '.join(_KEY_VARIABLES)} must be one line of ASCII.")
        hidden = {self.key, *(known.get(name, "").strip() for name in _SECRET_VARIABLES)}
        self._secrets = [each for each in hidden if len(each) >= _SHORTEST_SECRET]

    def _plan_pipeline(self, model: str) -> None:
        flags = list(self._how.flags)
        for name in _SET_BY_US:
            if any(flag.partition("=")[0] == name for flag in flags):
                raise P2PError(f"leave {name} out: a worker sets it for the server that it starts.")
        if any(re.match("--(lora.modules|enable.lora)", flag) for flag in flags):
            raise P2PError(
                "a worker's own server takes no LoRA adapters. Start `p2p serve --lora-modules`, "
                "and give its base URL, with the adapter's name as the model."
            )
        if self._how.nodes == 1:
            flags.append("--rank=0")
        flags.append("--drain-timeout=0")
        self._command = replica.serve_command(model, flags, self._folder, self._how.nodes)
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
        self._base_url = _checked_url(Template(url).safe_substitute(self._env))

    @property
    def base_url(self) -> str | None:
        """None until the worker's own pipeline listens."""
        if self._base_url is None and (url := replica.url(self._folder)):
            self._base_url = f"{url}/v1"
        return self._base_url

    @property
    def connections(self) -> int:
        """Enough to keep it full."""
        if not self.is_own:
            return _OTHERS_CONNECTIONS
        given = self._how.flag("max-num-seqs") or ""
        running = int(given) if given.isdecimal() else 0
        return running + min(max(running, 32), _QUEUE) if running else _QUEUE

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
        while self._how.command and _listens(self.base_url or ""):
            if time.monotonic() > deadline:
                raise P2PError(
                    f"something already listens at {self.base_url}, which the server command "
                    "needs. If workers share a node, write $SERVER_PORT for the port in the "
                    "command and in the URL."
                )
            time.sleep(0.1)

    def __enter__(self) -> Self:
        if self._command is None:
            return self
        if self.is_own:
            self._folder.mkdir(parents=True, exist_ok=True)
            replica.forget_url(self._folder)
        log = _open_log(self._how.log_file)
        self._process = Child.run(
            "the server",
            [sys.executable, "-P", guard.__file__, *self._command],
            detached=True,  # The guard ends it in good order, however this process dies.
            env={"PYTHONUNBUFFERED": "1"} | self._env,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        self._reader = threading.Thread(
            target=self._copy, args=(self._process.stdout, log), daemon=True
        )
        self._reader.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._process and self._process.stdin:
            self._is_ending = True
            self._process.stdin.close()
            self._process.wait(guard.GRACE_S + 5)
            self._reader.join(1)

    def death(self) -> str | None:
        """How it ended, if it was ours to start and has."""
        if self._process is None or (code := self._process.wait(0)) is None:
            return None
        self._reader.join(1)
        how, said = ending("the server", code), self._last_error or self._last_line
        return f"{how[:-1]}: {said}" if said and "killed" not in how else self.with_last_error(how)

    def with_last_error(self, problem: str) -> str:
        said = self._last_error
        return f"{problem} The server's last error: {said}" if said else problem

    def _copy(self, output: BinaryIO, log: BinaryIO) -> None:
        with output, log:
            while data := output.readline(2**16):
                if self._is_ending and data == b"interrupted\n":
                    continue  # It was, by us, and a reader would think that the job was.
                line = self.redacted(data.decode(errors="replace"))
                with suppress(OSError):  # A full disk must not block the server.
                    log.write(line.encode())
                line = re.sub(r"\x1b\[[0-9;]*m", "", line).strip()
                # srun and the shell report only that a task has ended.
                if line and not line.startswith(("srun: ", "slurmstepd")):
                    self._last_line = printable(line[:600])
                    if _ERROR_LINE.search(self._last_line):
                        self._last_error = self._last_line.removeprefix("error: ")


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


def _open_log(path: Path | None) -> BinaryIO:
    if path is None:
        return os.fdopen(os.dup(2), "wb", buffering=0)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        return path.open("ab", buffering=0)
    except OSError as error:
        raise cannot_write(path, error) from None
