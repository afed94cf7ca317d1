"""The fleet's HTTP routes. Only a request that needs the model can start a replica."""

import json
from collections.abc import Awaitable, Callable

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from p2p.fleet import routing
from p2p.fleet.config import Config
from p2p.fleet.metrics import FleetCollector
from p2p.fleet.pool import Pool, Refused
from p2p.fleet.relay import Relay
from p2p.fleet.status import Status
from p2p.serve import refusals

_OPEN = ("/health", "/ping", "/metrics")
_RELAYED = (
    *("/v1/completions", "/v1/chat/completions", "/v1/responses", "/v1/messages"),
    *("/v1/messages/count_tokens", "/tokenize", "/detokenize", "/invocations"),
)
# The parts of a prompt, in the order in which a model reads them.
_PROMPT = ("system", "instructions", "tools", "messages", "input", "prompt")


class Front:
    def __init__(
        self, config: Config, key: str, pool: Pool, relay: Relay, status: Callable[[], Status]
    ) -> None:
        self._keys = [key] if key else []
        self._pool, self._relay, self._status = pool, relay, status
        pool.models = [
            {"id": name, "object": "model", "created": 0, "owned_by": "vllm"}
            for name in config.served_names
        ]

    def app(self) -> web.Application:
        app = web.Application(middlewares=[self._gate], client_max_size=refusals.MAX_BODY_BYTES + 1)
        app.add_routes(
            [
                *(web.get(path, self._health) for path in ("/health", "/ping")),
                web.get("/metrics", self._metrics),
                web.get("/v1/models", self._list_models),
                *(web.post(path, self._generate) for path in _RELAYED),
            ]
        )
        return app

    @web.middleware
    async def _gate(
        self, request: web.Request, handler: Callable[[web.Request], Awaitable[web.StreamResponse]]
    ) -> web.StreamResponse:
        path, sent = request.path, request.headers.get("Authorization")
        try:
            if path not in _OPEN and not refusals.has_key(sent, self._keys, "utf-8"):
                return _error(401, refusals.NO_KEY)
            if refusals.is_pooling(path):
                return _error(400, refusals.NO_POOLING)
            if (request.content_length or 0) > refusals.MAX_BODY_BYTES:
                return _error(413, refusals.TOO_LARGE)
            return await handler(request)
        except Refused as refused:
            return _error(refused.code, str(refused))
        except web.HTTPRequestEntityTooLarge:
            return _error(413, refusals.TOO_LARGE)
        except web.HTTPClientError as error:
            return _error(error.status, f"a fleet does not serve {request.method} {path[:100]}.")

    async def _health(self, _: web.Request) -> web.Response:
        """It needs no key, and so quotes no replica's error."""
        code = 503 if self._pool.closed else 200
        body = {"status": self._status().state}
        return web.json_response(body, status=code, headers=refusals.headers(code))

    async def _metrics(self, _: web.Request) -> web.Response:
        body = generate_latest(FleetCollector(self._status()))
        return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_LATEST})

    async def _list_models(self, _: web.Request) -> web.Response:
        return web.json_response({"object": "list", "data": self._pool.models})

    async def _generate(self, request: web.Request) -> web.StreamResponse:
        body = await request.read()
        try:
            asked = json.loads(body)  # as lenient as a replica: it takes a BOM, and -Infinity
            if not isinstance(asked, dict):
                raise ValueError("it must be an object")
            prompt = json.dumps([asked[part] for part in _PROMPT if part in asked]).encode()
        except (ValueError, RecursionError) as error:
            raise Refused(400, f"the body is not a request in JSON: {error}.") from None
        names = [each.get("id") for each in self._pool.models]
        if (model := asked.get("model")) and model not in names:
            raise Refused(404, f"this fleet serves {names[0]!r}, and not {str(model)[:200]!r}.")
        return await self._relay.answer(request, body, routing.marks_of(prompt))


def _error(code: int, message: str) -> web.Response:
    body = refusals.body(code, message)
    return web.json_response(body, status=code, headers=refusals.headers(code))
