"""`/ring`, a page that holds no data, and `/ring/status` and `/ring/pool`, from which it draws."""

import base64
import hashlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from importlib.resources import files
from pathlib import Path

import msgspec

from p2p.origins import Headers
from p2p.protocol.status import PoolStatus, RingStatus
from p2p.serve import refusals
from p2p.serve.gate import Gate
from p2p.serve.refusals import Answer

# Joined in this order into one script.
_SCRIPTS = (
    *("dom.js", "rates.js", "diagram.js", "stages.js", "chart.js", "pool.js"),
    *("markdown.js", "chat.js", "main.js"),
)
_PATHS = ("/", "/ring", "/ring/status", "/ring/pool")
_HEADERS = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}
_JSON = _HEADERS | {"Content-Type": "application/json"}


def answer(
    path: str, latest: Callable[[], RingStatus | None], pool_file: Path | None
) -> Answer | None:
    """To a GET that has passed the gate. None if it is for something else."""
    if path == "/":
        return Answer(307, b"", {"Location": "ring"})
    if path == "/ring":
        html, policy = _page()
        headers = {"Content-Type": "text/html; charset=utf-8", "Content-Security-Policy": policy}
        return Answer(200, html.encode(), _HEADERS | headers)
    if path == "/ring/status" and (status := latest()):
        return Answer(200, msgspec.json.encode(status), _JSON)
    return Answer(200, _pool(pool_file), _JSON) if path == "/ring/pool" else None


def while_starting(
    gate: Gate,
    pool_file: Path | None,
    method: str,
    path: str,
    headers: Headers,
    address: Sequence[object],
) -> Answer:
    if method == "GET" and path in _PATHS:
        refusal = gate.answer(method, path, headers, address)
        if found := refusal or answer(path, lambda: None, pool_file):
            return found
    pool = msgspec.json.decode(_pool(pool_file), type=PoolStatus | None)
    lack = f" {pool.reason}" if pool and pool.state == "waiting" and gate.has_key(headers) else ""
    return refusals.error(503, f"the server is starting.{lack.rstrip()}", status="starting")


def _pool(path: Path | None) -> bytes:
    with suppress(OSError):
        return path.read_bytes() if path else b"null"
    return b"null"


@cache
def _page() -> tuple[str, str]:
    """The page, and a policy under which only its own script runs and no text becomes markup."""
    style = _read("page.css")
    script = "\n".join(map(_read, _SCRIPTS))
    html = _read("page.html").replace("/* style */", style).replace("/* script */", script)
    policy = (
        f"default-src 'none'; script-src {_source(script)}; style-src {_source(style)}; "
        "connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; "
        "frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'"
    )
    return html, policy


def _read(name: str) -> str:
    return (files("p2p.serve") / "static" / name).read_text(encoding="utf-8")


def _source(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
