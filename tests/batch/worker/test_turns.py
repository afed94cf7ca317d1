"""A row's function may ask the model several times, and the row is saved once."""

import json
import signal
from pathlib import Path

import pytest

from p2p.batch.worker import stop, turns

UDF = ("--udf", "udf.py:f")


def function(*lines):
    body = "".join(f"    {line}\n" for line in lines)
    Path("udf.py").write_text(f"import asyncio\nasync def f(row, ask, judge=None):\n{body}")


def test_a_row_is_saved_once_with_what_its_function_returns(either):
    function(
        "import numpy",
        "chat = [{'role': 'user', 'content': '[say]<think>hm</think>' + row['prompt']}]",
        "first = await ask(chat, n=2, temperature=1)",
        "chat += [first.choices[1].message, dict(role='user', content=f'[flaky 1] {row[judge]}')]",
        "last = await ask(chat, system='Be fair.')",
        "return {'why': first.reasoning, 'verdict': last.text, 'reward': numpy.float32(0.5)}",
    )
    ids = either.write(["a", "b"])
    for _ in range(2):
        either.batch(*UDF, "--udf-kwargs", '{"judge": "id"}', "--max-tokens", 9)
    assert either.ids() == ids and len(either.server.seen) == 6
    result = either.results()[1]
    assert result.output == {"why": "hm", "verdict": "echo: [flaky 1] row-1", "reward": 0.5}
    first, last = (turn["request"] for turn in result.turns)
    assert (len(first["messages"]), first["n"], last["max_tokens"]) == (1, 2, 9)
    assert [each["content"] for each in last["messages"]][::2] == ["Be fair.", "b"]
    assert result.response["choices"][0]["message"]["content"] == result.output["verdict"]
    assert result.counts.completion_tokens == 2 + 4


@pytest.mark.parametrize(
    ("line", "code", "message"),
    [
        ("await ask('[status 400]')", "http_400", "the stand-in refuses"),
        ("async with asyncio.TaskGroup() as g: g.create_task(ask('[status 422]'))", "http_422", ""),
        ("row['nothing']", "invalid_row", "line 1: f raised KeyError: 'nothing' (udf.py line 4)"),
        ("await ask('a', temprature=1)", "invalid_row", 'Did you mean "temperature"'),
        ("await ask(5)", "invalid_row", '"messages" must be a list'),
        ("raise SystemExit", "invalid_row", "raised SystemExit"),
        ("raise asyncio.CancelledError", "invalid_row", "raised CancelledError"),
        ("return 'text'", "invalid_row", "must return a dict"),
        ("return {'a': object()}", "invalid_row", "cannot be written as JSON"),
        ("while True: await ask('a')", "invalid_row", "a row may ask 5 times"),
    ],
)
def test_a_row_fails_alone_and_keeps_the_turns_it_had(rig, monkeypatch, line, code, message):
    monkeypatch.setattr(turns, "MAX_TURNS", 5)
    function("if (await ask(row['prompt'])).text == 'echo: good': return {}", line)
    rig.write(["bad", "good"])
    rig.batch(*UDF)
    bad, good = rig.results()
    assert (bad.error["code"], good.error) == (code, None) and message in bad.error["message"]
    assert bad.turns[0]["response"]["choices"][0]["message"]["content"] == "echo: bad"


def test_a_function_may_catch_a_refusal_or_ask_nothing(either):
    function(
        "try: return {} if row['prompt'] == 'skip' else await ask(row['prompt'])",
        "except Exception as error: return {'status': error.status_code}",
    )
    either.write(["skip", "[status 400]"])
    either.batch(*UDF)
    assert [each.output for each in either.results()] == [{}, {"status": 400}]


def test_requests_at_once_keep_to_the_limit_and_get_seeds_of_their_own(rig):
    function("await asyncio.gather(*(ask('[sleep 0.02]') for _ in range(9)))", "return {}")
    rig.write(["a"])
    rig.batch(*UDF, "--max-connections", 3, "--replicate")
    assert rig.server.max_open == 3 and len({body["seed"] for body in rig.server.seen}) == 9


@pytest.mark.parametrize("cause", ["signal", "server"])
def test_a_row_cut_short_stays_unfinished_whatever_its_function_catches(rig, monkeypatch, cause):
    function(
        "answers = [await asyncio.gather(ask(text), return_exceptions=True)",
        "           for text in ('[sleep 0.3]', 'second')]",
        "return {'kinds': [type(each).__name__ for [each] in answers]}",
    )
    rig.write(["a"])
    if cause == "signal":
        monkeypatch.setitem(stop.GRACE_S, signal.SIGTERM, 2)
        rig.when(lambda: rig.server.seen, signal.SIGTERM)
    else:
        rig.server.behaviour.fail_after = 1
    rig.batch(*UDF, "--max-consecutive-failures", 1, code=143 if cause == "signal" else 1)
    assert rig.results() == []
    rig.server.behaviour.fail_after = -1
    rig.batch(*UDF)
    [line] = rig.layout().results.read_text().splitlines()
    assert json.loads(line)["output"] == {"kinds": ["Answer", "Answer"]}


@pytest.mark.parametrize(
    ("api", "part", "value"), [("completion", "text", "echo: a"), ("embedding", "embedding[0]", 1)]
)
def test_the_api_type_says_what_text_asks_for(rig, api, part, value):
    function(f"return {{'got': (await ask(row['prompt'])).{part}}}")
    rig.write(["a"])
    rig.batch(*UDF, "--api-type", api)
    assert rig.results()[0].output == {"got": value} and "messages" not in rig.server.seen[0]


def test_the_manuals_example_runs(rig):
    manual = (Path(__file__).parents[3] / "docs/data.md").read_text()
    Path("udf.py").write_text(manual.partition("```python\n")[2].partition("```")[0])
    rig.input.write_text('{"question": "Say yes."}\n{"question": "What?"}')
    rig.batch("--udf", "udf.py:solve", "--udf-kwargs", '{"tries": 2}')
    found = [(each.output["attempts"], each.output["is_right"]) for each in rig.results()]
    assert found == [(1, True), (2, False)] and len(rig.server.seen) == 6
