"""A stand-in for an iroh relay: it passes datagrams between WebSocket clients, by their ids."""

import asyncio
import os
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress

# The first byte of a relay message.
CHALLENGE, CLIENT_AUTH, CONFIRM, PING, PONG = b"\x00", b"\x01", b"\x02", b"\x09", b"\x0a"
DELIVERED_AS = {b"\x04": b"\x06", b"\x05": b"\x07"}  # one datagram, and a batch


@contextmanager
def running_relay(host="127.0.0.1", prefix=()):
    """Yields the URL for IROH_RELAY. `prefix` runs the relay on a host of an emulated network."""
    command = [*prefix, sys.executable, __file__, host]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as relay:
        try:
            yield f"http://{host}:{int(relay.stdout.readline())}"
        finally:
            relay.kill()


async def serve(host):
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
                await client.send_bytes(CONFIRM)
                clients[sender] = client
            elif kind == PING:
                await client.send_bytes(PONG + body)
            elif kind in DELIVERED_AS and body[:32] in clients:
                with suppress(ConnectionError):
                    await clients[body[:32]].send_bytes(DELIVERED_AS[kind] + sender + body[32:])
        return client

    app = web.Application()
    app.add_routes([web.get("/relay", relay), web.get("/ping", probe)])
    runner = web.AppRunner(app)
    await runner.setup()
    listener = socket.create_server((host, 0))
    await web.SockSite(runner, listener).start()
    print(listener.getsockname()[1], flush=True)
    await asyncio.to_thread(sys.stdin.read)


if __name__ == "__main__":
    asyncio.run(serve(sys.argv[1]))
