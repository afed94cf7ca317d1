"""An OpenAI-like server with no model. It answers `echo: ` and the prompt; a token is a word.

The embedding of a text of length 3 is `[3, 3.25, 3.5, 3.75]`.

In a test: `with StandIn() as server:`, then `server.base_url` and `server.seen`. As a command:
`python stand_in.py --port N`, with a flag for each field of `Behaviour`.

A prompt can ask for a fault or a delay:

    [status 400]     that status, every time
    [flaky 2]        500, the first two times
    [busy 2]         429 with Retry-After, the first two times
    [sleep 0.5]      a late answer
    [hang]           no answer
    [drop]           a closed connection
    [garbage]        200, and no JSON
    [length]         an answer that ends at the length limit
    [say]TEXT        TEXT as the answer
    [body]JSON       JSON as the whole response
"""

import argparse
import asyncio
import json
import os
import re
import sys
import threading
import time
from collections import Counter
from dataclasses import dataclass, fields

from aiohttp import web


@dataclass
class Behaviour:
    """A test may change these while the server runs. `-1` means never."""

    delay_s: float = 0.0  # before each answer
    start_s: float = 0.0  # /health answers 503 for this long
    hang_after: int = -1  # requests; later ones get no answer
    fail_after: int = -1  # requests; later ones get 500
    die_after: int = -1  # requests; then the process prints an error and exits
    busy_until: int = 0  # requests; these get 429
    retry_after: str = "0.05"
    key: str = ""  # what clients must send; as a command, VLLM_API_KEY by default
    log: str = ""  # a file that gets each request's body as a line


class StandIn:
    def __init__(self, port=0, **behaviour):
        self.behaviour = Behaviour(**behaviour)
        self.port = port
        self.seen = []  # the body of each request
        self.max_open = self._open = 0
        self._tries = Counter()
        self._started = time.monotonic()

    @property
    def base_url(self):
        return f"http://127.0.0.1:{self.port}/v1"

    @property
    def prompts(self):
        return [prompt_of(body) for body in self.seen]

    def __enter__(self):
        self._loop = asyncio.new_event_loop()
        self._loop.run_until_complete(self._listen())
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *_):
        self.stop()

    def stop(self):
        if self._thread.is_alive():
            asyncio.run_coroutine_threadsafe(self._runner.cleanup(), self._loop).result()
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()

    async def _listen(self):
        app = web.Application(client_max_size=2**26)
        app.router.add_get("/health", self._health)
        app.router.add_get("/v1/models", self._models)
        app.router.add_post("/v1/completions", self._complete)
        app.router.add_post("/v1/chat/completions", self._complete)
        app.router.add_post("/v1/embeddings", self._complete)
        self._runner = web.AppRunner(
            app, access_log=None, shutdown_timeout=0.01, handler_cancellation=True
        )
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", self.port, backlog=2048).start()
        self.port = self._runner.addresses[0][1]

    async def _health(self, _request):
        is_up = time.monotonic() - self._started >= self.behaviour.start_s
        return web.Response(status=200 if is_up else 503)

    async def _models(self, _request):
        return web.json_response({"object": "list", "data": [{"id": "stand-in"}]})

    async def _complete(self, request):
        key, given = self.behaviour.key, request.headers.get("Authorization", "")
        if key and given != f"Bearer {key}":
            return _error(401, f"wrong key: {given}")
        body = await request.json()
        self.seen.append(body)
        if self.behaviour.log:
            with open(self.behaviour.log, "a") as log:  # noqa: PTH123
                log.write(json.dumps(body) + "\n")
        self._open += 1
        self.max_open = max(self.max_open, self._open)
        try:
            return await self._answer(request, body, len(self.seen))
        finally:
            self._open -= 1

    async def _answer(self, request, body, number):
        how, prompt = self.behaviour, prompt_of(body)
        asks = dict(re.findall(r"\[([a-z]+) ?([\d.]*)\]", prompt))
        self._tries[prompt] += 1
        if 0 <= how.die_after < number:
            print("RuntimeError: the stand-in ran out of memory", file=sys.stderr, flush=True)
            os._exit(1)
        if 0 <= how.hang_after < number or "hang" in asks:
            await asyncio.Event().wait()
        await asyncio.sleep(how.delay_s + float(asks.get("sleep", 0)))
        if 0 <= how.fail_after < number or self._tries[prompt] <= int(asks.get("flaky", 0)):
            return _error(500, "the stand-in failed")
        if number <= how.busy_until or self._tries[prompt] <= int(asks.get("busy", 0)):
            return _error(429, "the stand-in is busy", {"Retry-After": how.retry_after})
        if "status" in asks:
            return _error(int(asks["status"]), f"the stand-in refuses request {number}")
        if "drop" in asks:
            request.transport.abort()
        if "garbage" in asks:
            return web.Response(text="<html>")
        if "body" in asks:
            return web.Response(text=prompt.partition("[body]")[2], content_type="application/json")
        if "input" in body:
            return web.json_response(_embeddings(body))
        text = prompt.partition("[say]")[2] if "say" in asks else f"echo: {prompt}"
        return web.json_response(_completion(body, text, "length" if "length" in asks else "stop"))


def prompt_of(body):
    if "messages" in body:
        return str(body["messages"][-1]["content"])
    return str(body["prompt"] if "prompt" in body else body["input"])


def _embeddings(body):
    given, size = body["input"], body.get("dimensions", 4)
    texts = given if isinstance(given, list) and not isinstance(given[0], int) else [given]
    vectors = ([len(text) + at / 4 for at in range(size)] for text in texts)
    tokens = len(prompt_of(body).split())
    return {
        "object": "list",
        "model": body["model"],
        "data": [
            {"object": "embedding", "index": index, "embedding": vector}
            for index, vector in enumerate(vectors)
        ],
        "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
    }


def _completion(body, text, finish_reason):
    is_chat, count = "messages" in body, body.get("n", 1)
    said = {"message": {"role": "assistant", "content": text}} if is_chat else {"text": text}
    asked, answered = len(prompt_of(body).split()), count * len(text.split())
    return {
        "id": "cmpl-stand-in",
        "object": "chat.completion" if is_chat else "text_completion",
        "created": int(time.time()),
        "model": body["model"],
        "choices": [
            {"index": index, **said, "logprobs": None, "finish_reason": finish_reason}
            for index in range(count)
        ],
        "usage": {
            "prompt_tokens": asked,
            "completion_tokens": answered,
            "total_tokens": asked + answered,
        },
    }


def _error(status, message, headers=None):
    error = {"message": message, "type": "StandInError", "code": status}
    return web.json_response({"error": error}, status=status, headers=headers)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, required=True)
    for field in fields(Behaviour):
        flag = "--" + field.name.replace("_", "-")
        parser.add_argument(flag, type=field.type, default=field.default)
    parser.set_defaults(key=os.environ.get("VLLM_API_KEY", ""))
    with StandIn(**vars(parser.parse_args())) as server:
        print(f"the stand-in listens on {server.base_url}", flush=True)
        threading.Event().wait()


if __name__ == "__main__":
    main()
