"""Answers every request at once, with one chat completion. It prints its base URL.

It reads no more HTTP than it must, so that the client is what a benchmark measures.
`GET /v1/seen` says how many requests have come since it was last asked, and when the first did.
"""

import asyncio
import json
import re
import time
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
_LENGTH = re.compile(rb"content-length: *(\d+)", re.IGNORECASE)


def _response(body: str) -> bytes:
    head = f"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
    return f"{head}\r\n\r\n{body}".encode()


_RESPONSE = _response(_BODY)


class _Connection(asyncio.Protocol):
    requests, first_at = 0, 0.0

    def connection_made(self, transport: Any) -> None:
        self._write, self._received = transport.write, b""

    def data_received(self, data: bytes) -> None:
        self._received += data
        head, is_whole, body = self._received.partition(b"\r\n\r\n")
        length = _LENGTH.search(head)
        if is_whole and len(body) >= (int(length[1]) if length else 0):
            self._received = b""
            if head.startswith(b"POST"):
                _Connection.requests += 1
                _Connection.first_at = _Connection.first_at or time.monotonic()
            elif head.startswith(b"GET /v1/seen"):
                self._write(_response(json.dumps([_Connection.requests, _Connection.first_at])))
                _Connection.requests, _Connection.first_at = 0, 0.0
                return
            self._write(_RESPONSE)


async def _serve() -> None:
    loop = asyncio.get_running_loop()
    server = await loop.create_server(_Connection, "127.0.0.1", 0, backlog=2048)
    print(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/v1", flush=True)
    await server.serve_forever()


if __name__ == "__main__":
    uvloop.run(_serve())
