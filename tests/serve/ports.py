"""A port that passes its connections on to another, as a tunnel does, and notes what it hears."""

import select
import socket
import socketserver
import threading
from contextlib import contextmanager, suppress


class _Forward(socketserver.BaseRequestHandler):
    def handle(self):
        with suppress(OSError), socket.create_connection(("127.0.0.1", self.server.target)) as far:
            other = {self.request: far, far: self.request}
            while data := (source := select.select(other, [], [])[0][0]).recv(1 << 16):
                if source is self.request:
                    self.server.heard += data
                other[source].sendall(data)


class _Server(socketserver.ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True


@contextmanager
def forwarding(port, target):
    with _Server(("127.0.0.1", port), _Forward) as server:
        server.port, server.target, server.heard = server.server_address[1], target, bytearray()
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
