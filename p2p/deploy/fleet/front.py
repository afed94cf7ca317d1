"""The fleet's HTTP routes. Only a request that needs the model can start a replica."""

import json
from collections.abc import Awaitable, Callable

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from p2p.deploy.fleet import routing
from p2p.deploy.fleet.config import Config
from p2p.deploy.fleet.metrics import FleetCollector
from p2p.deploy.fleet.overview import Status
from p2p.deploy.fleet.pool import Pool, Refused
from p2p.deploy.fleet.relay import Relay
from p2p.serve import refusals
from p2p.serve.gate import HEALTH, Gate

_RELAYED = (
    *("/v1/completions", "/v1/chat/completions", "/v1/responses", "/v1/messages"),
    *("/v1/messages/count_tokens", "/tokenize", "/detokenize", "/invocations"),
    *("/v1/embeddings", "/pooling", "/classify", "/score", "/v1/score", "/rerank", "/v1/rerank"),
)
# The parts of a prompt, in the order in which a model reads them.
_PROMPT = ("system", "instructions", "tools", "messages", "input", "prompt")


class Front:
    def __init__(
        self, config: Config, gate: Gate, pool: Pool, relay: Relay, status: Callable[[], Status]
    ) -> None:
        self._gate = gate
        self._pool, self._relay, self._status = pool, relay, status
        pool.models = [
            {"id": name, "object": "model", "created": 0, "owned_by": "vllm"}
            for name in config.served_names
        ]

    def app(self) -> web.Application:
        app = web.Application(
            middlewares=[self._admit], client_max_size=refusals.MAX_BODY_BYTES + 1
        )
        app.add_routes(
            [
                *(web.get(path, self._health) for path in HEALTH),
                web.get("/metrics", self._metrics),
                web.get("/v1/models", self._list_models),
                *(web.post(path, self._generate) for path in _RELAYED),
            ]
        )
        app.on_response_prepare.append(self._add_cors)
        return app

    @web.middleware
    async def _admit(
        self, request: web.Request, handler: Callable[[web.Request], Awaitable[web.StreamResponse]]
    ) -> web.StreamResponse:
        path, address = request.path, request.get_extra_info("sockname", ("", 0))
        if answer := self._gate.answer(request.method, path, request.headers, address):
            return _response(answer)
        try:
            return await handler(request)
        except Refused as refused:
            return _error(refused.code, str(refused))
        except web.HTTPRequestEntityTooLarge:
            return _error(413, refusals.TOO_LARGE)
        except web.HTTPClientError as error:
            return _error(error.status, f"a fleet does not serve {request.method} {path[:100]}.")

    async def _add_cors(self, request: web.Request, response: web.StreamResponse) -> None:
        response.headers.update(self._gate.origins.cors(request.headers))

    async def _health(self, _: web.Request) -> web.Response:
        """It needs no key, and so quotes no replica's error."""
        code = 503 if self._pool.closed else 200
        return _response(refusals.as_json(code, {"status": self._status().state}))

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
    return _response(refusals.error(code, message))


def _response(answer: refusals.Answer) -> web.Response:
    return web.Response(status=answer.status, body=answer.body, headers=answer.headers)
