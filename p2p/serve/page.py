"""`/ring`, a page that holds no data, and `/ring/status`, from which it draws."""

import base64
import hashlib
from collections.abc import Callable
from importlib.resources import files

import msgspec
from fastapi import APIRouter, Response
from fastapi.responses import HTMLResponse

from p2p.protocol.status import RingStatus

# Joined in this order into one script.
_SCRIPTS = ("dom.js", "rates.js", "diagram.js", "stages.js", "chart.js", "chat.js", "main.js")
_HEADERS = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}


def router(latest: Callable[[], RingStatus]) -> APIRouter:
    routes = APIRouter(include_in_schema=False)
    html, policy = _page()

    @routes.get("/ring")
    async def page() -> Response:
        return HTMLResponse(html, headers=_HEADERS | {"Content-Security-Policy": policy})

    @routes.get("/ring/status")
    async def status() -> Response:
        body = msgspec.json.encode(latest())
        return Response(body, media_type="application/json", headers=_HEADERS)

    return routes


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
