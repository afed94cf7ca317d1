"""Answers every request at once, with one chat completion. It prints its base URL.

It reads no more HTTP than it must, so that the client is what a benchmark measures.
"""

import asyncio
import json
import re
from typing import Any

import uvloop

_MESSAGE = {"role": "assistant", "content": "4. " + "The text is plain and true. " * 8}
_BODY = json.dumps(
    {
        "id": "chatcmpl-0123456789abcdef",
        "object": "chat.completion",
        "created": 1_800_000_000,
        "model": "m",
        "choices": [{"index": 0, "message": _MESSAGE, "logprobs": None, "finish_reason": "stop"}],
        "usage": {"prompt_tokens": 70, "completion_tokens": 58, "total_tokens": 128},
    }
)
_RESPONSE = (
    f"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nContent-Length: {len(_BODY)}\r\n\r\n"
    f"{_BODY}"
).encode()
_LENGTH = re.compile(rb"content-length: *(\d+)", re.IGNORECASE)


class _Connection(asyncio.Protocol):
    def connection_made(self, transport: Any) -> None:
        self._write, self._received = transport.write, b""

    def data_received(self, data: bytes) -> None:
        self._received += data
        head, is_whole, body = self._received.partition(b"\r\n\r\n")
        length = _LENGTH.search(head)
        if is_whole and len(body) >= (int(length[1]) if length else 0):
            self._received = b""
            self._write(_RESPONSE)


async def _serve() -> None:
    loop = asyncio.get_running_loop()
    server = await loop.create_server(_Connection, "127.0.0.1", 0, backlog=2048)
    print(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/v1", flush=True)
    await server.serve_forever()


if __name__ == "__main__":
    uvloop.run(_serve())
