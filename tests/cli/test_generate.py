"""What generate.py answers or refuses before it imports vLLM."""

import json
import subprocess
import sys

import pytest

from p2p.cli.generate import expected_load
from p2p.data.prompts import Request
from p2p.planning.throughput import Load
from tests.support.ranks import ROOT

HEAVY = "import sys; sys.modules.update(vllm=None, torch=None, transformers=None)"


@pytest.fixture
def p2p(tmp_path):
    def run(*words, stdin=""):
        return subprocess.run(
            [sys.executable, "-c", f"{HEAVY}; from p2p.cli.main import main; exit(main())", *words],
            input=stdin,
            capture_output=True,
            text=True,
            cwd=tmp_path,
            start_new_session=True,
        )

    return run


@pytest.mark.parametrize("command", ["generate", "shard", "selftest"])
def test_help_needs_no_vllm(p2p, command):
    assert "--model" in p2p(command, "--help").stdout


def test_a_dry_run_prints_the_requests_and_starts_nothing(p2p):
    done = p2p("generate", "--prompt_file", "-", "--chat", "--dry-run", stdin="one\ntwo\n")
    assert [json.loads(line) for line in done.stdout.splitlines()] == [
        {"id": n, "messages": [{"role": "user", "content": text}]}
        for n, text in enumerate(["one", "two"])
    ]


def test_the_documented_config_file_loads(p2p):
    config = str(ROOT / "examples" / "generate.yaml")
    assert p2p("generate", "--config", config, "--dry-run").returncode == 0


@pytest.mark.parametrize(
    ("words", "error"),
    [
        (["--prompt-file", "bad.jsonl"], 'bad.jsonl line 2: no "prompt"'),
        (["--prompt-file", "good.jsonl", "--output-file", "./good.jsonl"], "is the prompt file"),
        (["--prompt-file", "good.jsonl", "--n", "2"], "good.jsonl line 1, with the sampling flags"),
        (["--top-p", "3"], "top_p"),
        (["--rank", "2", "--world-size", "2"], "RANK is 2"),
        (["--model", "./nowhere"], "nowhere"),
        (["--stages", "31"], "30"),
        (["--layers", "1,2"], "--layers 1,2"),
        (["--stages", "2", "--steps-in-flight", "99"], "48 at most"),
        (["--stages", "2", "--engine-arg", "enable_sleep_mode=true"], "only with one stage"),
        (["--stages", "2", "-tp", "2"], "Use 1, 3 or 9"),
        (["--silence-timeout", "31"], "--silence-timeout is '31'"),
        (["--prompts", "a", "--resume"], "--output-file"),
        (["--engine-arg", "hf_token=hf_secret"], "set HF_TOKEN"),
    ],
)
def test_bad_input_is_one_error_line(p2p, tmp_path, words, error):
    good = '{"prompt": "a", "temperature": 0}\n'
    (tmp_path / "good.jsonl").write_text(good)
    (tmp_path / "bad.jsonl").write_text(good + '{"promt": "b"}\n')
    done = p2p("generate", *words)
    assert done.returncode == 1
    assert error in done.stderr.splitlines()[-1]
    assert "Traceback" not in done.stderr
    assert "hf_secret" not in done.stderr
    assert (tmp_path / "good.jsonl").read_text() == good


@pytest.mark.parametrize(
    ("flags", "own", "tokens"),
    [
        ({}, {}, 256),
        ({"max_tokens": 4}, {}, 4),
        ({"max_tokens": 4}, {"max_tokens": 9}, 9),
        ({"max_tokens": 9000}, {}, 256),
        ({"max_tokens": 9000}, {"ignore_eos": True}, 9000),
        ({"max_tokens": None}, {"min_tokens": 700}, 700),
    ],
)
def test_a_pool_is_planned_for_the_rows_that_are_left(flags, own, tokens):
    chat = [{"role": "user", "content": "x" * 600}, {"role": "assistant", "content": None}]
    rows = [Request(0, "done", None, {}, ""), Request(1, "x" * 200, None, own, "")]
    rows.append(Request(2, None, chat, own, ""))
    assert expected_load(rows, [1, 2], flags, None) == Load(2, 100, tokens)
