"""Who gets in, how a server proves itself, and what a client gets while the ring is broken."""

import asyncio
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from types import SimpleNamespace

import aiohttp
import httpx2
import pytest
import uvicorn
from fastapi import FastAPI
from fastapi.responses import StreamingResponse

from p2p.errors import P2PError
from p2p.origins import Origins
from p2p.protocol.status import RingStatus
from p2p.serve import proof, refusals
from p2p.serve.access import allowed_origins
from p2p.serve.connector import ProvingConnector, Starting, Unproven
from p2p.serve.gate import Gate
from p2p.serve.listener import Listener
from p2p.serve.middleware import Middleware
from p2p.transport.bridge import Bridge
from p2p.transport.route import Route
from tests.serve.ports import forwarding
from tests.support.serving import eventually

KEY = "ä-key"
KEYED = {"Authorization": f"Bearer {KEY}".encode()}
REASON = "rank 1 at 10.0.0.7 is gone."


@contextmanager
def serving(allowed=()):
    app, ring = FastAPI(), SimpleNamespace(state="ready", asked=0, looks=0)

    def latest():
        ring.looks += 1
        return RingStatus("m", 0, ring.state, REASON, [], [])

    @app.post("/v1/completions")
    @app.post("/tokenize")
    def answer():
        ring.asked += 1

    @app.post("/v1/responses")
    def stream():
        async def events():
            ring.state = "broken"
            while ring.state != "ready":
                await asyncio.sleep(0.01)
            yield "data: token\n\n"

        return StreamingResponse(events(), media_type="text/event-stream")

    gate = Gate(Origins(allowed=allowed), [KEY], "r1")
    app.add_middleware(Middleware, gate, latest, 4, 4, 0.02)
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        ring.port = listener.getsockname()[1]
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            url = f"http://127.0.0.1:{ring.port}"
            with httpx2.Client(
                base_url=url, headers=KEYED, trust_env=False, timeout=60
            ) as ring.http:
                yield ring
        finally:
            server.should_exit = True
            thread.join()


@pytest.mark.parametrize(
    ("host", "on_loopback", "on_all"),
    [
        *((host, True, True) for host in ("localhost:9001", "LOCALHOST.", "a.localhost", "")),
        *((host, True, True) for host in ("127.0.0.1:80", "[::1]:8000", "10.1.2.3", "llm.test")),
        (f"{socket.gethostname()}:8000", True, True),
        *((host, False, True) for host in ("node07-ib:8000", "p2p.ml.svc.cluster.local")),
        *((host, False, False) for host in ("other.test", "localhost.other.test", "[", ":80")),
        *((f"{own}.other.test", False, False) for own in ("127.0.0.1", socket.gethostname())),
    ],
    ids=lambda value: str(value).replace(socket.gethostname(), "HOSTNAME"),
)
def test_a_host_is_taken_only_if_no_outsider_can_point_it_here(host, on_loopback, on_all):
    for address, is_taken in (("127.0.0.1", on_loopback), ("0.0.0.0", on_all)):
        assert (
            Origins(address, ["https://llm.test"]).objection({"host": host}) is None
        ) == is_taken


@pytest.mark.parametrize(
    ("origin", "site", "is_taken"),
    [
        ("http://localhost:8000", None, True),
        ("https://llm.test", "cross-site", True),
        ("https://proxy.test", "same-origin", True),
        ("http://llm.test", "cross-site", False),
        ("http://localhost:3000", "same-site", False),
        ("https://other.test", None, False),
        ("null", None, False),
    ],
)
def test_a_page_must_be_the_servers_own_or_an_allowed_sites(origin, site, is_taken):
    headers = {"host": "localhost:8000", "origin": origin, "sec-fetch-site": site}
    assert (Origins(allowed=["https://llm.test"]).objection(headers) is None) == is_taken
    assert Origins(allowed=["*"]).objection(headers) is None


def test_origins_are_words_or_vllms_json_list():
    given = ['["https://A.test:443/", "*"]', "http://[::1]:3000", "app://notes"]
    assert allowed_origins(given) == ["https://a.test", "*", "http://[::1]:3000", "app://notes"]
    for bad in ("a.test", "https://a.test/chat", '["https://a.test"', "[1]", "https://*.a.test"):
        with pytest.raises(P2PError, match="Give each as https://HOST"):
            allowed_origins([bad])


