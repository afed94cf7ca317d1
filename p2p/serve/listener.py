"""The server's socket. It opens before anything loads, so that a busy port shows at once."""

import http.client
import io
import ipaddress
import select
import socket
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from http import HTTPStatus
from typing import Self

from p2p.errors import P2PError
from p2p.origins import Headers, Origins
from p2p.serve import refusals

_BACKLOG = 2048
_LOOK_S = 0.05
_CLIENT_S = 0.2


Pages = Callable[[str, str, Headers, Sequence[object]], refusals.Answer]  # as Gate.answer


def _starting(*_: object) -> refusals.Answer:
    return refusals.error(503, "the server is starting.", status="starting")


class Listener:
    """Until it is handed over, it answers with `pages`, which by default say 503."""

    def __init__(self, host: str, port: int, origins: Origins, pages: Pages = _starting) -> None:
        self._origins, self._pages = origins, pages
        try:
            family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
            self.socket = socket.create_server(address[:2], family=family, backlog=_BACKLOG)
        except (OSError, UnicodeError) as error:
            cause = (getattr(error, "strerror", None) or str(error)).partition(" (while")[0]
            raise P2PError(
                f"cannot listen on {host}, port {port}: {cause}. Give another --host or --port."
            ) from None
        self._address, self.port = self.socket.getsockname()[:2]
        self._handed_over = threading.Event()
        self._thread = threading.Thread(target=self._turn_away, daemon=True)
        self._thread.start()

    @property
    def is_local(self) -> bool:
        return ipaddress.ip_address(self._address).is_loopback

    @property
    def place(self) -> str:
        host = f"[{self._address}]" if ":" in self._address else self._address
        return f"{host}:{self.port}"

    @property
    def reachable_place(self) -> str:
        """As a client would write it, which is by name if the server listens everywhere."""
        everywhere = ipaddress.ip_address(self._address).is_unspecified
        return f"{socket.gethostname()}:{self.port}" if everywhere else self.place

    def hand_over(self) -> None:
        """Leave the socket to the process that inherited it."""
        self._handed_over.set()
        self._thread.join()
        self.socket.close()

    def _turn_away(self) -> None:
        while not self._handed_over.is_set():
            if select.select([self.socket], [], [], _LOOK_S)[0]:
                with (
                    suppress(OSError, http.client.HTTPException),
                    self.socket.accept()[0] as client,
                ):
                    client.settimeout(_CLIENT_S)
                    client.sendall(self._response(client.recv(1 << 16), client.getsockname()))
                    client.recv(1 << 20)  # closing on an unread body would reset the connection

    def _response(self, request: bytes, address: Sequence[object]) -> bytes:
        line, _, rest = request.partition(b"\n")
        method, path, *_ = [*line.decode("latin-1").split(), "", ""]
        asked = {
            name.lower(): value.encode("latin-1").decode(errors="surrogateescape")
            for name, value in reversed(http.client.parse_headers(io.BytesIO(rest)).items())
        }
        if objection := self._origins.objection(asked):
            status, body, headers = refusals.error(403, objection)
        elif method == "OPTIONS":
            status, body, headers = refusals.Answer(200, b"", {})
        else:
            status, body, headers = self._pages(method, path.partition("?")[0], asked, address)
        headers = headers | self._origins.cors(asked)
        headers |= {"Content-Length": str(len(body)), "Connection": "close"}
        lines = [f"HTTP/1.1 {status} {HTTPStatus(status).phrase}"]
        lines += [f"{name}: {value}" for name, value in headers.items()]
        return "\r\n".join([*lines, "", ""]).encode() + body

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.hand_over()
