import asyncio
import json
import socket
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from urllib.parse import urlsplit

import pytest
import uvicorn
from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse, Response, StreamingResponse
from msgspec.structs import replace
from selenium.webdriver import Keys

from p2p.protocol.status import HopStatus, RingStatus, StageStatus
from p2p.serve import page
from tests.support.browser import running_browser
from tests.support.pools import Pool, room
from tests.support.serving import Server

HOSTILE = '<img src=x onerror="document.title=1"></script><b>&amp;' + "W" * 300
ANSWER = [HOSTILE, "\n日本 ", "🙂"]
MARKDOWN = (
    """# Title
Some **bold**, *slanted* and `<code>` in snake_case_name, at 2 * 3 * 4.

1. one
   - inner
2. [safe](https://example.org) [unsafe](javascript:alert(1)) ![seen](https://example.org/a.png)

| a | b |
|---|---|
| 1 | <script>document.title = 1</script> |

```html
<img src=x>
```
"""
    + "> " * 5000
)


@dataclass
class MadeUpRing:
    """Each status is one second after the last, with 10 steps and 120 tokens more."""

    busy: tuple = (0.3, 0.3)
    rtt_s: float = 0.001
    link_share: float = 0.1
    kv_share: float = 0.25
    name: str = "node"
    lost: int | None = None
    changes: dict = field(default_factory=dict)
    second: int = 0
    is_offline: bool = False
    pool_file: object = None
    chats: list = field(default_factory=list)

    def status(self):
        self.second = now = self.second + 1
        count = len(self.busy)
        stages = [
            StageStatus(
                *(rank, 8 * rank, 8 * rank + 7, self.name, self.name, rank != self.lost),
                busy_s=busy * now,
                kv_used_bytes=int(self.kv_share * 2**30),
                kv_bytes=2**30,
                peak_bytes=2**31,
            )
            for rank, busy in enumerate(self.busy)
        ]
        hops = [
            HopStatus(
                *(rank, (rank + 1) % count, "down" if rank == self.lost else "direct"),
                rtt_s=self.rtt_s * (rank + 1),
                sent_bytes=int(1e6 * self.link_share * now / (rank + 1)),
                bytes_per_s=1e6,
            )
            for rank in range(count if count > 1 else 0)
        ]
        totals = {"steps": 10 * now, "generated_tokens": 120 * now, "request_trips": 80 * now}
        status = RingStatus(self.name, now, "ready", "", stages, hops, running=8, **totals)
        return replace(status, **self.changes)


def made_up_app():
    app = FastAPI()

    @app.get("/ring{rest:path}")
    def ring(rest):
        ring = app.state.ring
        found = page.answer(f"/ring{rest}", ring.status, ring.pool_file)
        return Response(found.body, found.status, found.headers)

    @app.middleware("http")
    async def go_offline(request, call_next):
        return JSONResponse({}, 502) if app.state.ring.is_offline else await call_next(request)

    @app.get("/v1/models")
    def models():
        return {"data": [{"id": "made-up"}]}

    @app.post("/v1/chat/completions")
    async def chat(request: Request):
        app.state.ring.chats.append(body := await request.json())
        question = body["messages"][-1]["content"]
        if question == "refuse":
            return JSONResponse({"error": {"message": HOSTILE}}, 503)

        async def stream():
            for count, text in enumerate([MARKDOWN] if question == "markdown" else ANSWER, 1):
                event = {
                    "usage": {"completion_tokens": count},
                    "choices": [{"delta": {"content": text}}],
                }
                data = f"data: {json.dumps(event, ensure_ascii=False)}\n\n".encode()
                for part in (data[:-9], data[-9:]):  # The cut falls inside the emoji.
                    yield part
                    await asyncio.sleep(0.01)
            if question != "break":
                yield "data: [DONE]\n\n"

        return StreamingResponse(stream())

    return app


