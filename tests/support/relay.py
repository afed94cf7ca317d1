"""A stand-in for an iroh relay: it passes datagrams between WebSocket clients, by their ids."""

import asyncio
import os
import socket
import ssl
import subprocess
import sys
from contextlib import contextmanager, suppress

# The first byte of a relay message.
CHALLENGE, CLIENT_AUTH, CONFIRM, PING, PONG = b"\x00", b"\x01", b"\x02", b"\x09", b"\x0a"
DELIVERED_AS = {b"\x04": b"\x06", b"\x05": b"\x07"}  # one datagram, and a batch


@contextmanager
def running(script, *arguments, prefix=()):
    """Yields the port that a stand-in prints. `prefix` puts it on a host of an emulated network."""
    command = [*prefix, sys.executable, script, *map(str, arguments)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
        try:
            yield int(server.stdout.readline())
        finally:
            server.kill()


@contextmanager
def running_relay(host="127.0.0.1", prefix=(), certificate="", name="", only_id=""):
    """Yields the URL for IROH_RELAY.

    `certificate` is a PEM file with its key, for TLS. With a `name`, the relay answers only
    requests for that host, as it would behind a web server. `only_id`, one id or several
    joined by commas, turns all others away.
    """
    with running(__file__, host, certificate, name, only_id, prefix=prefix) as port:
        yield f"{'https' if certificate else 'http'}://{host}:{port}"


async def serve(host, certificate, name, only_id):
    from aiohttp import web

    clients = {}

    async def probe(_):
        return web.Response()

    async def relay(request):
        client = web.WebSocketResponse(protocols=("iroh-relay-v2", "iroh-relay-v1"), compress=False)
        await client.prepare(request)
        await client.send_bytes(CHALLENGE + os.urandom(16))
        sender = None
        async for message in client:
            kind, body = message.data[:1], message.data[1:]
            if kind == CLIENT_AUTH:
                sender = body[:32]
                if only_id and sender.hex() not in only_id:
                    break
                await client.send_bytes(CONFIRM)
                clients[sender] = client
            elif kind == PING:
                await client.send_bytes(PONG + body)
            elif kind in DELIVERED_AS and body[:32] in clients:
                with suppress(ConnectionError):
                    await clients[body[:32]].send_bytes(DELIVERED_AS[kind] + sender + body[32:])
        return client

    @web.middleware
    async def by_name(request, handler):
        if name and request.host != name:
            raise web.HTTPNotFound
        return await handler(request)

    tls = None
    if certificate:
        tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        tls.load_cert_chain(certificate)
    app = web.Application(middlewares=[by_name])
    app.add_routes([web.get("/relay", relay), web.get("/ping", probe)])
    runner = web.AppRunner(app)
    await runner.setup()
    listener = socket.create_server((host, 0))
    await web.SockSite(runner, listener, ssl_context=tls).start()
    print(listener.getsockname()[1], flush=True)
    await asyncio.to_thread(sys.stdin.read)


if __name__ == "__main__":
    asyncio.run(serve(*sys.argv[1:]))
