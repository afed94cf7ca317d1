"""Stand-ins for the ways out of a closed network: an HTTP proxy, and a forwarded TCP port."""

import asyncio
import base64
import ssl
import sys
from contextlib import suppress

RELAY_NAME = "relay.test"  # only the proxy can resolve it
LOGIN = "ada:open/sesame@#1"


def running_proxy(relay, host="127.0.0.1", prefix=(), certificate=""):
    """Yields its port. It wants LOGIN, and connects only RELAY_NAME:443, which is at `relay`."""
    return _running("proxy", host, relay, certificate, prefix=prefix)


def forwarded_port(target, host="127.0.0.1", prefix=()):
    """Yields a port that leads to `target`, as `ssh -L` makes one."""
    return _running("forward", host, target, "", prefix=prefix)


def _running(*arguments, prefix):
    from tests.support.relay import running

    return running(__file__, *arguments, prefix=prefix)


async def copy(reader, writer):
    with suppress(OSError):
        while data := await reader.read(2**16):
            writer.write(data)
            await writer.drain()
    writer.close()


def verdict(head):
    if not head.startswith(f"CONNECT {RELAY_NAME}:443 ".encode()):
        return b"403 Forbidden"
    if b"\r\nProxy-Authorization: Basic %s\r\n" % base64.b64encode(LOGIN.encode()) not in head:
        return b"407 Not for " + head.replace(b"\r\n", b" ")
    return b"200 Connected"


async def serve(kind, host, target, certificate):
    async def answer(reader, writer):
        with suppress(OSError, EOFError):
            if kind == "proxy":
                status = verdict(await reader.readuntil(b"\r\n\r\n"))
                writer.write(b"HTTP/1.1 %s\r\n\r\n" % status)
            if kind == "forward" or status.startswith(b"200"):
                far = await asyncio.open_connection(*target.rpartition("/")[2].split(":"))
                await asyncio.gather(copy(reader, far[1]), copy(far[0], writer))
        writer.close()

    tls = None
    if certificate:
        tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        tls.load_cert_chain(certificate)
    server = await asyncio.start_server(answer, host, 0, ssl=tls)
    print(server.sockets[0].getsockname()[1], flush=True)
    await asyncio.to_thread(sys.stdin.read)


if __name__ == "__main__":
    asyncio.run(serve(*sys.argv[1:]))
