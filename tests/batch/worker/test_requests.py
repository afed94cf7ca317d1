"""What becomes of each row, whatever the server does."""

import json
import time
from email.utils import formatdate

import pyarrow.parquet as pq
import pytest

from p2p.batch.worker import client, sender
from p2p.data.cells import without_padding
from tests.batch.worker.rig import numbered


def test_results_are_in_openais_batch_format(rig):
    body = {"model": "other", "messages": [{"role": "user", "content": "a\u2028b 猫"}]}
    row = {"custom_id": "x", "method": "POST", "url": "/v1/chat/completions", "body": body}
    rig.input.write_text(json.dumps(row) + "\n")
    rig.input.chmod(0o600)
    rig.batch("--max_tokens", 7, "--request-values", '{"extra_body": {"top_k": 3}}')

    assert rig.server.seen == [body | {"model": "m", "max_tokens": 7, "top_k": 3}]
    [line] = map(json.loads, (rig.out / "results.jsonl").read_text().splitlines())
    assert (line["custom_id"], line["response"]["status_code"], line["error"]) == ("x", 200, None)
    assert line["response"]["body"]["choices"][0]["message"]["content"] == "echo: a\u2028b 猫"
    assert (rig.out / "input.jsonl").read_bytes() == rig.input.read_bytes()
    assert (rig.out / "input.jsonl").stat().st_mode & 0o777 == 0o600


def test_bad_rows_get_error_records_and_the_rest_complete(either):
    faults = ["[status 400]", "[status 500]", "[drop]", "[garbage]", "[flaky 3]", "[length]"]
    aborted = "[body]" + json.dumps({"choices": [{"text": "", "finish_reason": "error"}]})
    either.write([*faults, aborted, "fine"])
    with either.input.open("a") as file:
        file.write('{"id": \n{"id": "null", "messages": null}\n{"id": "row-7", "prompt": "b"}\n')
    either.batch()

    codes = [result.error and result.error["code"] for result in either.results()]
    assert codes == [
        *("http_400", "http_500", "connection_error", "bad_response", None, None, "bad_response"),
        *(None, "invalid_row", "invalid_row", "invalid_row"),
    ]
    assert "line 9" in either.results()[8].error["message"]
    assert [result.id for result in either.results()].count("row-7") == 1
    assert [either.server.prompts.count(prompt) for prompt in faults[:2]] == [1, 4]
    done = either.progress()
    assert (done.state, done.rows, done.succeeded, done.failed) == ("done", 11, 3, 8)
    assert done.cut_off == 1
    assert sum(cause.rows for cause in done.causes.values()) == 8
    assert either.metadata()["success_rate"] == pytest.approx(3 / 11, abs=1e-5)


def test_a_failed_row_keeps_the_status_and_the_body_that_the_server_gave(either):
    either.write(["[status 422]", "[garbage]", "[drop]", "fine"])
    either.batch("--max-retries", 0, "--max-connections", 1)
    own = {"message": "the stand-in refuses request 1", "type": "StandInError", "code": 422}
    said = [r.refusal and (r.refusal.status_code, r.refusal.body) for r in either.results()]
    assert said == [(422, {"error": own}), (200, "<html>"), None, None]
    if either.format == "jsonl":
        line = json.loads(either.layout().results.read_text().splitlines()[0])
        assert line["response"] == {"status_code": 422, "request_id": None, "body": {"error": own}}
        assert (line["error"]["code"], line["error"]["status_code"]) == ("http_422", 422)


def test_a_row_that_gets_429_for_ever_fails_alone(rig, monkeypatch):
    monkeypatch.setattr(sender, "QUOTA_WINDOW_S", 0.6)
    rig.write(["[busy 99999] a", "[busy 99999] b", "[status 429]", "[busy 2]", "fine"])
    rig.batch("--max-connections", 2)
    codes = [result.error and result.error["code"] for result in rig.results()]
    assert codes == ["http_429"] * 3 + [None] * 2


def test_no_row_is_blamed_for_a_quota_that_is_used_up(rig, monkeypatch):
    monkeypatch.setattr(sender, "QUOTA_WINDOW_S", 0.01)
    rig.write(numbered(4))
    rig.server.behaviour.busy_until = 30
    rig.batch("--max-connections", 1)
    assert rig.progress().succeeded == 4 and "Hello" in rig.server.prompts


def test_a_run_of_rows_that_break_a_working_server_is_no_crash(rig):
    rig.write([f"[status 500] {number}" for number in range(30)])
    assert "every row failed" in rig.batch("--max-consecutive-failures", 3, code=1)
    assert (rig.progress().state, rig.progress().failed) == ("done", 30)
    assert len(rig.progress().causes) == 1


@pytest.mark.parametrize("count", [6, 60])
def test_a_server_that_fails_everything_leaves_rows_unfinished(rig, count):
    ids = rig.write(numbered(count))
    rig.server.behaviour.fail_after = 5
    said = rig.batch("--max-connections", 4, code=1)
    assert "in a row failed (500: the stand-in failed)" in said
    assert (rig.progress().state, rig.progress().succeeded) == ("crashed", 5)
    assert rig.progress().failed == 0 and rig.progress().error in said

    rig.server.behaviour.fail_after = -1
    rig.batch()
    assert rig.ids() == ids and rig.progress().error is None


