"""A router's forwarded UDP port. It is slow, so that a call through a relay arrives first."""

import asyncio
import socket
import sys

DELAY_S = 0.2


async def serve(host, target, port):
    loop = asyncio.get_running_loop()
    outside, callers = socket.socket(type=socket.SOCK_DGRAM), {}
    outside.bind((host, 0))

    def pass_back(inside, caller):
        outside.sendto(inside.recv(2**16), caller)

    def pass_on():
        data, caller = outside.recvfrom(2**16)
        if caller not in callers:
            callers[caller] = socket.socket(type=socket.SOCK_DGRAM)
            loop.add_reader(callers[caller], pass_back, callers[caller], caller)
        loop.call_later(DELAY_S, callers[caller].sendto, data, (target, int(port)))

    loop.add_reader(outside, pass_on)
    print(outside.getsockname()[1], flush=True)
    await asyncio.to_thread(sys.stdin.read)


if __name__ == "__main__":
    asyncio.run(serve(*sys.argv[1:]))