@contextmanager
def behind_a_proxy(app):
    """Serves `app` under a path, where only relative URLs find it. Yields the page's URL."""
    proxy = FastAPI()
    proxy.mount("/proxy", app)
    server = uvicorn.Server(uvicorn.Config(proxy, log_config=None, ws="none"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}/proxy/ring"
        finally:
            server.should_exit = True
            thread.join()


@pytest.fixture(scope="module")
def browser():
    with running_browser() as browser:
        yield browser


@pytest.fixture(scope="module")
def show(browser):
    """Opens the page on a made-up ring, and returns that ring."""
    app = made_up_app()
    with behind_a_proxy(app) as url:

        def show(width=1200, **options):
            browser.get("about:blank")
            app.state.ring = MadeUpRing(**options)
            browser.emulate(width)
            browser.get(url)
            browser.wait_for("#rate", "120")
            browser.one("#clear").click()
            return app.state.ring

        yield show


@pytest.fixture(autouse=True)
def no_script_error_or_policy_violation(browser):
    yield
    assert [each for each in browser.get_log("browser") if each["source"] != "network"] == []


def ask(browser, question):
    browser.one("#question").send_keys(question + "\n")
    browser.wait_for("#log .user", question)
    browser.wait_for("#send")


def is_wider_than_the_screen(browser):
    return browser.execute_script("const e = document.body; return e.scrollWidth > e.clientWidth")


def test_the_bottleneck_is_named_and_marked(browser, show):
    ring = show(busy=(0.5,))
    browser.wait_for("#limit", "Room to spare")
    assert not browser.all("#diagram [data-tone=limit]")
    assert browser.texts("#per-trip") == ["1.5"]
    for options, verdict in [
        ({"busy": (0.4, 0.95, 0.5)}, "stage 1. It computes 95% of the time. Give it fewer"),
        ({"link_share": 0.9}, "link 0 → 1. It carries 7.2 Mbit/s of 8 Mbit/s"),
        ({"rtt_s": 0.05}, "link 1 → 0. A trip computes for 60 ms and travels for 75 ms"),
        ({"kv_share": 0.97, "changes": {"waiting": 3}}, "the KV cache of stage 0"),
    ]:
        vars(ring).update(vars(MadeUpRing(**options)))
        browser.wait_for("#limit", verdict)
        assert len(browser.all("#diagram [data-tone=limit]")) == 1


def test_sixteen_stages_with_hostile_names_stay_text_on_a_phone(browser, show):
    ring = show(width=340, busy=(0.3,) * 16, name=HOSTILE)
    assert len(browser.all("#diagram .stage")) == len(browser.all("#diagram .link")) == 16
    assert browser.texts("#model, .name > *") == [HOSTILE] * 33

    ring.lost, ring.changes = 5, {"state": "broken", "reason": HOSTILE}
    browser.wait_for("#notice", f"The ring is broken. {HOSTILE}")
    assert browser.texts("#diagram .stage[data-tone=bad] .rank") == ["5"]
    assert browser.one("#chart .outage").get_attribute("d")
    assert not browser.all("img, b")
    assert not is_wider_than_the_screen(browser)


def test_the_page_outlasts_its_server_and_follows_a_new_one(browser, show):
    ring = show(second=1000)
    ring.is_offline = True
    browser.wait_for("#notice", "does not answer")
    ring.second, ring.busy, ring.is_offline = 0, (0.1, 0.2, 0.3), False
    browser.wait_for("#diagram .stage", "10%")
    assert browser.texts("#state, #notice, #rate") == ["ready", "120"]


def test_a_chat_stays_text_keeps_its_history_and_shows_failures(browser, show):
    ring = show()
    for question in ("<b>hello", "refuse", "break"):
        ask(browser, question)
    answer = "".join(ANSWER)
    assert browser.texts("#log > :not(.rate)") == [
        *("<b>hello", answer),
        *("refuse", f"The server answered 503: {HOSTILE}"),
        *("break", answer, "The connection closed before the answer ended."),
    ]
    assert [each["content"] for each in ring.chats[-1]["messages"]] == ["<b>hello", answer, "break"]
    assert not browser.all("img, b")
    assert not is_wider_than_the_screen(browser)
    browser.one("#clear").click()
    ask(browser, "again")
    assert len(ring.chats[-1]["messages"]) == 1


def test_an_answer_is_markdown_and_the_chat_takes_lines_and_outlasts_a_reload(browser, show):
    ring = show(width=400)
    browser.one("#question").send_keys("one", Keys.SHIFT, Keys.ENTER, Keys.NULL, "two\n")
    browser.wait_for("#log .rate", "tokens/s")
    browser.wait_for("#send")
    ask(browser, "markdown")
    browser.refresh()
    browser.wait_for("#log h3", "Title")
    assert browser.texts("#log :is(strong, em, code)") == [
        "bold",
        "slanted",
        "<code>",
        "<img src=x>",
    ]
    assert browser.texts("#log ol ul, #log td:first-child") == ["inner", "1"]
    assert browser.texts("#log a") == ["safe", "seen"]
    assert not browser.all("#log :is(img, script, i)")
    assert not is_wider_than_the_screen(browser)
    ask(browser, "more")
    assert [each["content"] for each in ring.chats[-1]["messages"]][::2] == [
        "one\ntwo",
        "markdown",
        "more",
    ]


def test_a_real_pool_is_shown_from_its_start(browser, model, tmp_path):
    with Pool(tmp_path) as pool:
        flags = ["--api-key", "key", "--no-share-text", "--audit-rate", 1]
        pool.lead(model("llama"), *flags, memory=2 * room(1), script="benchmarks/eager.py")
        browser.emulate(360)
        browser.get(pool.url())
        browser.wait_for("#login")
        browser.one("#key").send_keys("key\n")
        browser.wait_for("#plan", "more memory")
        assert browser.texts("#state") == ["starting"]
        ann = pool.join("ann", room(4))
        browser.wait_for("#state", "ready")
        pool.join_as_spare("bob", room(4))
        browser.wait_for("#members", "spare")
        assert browser.texts("#members .role") == ["stage", "stage", "spare"]
        browser.wait_for("#plan", "the fastest for one request")
        assert browser.texts("#auditing") == ["Audits check 100% of requests, and have removed 0."]
        Server(pool.leader, "key").stream("The sky is", 4).whole()
        browser.wait_for("#members", "1 passed")
        ann.process.kill()
        browser.wait_for("#changes", "ann is gone")
        browser.wait_for("#changes", "the ring has formed again")
        assert not is_wider_than_the_screen(browser)
        browser.get("about:blank")


def test_in_a_browser_only_an_allowed_site_can_use_a_real_ring(server):
    script = """const [url, key, done] = arguments;
        const headers = {Authorization: `Bearer ${key}`, "Content-Type": "application/json"};
        fetch(url, {method: "POST", headers, body: '{"prompt": "a", "max_tokens": 1}'})
            .then((answer) => done(answer.status), () => done("blocked"))"""
    ours = server.url.removeprefix("http://")
    with behind_a_proxy(FastAPI()) as empty_page:
        names = f"MAP rebound.test {ours}, MAP *.test {urlsplit(empty_page).netloc}"
        with running_browser(f"--host-resolver-rules={names}") as browser:
            for site, url, outcome in [
                ("friend.test", server.url, 200),
                ("other.test", server.url, "blocked"),
                ("rebound.test", "", 403),
            ]:
                browser.get(f"http://{site}/ring")
                asked = f"{url}/v1/completions", server.key
                assert browser.execute_async_script(script, *asked) == outcome


def test_a_real_ring_asks_for_its_key_is_drawn_and_answers(browser, server):
    page = server.request("GET", "/ring", headers={})
    assert "default-src 'none'" in page.headers["content-security-policy"]
    assert server.model not in page.text
    assert "://" not in page.text

    browser.emulate(1200)
    browser.get(f"{server.url}/ring")
    browser.wait_for("#login")
    browser.one("#key").send_keys("wröng\n")
    browser.wait_for("#refused", "refused")
    assert not browser.all("#rows tr")
    browser.one("#key").send_keys(server.key + "\n")
    browser.wait_for("#state", "ready")
    first, last = browser.texts("#layers span")
    assert first.startswith("layers 0")
    assert last.endswith("29")

    browser.one("#question").send_keys("Write a long story about a lighthouse.\n")
    browser.wait_for("#log .assistant")
    browser.wait_for("#per-trip", "1")
    browser.execute_script("document.getElementById('stop').click()")
    browser.wait_for("#limit", "Idle")
    assert not browser.texts("#log .error")
    stored = "return JSON.stringify([localStorage, sessionStorage, document.cookie, location])"
    assert server.key not in browser.execute_script(stored)
    browser.refresh()
    browser.wait_for("#login")
