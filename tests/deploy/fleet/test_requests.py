"""What a client gets from a fleet whose stand-in replicas work, fail and die."""

import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import httpx2
import openai
import pytest

from p2p.serve.refusals import MAX_BODY_BYTES
from tests.deploy.fleet.fleets import FRIEND, Fleets
from tests.support.serving import eventually


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fleet")
    with pytest.MonkeyPatch.context() as patch, Fleets(folder) as fleets:
        patch.setenv("XDG_STATE_HOME", str(folder / "state"))
        yield fleets, fleets.serve(min_replicas=2, max_replicas=2)


@pytest.fixture
def two(running):
    """A fleet with two ready replicas, which has got over any earlier test's crashes."""
    _, fleet = running
    fleet.wait_until(
        lambda: (
            not fleet.metric("crashes_in_a_row")
            and fleet.metric("replicas", state="ready") == 2
            and list(fleet.states().values()) == ["ready"] * 2
        )
    )
    return running


def holder(fleets, prompt):
    return eventually(lambda: fleets.seen("asked", prompt=prompt), 60)[0]["replica"]


def test_a_stream_passes_token_by_token_and_requests_spread_by_load(two):
    fleets, fleet = two
    streams = [fleet.stream("after spread", 2) for _ in range(6)]
    fleet.wait_until(lambda: all(stream.text for stream in streams))
    assert sorted(stream.text for stream in streams) == sorted([*fleet.states()] * 3)
    fleets.touch("spread")
    assert all(stream.wait().text.endswith(" says hi") for stream in streams)


def test_a_conversation_stays_on_its_replica_though_the_other_has_less_to_do(two):
    fleets, fleet = two
    system = {"role": "system", "content": "Answer in rhyme. " * 100}

    def chat(text):
        messages = [system, {"role": "user", "content": text}]
        raw = fleet.client.chat.completions.with_raw_response.create(
            model="tiny", messages=messages
        )
        return raw.headers["X-Replica"]

    with ThreadPoolExecutor() as threads:
        first = threads.submit(chat, "before rhyme")
        busy = holder(fleets, "before rhyme")
        assert chat("and another") == busy != fleet.ask().split()[0]
        fleets.touch("rhyme")
        assert first.result() == busy


def test_a_body_that_a_replica_would_read_is_passed_on(two):
    body = '\ufeff{"prompt": "hi", "logit_bias": {"5": -Infinity}}'.encode()
    assert "says hi" in two[1].request("POST", "/v1/completions", content=body).text