def test_every_kind_of_port_refuses_a_foreign_host_and_a_foreign_origin():
    with (
        serving() as ring,
        Listener("127.0.0.1", 0, Origins()) as loading,
        closing(Bridge(Route(f"http://127.0.0.1:{ring.port}"))) as bridge,
    ):
        for url in (f"{ring.http.base_url}/", f"http://{loading.place}/", bridge.url):
            assert ring.http.get(f"{url}ping").status_code in (404, 503)
            for foreign in ({"Host": "other.test"}, {"Origin": "https://other.test"}):
                assert ring.http.get(f"{url}ping", headers=foreign).status_code == 403


def ask(port, key=KEY, server="", then=None):
    """Once, and again in the same session after `then`."""

    async def run():
        headers = {"Authorization": f"Bearer {key}", proof.SERVER: server}
        async with aiohttp.ClientSession(connector=ProvingConnector(), headers=headers) as session:
            for step in (None, then)[: 1 + bool(then)]:
                if step:
                    await asyncio.to_thread(step)
                async with session.post(f"http://127.0.0.1:{port}/v1/completions") as answer:
                    assert answer.status == 200

    asyncio.run(run())


def test_a_server_must_have_the_key_and_be_the_one_that_is_meant():
    with serving() as ring:
        ask(ring.port)
        ask(ring.port, server="r1")
        for wrong in ({"key": "another"}, {"server": "r2"}):
            with pytest.raises(Unproven, match="cannot prove"):
                ask(ring.port, **wrong)
        assert ring.asked == 2
        guess = ring.http.get("/health", headers={proof.CHALLENGE: proof.challenge("a guess")})
        assert guess.status_code == 401 and proof.PROOF not in guess.headers
    with Listener("127.0.0.1", 0, Origins()) as loading, pytest.raises(Starting):
        ask(loading.port)


def test_a_new_connection_is_proved_again_and_a_relayed_proof_is_worthless():
    with serving() as live, ExitStack() as first, ExitStack() as second:
        dying, strangers = first.enter_context(serving()), []

        def change_hands():
            first.close()
            strangers.append(second.enter_context(forwarding(dying.port, live.port)))

        with pytest.raises(Unproven, match="cannot prove"):
            ask(dying.port, then=change_hands)
        assert (dying.asked, live.asked) == (1, 0)
        assert b"Challenge" in strangers[0].heard and KEY.encode() not in strangers[0].heard


def test_a_server_proves_itself_through_a_tunnel_that_it_was_told_of():
    with (
        forwarding(0, None) as tunnel,
        serving(allowed=[f"http://127.0.0.1:{tunnel.port}"]) as ring,
    ):
        tunnel.target = ring.port
        ask(tunnel.port)
        assert ring.asked == 1


def test_while_the_ring_is_broken_a_new_request_is_told_why_after_a_short_wait(monkeypatch):
    with serving() as ring, ThreadPoolExecutor() as threads:
        ring.state = "broken"
        waiting = threads.submit(ring.http.post, "/v1/completions")
        eventually(lambda: ring.looks > 1)
        assert ring.asked == 0
        ring.state = "ready"
        assert waiting.result().status_code == 200

        monkeypatch.setattr(refusals, "BROKEN_WAIT_S", 0.1)
        ring.state = "broken"
        refused = ring.http.post("/v1/completions")
        assert (refused.status_code, refused.headers["Retry-After"]) == (503, "5")
        assert REASON in refused.json()["error"]["message"] and ring.asked == 1
        assert ring.http.post("/tokenize").status_code == 200

        assert ring.http.get("/health").json()["reason"] == REASON
        keyless = ring.http.get("/health", headers={"Authorization": ""})
        assert keyless.json()["status"] == "broken" and "10.0.0.7" not in keyless.text


def test_a_paused_stream_gets_comments_on_any_route():
    with serving() as ring, ring.http.stream("POST", "/v1/responses") as answer:
        lines = filter(None, answer.iter_lines())
        assert [next(lines), next(lines)] == [": keep-alive"] * 2
        ring.state = "ready"
        assert list(lines)[-1] == "data: token"
