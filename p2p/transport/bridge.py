"""A loopback port that iroh takes for a plain relay, and that follows a Route to the real one.

It is a process of its own. In a thread, a held GIL would stop the acknowledgements that show the
stage to be alive.
"""

import asyncio
import http.client
import io
import json
import logging
import re
import signal
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from dataclasses import asdict
from urllib.parse import urlsplit

from p2p.origins import Origins
from p2p.transport.options import LinkError
from p2p.transport.route import CONNECT_S, END_OF_HEAD, Route

log = logging.getLogger(__name__)

MAX_CLIENTS = 64
RESTART_S = 0.5
CHUNK_BYTES = 256 * 1024
# Other users of this host can reach the port, and must get nothing from it but the relay.
_RELAY_REQUEST = re.compile(rb"GET /(relay|ping)(\?[!-~]*)? HTTP/1\.1")
_FORBIDDEN = b"HTTP/1.1 403 Forbidden\r\nContent-Length: 0\r\nConnection: close" + END_OF_HEAD


class Bridge:
    def __init__(self, route: Route) -> None:
        self._route = route
        self._listener = socket.create_server(("127.0.0.1", 0))
        query = urlsplit(route.url).query
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}/{query and '?'}{query}"
        self._closed = threading.Event()
        self._starting = threading.Lock()
        self._child: subprocess.Popen[str] | None = None
        threading.Thread(target=self._keep_running, name="p2p-bridge", daemon=True).start()

    def close(self) -> None:
        with self._starting:
            self._closed.set()
            self._listener.close()
            if self._child:
                self._child.kill()
                self._child.wait()

    def _keep_running(self) -> None:
        while child := self._start():
            with suppress(BrokenPipeError), child:
                assert child.stdin and child.stdout
                # Not as an argument, which would show the password in the process list.
                print(json.dumps(asdict(self._route)), file=child.stdin, flush=True)
                for line in child.stdout:
                    log.warning("%s", line.strip())
            if not self._closed.wait(RESTART_S):
                log.warning("the bridge to the relay ended (%s): restarting it", child.returncode)

    def _start(self) -> subprocess.Popen[str] | None:
        with self._starting:
            if self._closed.is_set():
                return None
            self._child = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(self._listener.fileno())],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
                pass_fds=[self._listener.fileno()],
                start_new_session=True,
            )
            return self._child


# The rest runs in the bridge's process.


class _Server:
    def __init__(self, route: Route) -> None:
        self._route = route
        self._clients = 0
        self._trouble: str | None = None

    async def answer(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._clients += 1
        try:
            head = await asyncio.wait_for(reader.readuntil(END_OF_HEAD), CONNECT_S)
            request, *headers = head.removesuffix(END_OF_HEAD).split(b"\r\n")
            if Origins().objection(http.client.parse_headers(io.BytesIO(b"\r\n".join(headers)))):
                writer.write(_FORBIDDEN)
            elif self._clients <= MAX_CLIENTS and _RELAY_REQUEST.fullmatch(request):
                await self._pass_on(request, headers, reader, writer)
        except LinkError as error:
            if str(error) != self._trouble:
                self._trouble = str(error)
                print(error, flush=True)
        except (OSError, EOFError, asyncio.LimitOverrunError, http.client.HTTPException):
            pass
        finally:
            self._clients -= 1
            writer.close()

    async def _pass_on(
        self,
        request: bytes,
        headers: list[bytes],
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
    ) -> None:
        # A web server in front of the relay goes by Host. Only a connection's first request is
        # rewritten, so one that does not become a WebSocket must be the last.
        upgrades = request.startswith(b"GET /relay")
        lines = [
            request,
            b"Host: " + self._route.host_header.encode(),
            b"Connection: upgrade" if upgrades else b"Connection: close",
            *(line for line in headers if not line.lower().startswith((b"host:", b"connection:"))),
        ]
        async with self._route.connect() as (from_relay, to_relay):
            self._trouble = None
            to_relay.write(b"\r\n".join(lines) + END_OF_HEAD)
            answer = await asyncio.wait_for(from_relay.readuntil(END_OF_HEAD), CONNECT_S)
            writer.write(answer)
            ways = [asyncio.create_task(_copy(from_relay, writer))]
            if answer.startswith(b"HTTP/1.1 101"):
                ways.append(asyncio.create_task(_copy(reader, to_relay)))
            else:
                ways.append(asyncio.create_task(_wait_for_more(reader)))
            await asyncio.wait(ways, return_when=asyncio.FIRST_COMPLETED)
            for way in ways:
                way.cancel()


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with suppress(OSError):
        while data := await reader.read(CHUNK_BYTES):
            writer.write(data)
            await writer.drain()


async def _wait_for_more(reader: asyncio.StreamReader) -> None:
    with suppress(OSError):
        await reader.read(1)


async def _serve(route: Route, listener: socket.socket) -> None:
    server = await asyncio.start_server(_Server(route).answer, sock=listener)
    await asyncio.to_thread(sys.stdin.read)
    server.close()


def _main() -> None:
    # SLURM signals every process of a job, and the stage still has last frames to deliver. The
    # bridge ends when the stage does, which closes standard input.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, signal.SIG_IGN)
    logging.getLogger("asyncio").disabled = True
    if line := sys.stdin.readline():
        asyncio.run(_serve(Route(**json.loads(line)), socket.socket(fileno=int(sys.argv[1]))))


if __name__ == "__main__":
    _main()