def test_strangers_and_bad_requests_are_refused_before_any_replica_sees_them(two):
    fleets, fleet = two
    before = fleets.seen("asked")
    for headers in ({}, {"Authorization": "Bearer wrong"}, {"Authorization": b"Bearer \xff"}):
        for method, path in (("GET", "/v1/models"), ("POST", "/tokenize"), ("GET", "/other")):
            assert fleet.request(method, path, headers=headers).status_code == 401
    for path, body, code, said in [
        ("/v1/completions", b"{", 400, "JSON"),
        ("/v1/completions", b"[]", 400, "must be an object"),
        ("/v1/completions", b'{"prompt": ' + b"[" * 100_000, 400, "JSON"),
        ("/v1/completions", b'{"model": "other", "prompt": "x"}', 404, "serves 'tiny'"),
        ("/v1/completions", iter([b" " * 2**20] * (MAX_BODY_BYTES // 2**20 + 1)), 413, "32 MiB"),
        ("/v1/files", b"{}", 404, "POST /v1/files"),
    ]:
        answer = fleet.request("POST", path, content=body)
        assert answer.status_code == code and said in answer.json()["error"]["message"]
    assert fleets.seen("asked") == before
    url = fleets.started(next(iter(fleet.states())))["url"]
    assert httpx2.get(f"{url}/v1/models", trust_env=False).status_code == 401


def test_only_an_allowed_site_may_call_the_fleet_or_lend_it_a_name(two):
    fleets, fleet = two

    def ask(method="POST", **headers):
        headers["Authorization"] = f"Bearer {fleet.key}"
        body = {"prompt": str(headers), "stream": True}
        return fleet.request(method, "/v1/completions", json=body, headers=headers)

    before = fleets.seen("asked")
    for method in ("POST", "OPTIONS"):
        for refused in (ask(method, Host="other.test"), ask(method, Origin="https://other.test")):
            assert refused.status_code == 403 and "--allowed-origins" in refused.text
            assert "Access-Control-Allow-Origin" not in refused.headers
    assert fleets.seen("asked") == before

    asking = {"Origin": FRIEND, "Access-Control-Request-Headers": "authorization"}
    preflight = fleet.request("OPTIONS", "/v1/completions", headers=asking)
    assert preflight.is_success
    assert preflight.headers["Access-Control-Allow-Headers"] == "authorization"
    answer, keyless = ask(Origin=FRIEND), fleet.request("GET", "/v1/models", headers=asking)
    assert "says hi" in answer.text and keyless.status_code == 401
    for each in (preflight, answer, keyless):
        assert each.headers["Access-Control-Allow-Origin"] == FRIEND
    assert "says hi" in ask(Host="friend.test").text


def test_a_stream_with_no_token_yet_gets_its_replicas_comments(two):
    fleets, fleet = two
    asked = {"json": {"prompt": "before comment", "stream": True}, "trust_env": False}
    asked["headers"] = {"Authorization": f"Bearer {fleet.key}"}
    with httpx2.stream("POST", f"{fleet.url}/v1/completions", **asked, timeout=60) as answer:
        lines = answer.iter_lines()
        assert next(lines) == ": keep-alive"
        fleets.touch("comment")
        assert "data: [DONE]" in list(lines)


def test_a_503_of_one_replica_is_tried_elsewhere_and_one_of_all_is_passed_on(two):
    _, fleet = two
    first, second = fleet.states()
    assert fleet.ask(f"busy {first}") == f"{second} says hi"
    with pytest.raises(openai.InternalServerError, match="the ring is broken") as caught:
        fleet.ask("busy everywhere")
    assert caught.value.status_code == 503


@pytest.mark.parametrize(
    ("prompt", "stream"), [("before", False), ("before", True), ("after", True)]
)
def test_a_client_that_hangs_up_ends_its_request_at_the_replica(two, prompt, stream):
    fleets, fleet = two
    hung_up, prompt = len(fleets.seen("hung up")), f"{prompt} never-{stream}"
    body = f'{{"prompt": "{prompt}", "stream": {str(stream).lower()}}}'
    with socket.create_connection(("127.0.0.1", httpx2.URL(fleet.url).port)) as client:
        head = (
            f"Host: localhost\r\nAuthorization: Bearer {fleet.key}\r\nContent-Length: {len(body)}"
        )
        client.sendall(f"POST /v1/completions HTTP/1.1\r\n{head}\r\n\r\n{body}".encode())
        holder(fleets, prompt)
    fleet.wait_until(lambda: len(fleets.seen("hung up")) == hung_up + 1)
    assert len(fleets.seen("asked", prompt=prompt)) == 1


def test_a_client_that_hangs_up_on_the_last_event_counts_as_answered(two):
    _, fleet = two
    before = fleet.metric("requests_total", outcome="answered")
    assert fleet.stream("linger", 2).whole()
    fleet.wait_until(lambda: fleet.metric("requests_total", outcome="answered") > before)


def test_an_error_of_one_replica_is_tried_elsewhere_and_one_of_all_is_passed_on(two):
    fleets, fleet = two
    first, second = fleet.states()
    assert fleet.ask(f"fail {first}") == f"{second} says hi"
    fleet.wait_until(lambda: fleet.ask().startswith(first))
    assert fleet.stream(f"fail {first}", 2).wait().text == f"{second} says hi"
    assert len(fleets.seen("asked", prompt=f"fail {first}")) == 4
    with pytest.raises(openai.InternalServerError, match="the engine is dead"):
        fleet.ask("fail everywhere")
    assert len(fleets.seen("asked", prompt="fail everywhere")) == 3


def test_a_death_costs_only_the_streams_that_had_begun_there(two):
    fleets, fleet = two
    with ThreadPoolExecutor() as threads:
        begun = [fleet.stream("after death", 2)]
        # Both must be in use again, after any error that they gave an earlier test.
        fleet.wait_until(lambda: not fleet.ask().startswith(begun[0].text))
        begun.append(fleet.stream("after death", 2))
        fleet.wait_until(lambda: all(stream.text for stream in begun))
        waiting = [fleet.stream("before death", 2) for _ in range(2)]
        fleet.wait_until(lambda: len(fleets.seen("asked", prompt="before death")) == 2)
        whole = [threads.submit(fleet.ask, "before death") for _ in range(2)]
        fleet.wait_until(lambda: len(fleets.seen("asked", prompt="before death")) == 4)
        victim = begun[0].text
        os.kill(fleets.started(victim)["pid"], signal.SIGKILL)
        error = begun[0].wait().error
        fleets.touch("death")
        texts = [each.wait().text for each in (begun[1], *waiting)] + [w.result() for w in whole]
    assert type(error) is openai.APIError and f"{victim} was lost in the middle" in error.message
    assert all(text.endswith(" says hi") and not text.startswith(victim) for text in texts)
    assert fleet.metric("requests_total", outcome="cut") == 1
    fleet.process.wait_for(f"{victim} failed: it was killed")


def test_a_broken_ring_keeps_its_streams_and_gives_up_its_other_requests(two):
    fleets, fleet = two
    begun = [fleet.stream("after break", 2) for _ in range(2)]
    fleet.wait_until(lambda: all(stream.text for stream in begun))
    waiting = fleet.stream("before break", 2)
    broken = holder(fleets, "before break")
    fleets.touch(f"broken-{broken}")
    fleet.process.wait_for(f"{broken} takes no requests: rank 1 is gone.")
    fleets.touch("break")
    assert waiting.wait().text.endswith("hi") and not waiting.text.startswith(broken)
    assert not fleet.ask().startswith(broken)
    fleets.remove(f"broken-{broken}")
    assert f"{broken} says hi" in [stream.wait().text for stream in begun]


def test_a_request_that_kills_its_replica_is_tried_three_times(two):
    fleets, fleet = two
    with pytest.raises(openai.APIStatusError, match="3 tries have failed") as caught:
        fleet.ask("poison")
    assert caught.value.status_code == 502
    assert len(fleets.seen("asked", prompt="poison")) == 3
