"""The way to a relay: how it is read from settings, and what is said when it is barred."""

import asyncio
import os
import socket
from contextlib import ExitStack, closing
from types import SimpleNamespace

import pytest

from p2p.errors import P2PError
from p2p.settings import load_settings
from p2p.transport.bridge import Bridge
from p2p.transport.options import LinkError, LinkOptions
from p2p.transport.route import Route
from tests.support.closed_site import make_certificate
from tests.support.gateways import LOGIN, RELAY_NAME, running_proxy
from tests.support.relay import running_relay
from tests.transport.stages import eventually

URL = f"https://{RELAY_NAME}"


def route(relay=URL, **fields):
    named = {f"relay_{name}": value for name, value in fields.items()}
    return Route.of(LinkOptions(0, 2, relay=relay, **named))


@pytest.fixture(autouse=True)
def no_proxies(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)


@pytest.fixture(scope="module")
def here(tmp_path_factory):
    ca, certificate = make_certificate(tmp_path_factory.mktemp("tls"), RELAY_NAME, "localhost")
    with ExitStack() as stack:
        relay = stack.enter_context(running_relay(certificate=certificate, name=RELAY_NAME))
        yield SimpleNamespace(
            ca=ca,
            address=relay.removeprefix("https://"),
            proxy=f"127.0.0.1:{stack.enter_context(running_proxy(relay))}",
            tls_proxy=stack.enter_context(running_proxy(relay, certificate=certificate)),
        )


@pytest.mark.parametrize(
    ("variables", "fields", "proxy"),
    [
        ({}, {}, None),
        ({"HTTPS_PROXY": "gate:3128", "http_proxy": "other:1"}, {}, "gate:3128"),
        ({"http_proxy": "http://gate/"}, {"relay": "http://relay.test"}, "gate:80"),
        ({"all_proxy": "HTTP://a:b@[fd00::1]:8080"}, {}, "[fd00::1]:8080"),
        ({"https_proxy": "gate:1", "NO_PROXY": "x, .test"}, {}, None),
        ({"https_proxy": "gate:1"}, {"address": "localhost:8443"}, None),
        ({"https_proxy": "gate:1"}, {"proxy": " OFF "}, None),
        ({"https_proxy": "gate:1", "no_proxy": "*"}, {"proxy": "https://own"}, "own:443"),
    ],
)
def test_the_proxy_is_our_own_setting_or_else_the_usual_one(monkeypatch, variables, fields, proxy):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert str(route(**fields)).partition(" through the proxy ")[2] == (proxy or "")


@pytest.mark.parametrize(
    ("fields", "complaint"),
    [
        ({"proxy": "socks5://ada:sesame@gate:1080"}, "SOCKS is not supported"),
        ({"proxy": "http://ada:sesame"}, "P2P_RELAY_PROXY is not an HTTP proxy's URL"),
        ({"proxy": "http://ada:sesame@gate:99999"}, "not an HTTP proxy's URL"),
        ({"proxy": "http://ada:sesame@gate", "relay": None}, "IROH_RELAY names none"),
        ({"address": "8443"}, "Give HOST:PORT"),
        ({"address": "a\r\nb:1"}, "Give HOST:PORT"),
        ({"ca": "/no/such.pem"}, "No such file"),
        ({"ca": __file__}, "no PEM certificate"),
        ({"relay": "https://a..b"}, "not a host name"),
    ],
)
def test_a_bad_setting_is_named_and_its_password_is_not(fields, complaint):
    with pytest.raises(LinkError, match=complaint) as caught:
        route(**fields)
    assert "sesame" not in str(caught.value)


def test_settings_do_not_show_the_password(monkeypatch, tmp_path):
    (tmp_path / "bad.yaml").write_text("relay_proxy: [http://ada:sesame@gate]")
    with pytest.raises(P2PError, match=r"relay_proxy in .* is not valid"):
        load_settings({}, str(tmp_path / "bad.yaml"))
    monkeypatch.setenv("P2P_RELAY_PROXY", "http://ada:sesame@gate")
    settings = load_settings({"iroh_relay": URL})
    options = settings.link_options
    assert "sesame" in Route.of(options).proxy
    assert (
        "sesame" not in f"{settings!r} {settings.model_dump_json()} {options} {Route.of(options)!r}"
    )


def test_a_proxy_may_speak_tls_and_its_password_need_not_be_escaped(here):
    way = route(proxy=f"https://{LOGIN}@localhost:{here.tls_proxy}", ca=here.ca)
    assert asyncio.run(way.probe()) is None


def test_each_barred_way_has_its_own_cause_and_fix(here):
    admitted = f"{LOGIN}@{here.proxy}"
    for way, complaint in (
        (route(proxy=here.proxy), "wants a user name and password. Set P2P_RELAY_PROXY"),
        (route(proxy=f"ada:sesame@{here.proxy}"), "refuses the user name and password"),
        (route(f"{URL}:8443", proxy=admitted), r"HTTP 403\). Many proxies allow port 443 alone"),
        (route(proxy=admitted), "not trusted .* Set P2P_RELAY_CA"),
        (route(f"https://{here.address}", ca=here.ca), "mismatch.* P2P_RELAY_ADDRESS"),
        (route("https://localhost", address=here.address, ca=here.ca), "/ping gives HTTP 404"),
        (route(f"http://{here.address}"), "cannot reach .* scheme and port"),
        (route(address="127.0.0.1:1"), "connection refused. Start whatever forwards it"),
        (route(proxy="ada:sesame@127.0.0.1:1"), "the proxy 127.0.0.1:1: connection refused"),
    ):
        with pytest.raises(LinkError, match=complaint) as caught:
            asyncio.run(way.probe())
        assert "sesame" not in str(caught.value) and "Basic YWRh" not in str(caught.value)


def ask(bridge, request):
    with socket.create_connection(("127.0.0.1", int(bridge.url.strip("/").split(":")[2]))) as port:
        port.sendall(request)
        return port.makefile("rb").read()


def test_the_bridge_passes_on_only_what_a_relay_is_asked(here):
    with closing(Bridge(route(proxy=f"{LOGIN}@{here.proxy}", ca=here.ca))) as bridge:
        assert ask(bridge, b"GET /ping HTTP/1.1\r\nHost: 127.0.0.1\r\n\r\n").startswith(
            b"HTTP/1.1 200"
        )
        for other in (b"GET /admin HTTP/1.1", b"CONNECT relay.test:443 HTTP/1.1", b"\xff"):
            assert ask(bridge, other + b"\r\n\r\n") == b""
    with pytest.raises(ConnectionRefusedError):
        ask(bridge, b"")


def test_a_stage_says_once_why_its_bridge_gets_nowhere(here, start, caplog, tmp_path):
    barred = {"relay": URL, "relay_proxy": f"ada:sesame@{here.proxy}", "join_timeout_s": 1}
    assert "gave up" in start(rank=0, world_size=2, rendezvous=tmp_path, **barred).error()
    eventually(lambda: "refuses the user name" in caplog.text)
    assert caplog.text.count("refuses the user name") == 1 and "sesame" not in caplog.text
