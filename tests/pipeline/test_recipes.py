"""The README's commands, as typed."""

import ctypes
import json
import re
import shlex
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest

from p2p.cli.bench.isolation import CLONE_NEWNET
from p2p.cli.bench.network import Network
from tests.support import reference
from tests.support.console import Console
from tests.support.hub import serve_hub
from tests.support.ranks import EXACT, ROOT
from tests.support.relay import running_relay

ROWS = [{"prompt": prompt, "max_tokens": 16} for prompt in ("the rain in", "on stone roads")]


@contextmanager
def hub_on(network, host, folder):
    """A thread enters the host's namespace to open the Hub's socket, which then stays there."""
    serving = serve_hub(folder, network.address(host))

    def open_there():
        with Path(network.prefix(host)[1].removeprefix("--net=")).open() as namespace:
            assert ctypes.CDLL(None).setns(namespace.fileno(), CLONE_NEWNET) == 0
        return serving.__enter__()

    with ThreadPoolExecutor(1) as thread:
        hub = thread.submit(open_there).result()
    try:
        yield hub
    finally:
        serving.__exit__(None, None, None)


def assert_exact(ranks, folder, name="run"):
    expected = [reference.greedy(folder, row["prompt"], row["max_tokens"]) for row in ROWS]
    assert [record["token_ids"] for record in ranks.results(name)] == expected


def test_with_no_other_argument_two_stages_answer_a_prompt(ranks):
    run = ranks.start("--stages", 2, cold=True).succeeds()
    record = json.loads(run.printed)
    assert "sky" in record["completion"].lower()
    assert "warning" not in run.log.lower()


@pytest.mark.slow
def test_the_one_stage_recipe_samples_into_a_file(ranks, smol):
    rows = [{"messages": [{"role": "user", "content": "Name one planet."}]}, *ROWS]
    sampling = ["--temperature", 0.6, "--top-p", 0.95, "--top-k", 20]
    one_stage = {"RANK": 0, "WORLD_SIZE": 1}
    ranks.start("--model", smol, *sampling, *ranks.files(rows), env=one_stage, cold=True).succeeds()
    chat, *plain = ranks.results()
    assert chat["finish_reason"] == "stop"
    assert [record["prompt"] for record in plain] == [row["prompt"] for row in ROWS]


@pytest.mark.system
def test_the_two_machine_recipe_runs_from_uploaded_shards_50_ms_apart(ranks, model):
    """The variables come from the README. A relay on a third host stands in for n0's."""
    exports = re.findall(r"^export (RANK=.*)$", (ROOT / "README.md").read_text(), re.MULTILINE)
    assert len(exports) == 2
    with (
        Network(hosts=3, rtt_s=0.05) as network,
        hub_on(network, 2, ranks.folder / "hub") as hub,
        running_relay(network.address(2), network.prefix(2)) as relay,
    ):
        ranks.start(
            *("--model", model("qwen3"), "--num-shards", 2, "--local-dir", "shards"),
            *("--remote-dir", "user/tiny", "--private"),
            script="shard.py",
            env=hub.env(ranks.folder / "uploader"),
            prefix=network.prefix(2),
        ).succeeds()
        ring, consoles = [], [Console(), Console()]
        for rank, console in enumerate(consoles):
            home = ranks.folder / f"home-{rank}"
            variables = dict(pair.split("=") for pair in shlex.split(exports[rank], comments=True))
            variables |= hub.env(home) | {"XDG_STATE_HOME": home, "IROH_RELAY": relay}
            arguments = ["--model", f"user/tiny-{rank}.2", *EXACT, *ranks.files(ROWS)]
            prefix = [*network.prefix(rank), *console.prefix]
            ring.append(ranks.start(*arguments, env=variables, prefix=prefix))
        tickets = [console.ticket() for console in consoles]
        for console, ticket in zip(consoles, reversed(tickets), strict=True):
            console.paste(ticket)
        for rank in ring:
            assert hub.token not in rank.succeeds().log
            round_trips = re.findall(r"link .*, round trip (\d+) ms", rank.log)
            assert min(map(int, round_trips)) >= 50
    assert_exact(ranks, model("qwen3"))
    assert len({key.read_bytes() for key in ranks.folder.glob("home-*/**/*.key")}) == 2


def test_no_recipe_or_example_derives_a_key_from_a_seed():
    folders = [ROOT / name for name in ("docs", "examples", "slurm", "scripts")]
    for path in [ROOT / "README.md", *(path for each in folders for path in each.rglob("*.*"))]:
        assert not re.search(rb"(?i)iroh.seed[=: ]+[$\d]", path.read_bytes()), path


@pytest.mark.slow
def test_two_pipelines_on_one_home_each_download_only_their_own_layers(ranks, model):
    whole = model("llama")
    with serve_hub(ranks.folder / "hub") as hub:
        hub.publish("user/whole", whole)
        runs = {
            name: ranks.start(
                *("--model", "user/whole", "--stages", 2, "--layers", cut, *EXACT),
                *ranks.files(ROWS, name),
                env=hub.env(ranks.folder / "home"),
            )
            for name, cut in (("first", "2,4"), ("second", "5,1"))
        }
        for name, run in runs.items():
            run.succeeds()
            assert_exact(ranks, whole, name)
    kept = (ranks.folder / "home").rglob("*.safetensors")
    sizes = [file.stat().st_size for file in kept if file.name != "header.safetensors"]
    assert len(sizes) == 4
    assert sum(sizes) < 2.05 * (whole / "model.safetensors").stat().st_size