def test_a_server_that_goes_away_leaves_rows_unfinished(rig):
    rig.write(["quick", "[hang]"])
    rig.when(lambda: len(rig.server.seen) == 2 and not rig.server.stop())
    assert "in a row failed (nothing listens at" in rig.batch("--max-connections", 1, code=1)
    assert rig.ids() == ["row-0"]


def test_a_busy_server_is_waited_for_without_using_up_retries(rig):
    rig.write(["[busy 3]"])
    began = time.monotonic()
    rig.batch("--max-retries", 0)
    assert time.monotonic() - began >= 3 * 0.05
    assert rig.progress().succeeded == 1


@pytest.mark.parametrize("asked", ["1e9", formatdate(time.time() + 10**6, usegmt=True)], ids=len)
def test_a_server_that_stays_busy_is_given_up(rig, asked):
    rig.write(["[busy 9]"])
    rig.server.behaviour.retry_after = asked
    assert "busy for over 3600 s" in rig.batch(code=1)
    assert rig.results() == []


def test_only_a_request_that_the_queue_has_passed_times_out(rig):
    queued = [f"[sleep {0.25 * place}]" for place in range(1, 7)]
    rig.write([*queued, "[hang]"])
    rig.batch("--request-timeout", 1, "--max-retries", 0)
    assert [r.error and r.error["code"] for r in rig.results()] == [None] * 6 + ["timeout"]


def test_open_requests_reach_their_limit_and_no_more(rig):
    rig.write(numbered(21))
    rig.server.behaviour.delay_s = 0.1
    rig.batch("--max-connections", 7)
    assert rig.server.max_open == 7


def test_a_response_has_a_size_limit(rig, monkeypatch):
    monkeypatch.setattr(client, "MAX_RESPONSE_BYTES", 1000)
    rig.write(["long " * 300, "short"])
    rig.batch()
    assert [r.error and r.error["code"] for r in rig.results()] == ["bad_response", None]


def test_the_key_is_sent_and_kept_out_of_messages(rig, monkeypatch):
    rig.write(numbered(3))
    rig.server.behaviour.key = "the-right-key"
    monkeypatch.setenv("OPENAI_API_KEY", "the-wrong-key")
    assert "turns requests away (401" in rig.batch(code=1)
    assert "the-wrong-key" not in rig.log + rig.progress().error
    assert rig.results() == []

    monkeypatch.setenv("VLLM_API_KEY", "the-right-key")
    rig.batch()
    assert rig.progress().succeeded == 3


def test_a_server_that_is_starting_is_waited_for_but_not_for_ever(rig):
    rig.write(numbered(2))
    rig.server.behaviour.start_s = 1000
    assert "not healthy within 0.3 s" in rig.batch("--health-wait", 0.3, code=1)
    assert rig.server.seen == []

    def mend():
        rig.server.behaviour.start_s *= rig.progress().state != "starting"
        return rig.progress().state == "done"

    rig.when(mend)
    rig.batch("--model", "another, as no result binds the folder yet")
    assert rig.progress().succeeded == 2


def test_tokens_are_counted_with_and_without_reasoning(rig):
    apart = {"message": {"reasoning": "aaaa", "content": "bbbb"}}
    reported = {"completion_tokens": 10, "completion_tokens_details": {"reasoning_tokens": 7}}
    bodies = [
        {"choices": [apart], "usage": reported},
        {"choices": [apart], "usage": {"completion_tokens": 10}},
        {"choices": [{"text": None}], "usage": "odd"},
    ]
    rig.write(["[say]no reasoning here", *("[body]" + json.dumps(body) for body in bodies)])
    rig.batch()
    assert rig.metadata()["tokens"] == {
        "prompt": 3,
        "completion": 23,
        "completion_without_reasoning": 3 + 3 + 5,
        "reasoning": 12,
        "rows_estimated": 1,
    }


def test_token_ids_logprobs_calls_and_reasoning_have_fields_of_their_own(rig):
    call = {"id": "c", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    token = {"token": "a", "bytes": [97], "logprob": -0.25}
    message = {"role": "assistant", "content": "a", "reasoning": "hm", "tool_calls": [call]}
    chat = {"message": message, "logprobs": {"content": [token | {"top_logprobs": [token]}]}}
    tops = {"tokens": ["a", "b"], "top_logprobs": [None, {"b": -0.5, "c": -1.5}]}
    plain = {"text": "ab", "logprobs": tops, "prompt_token_ids": [3], "stop_reason": "."}
    choices = [each | {"index": at, "token_ids": [7, 8]} for at, each in enumerate((chat, plain))]
    body = {"choices": choices, "prompt_token_ids": [1, 2]}
    rig.format = "parquet"
    rig.write([f"[body]{json.dumps(body)}"])
    rig.batch()
    assert pq.read_table(rig.out)["extra"].to_pylist() == [None]
    assert without_padding(rig.results()[0].response) == body
