"""What version 1 of each format holds still opens, and resumes.

Commit 1bf31c2 wrote the files in `v1/`, in /srv/example on a host called `example`, from a tiny
random model and the tests' stand-in servers. Never write them again with later code. The keys
protect nothing.
"""

import json
import shutil
import signal
import socket
from pathlib import Path

import pytest

from p2p.batch.job import Job
from p2p.batch.runs import fixed
from p2p.batch.runs.folder import Run
from p2p.batch.worker.part import Part
from p2p.batch.worker.work import work
from p2p.cli.main import main
from p2p.data.results import parts
from p2p.data.results.layout import Layout
from p2p.data.results.ledger import Ledger
from p2p.data.rows import Rows
from p2p.data.spec import Data
from p2p.errors import P2PError
from p2p.shards.locate import locate
from p2p.transport.rendezvous import Rendezvous
from tests.deploy.fleet.fleets import Fleets
from tests.support.ranks import Ranks
from tests.support.stand_in import StandIn

IDS = [f"r{number}" for number in range(6)]


@pytest.fixture
def stored(tmp_path, monkeypatch):
    folder = shutil.copytree(Path(__file__).with_name("v1"), tmp_path / "stored")
    for path in [*folder.glob("run*/run.json"), *folder.glob("run*/results/.run")]:
        path.write_text(path.read_text().replace("/srv/example", str(folder)))
    for key in folder.rglob("*.key"):
        key.chmod(0o600)  # Git keeps no such mode.
    monkeypatch.chdir(folder)
    monkeypatch.setenv("XDG_STATE_HOME", str(folder / "state"))
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    yield folder
    for number, handler in handlers.items():
        signal.signal(number, handler)


def lines(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def test_shards_are_whole(stored):
    for rank in range(2):
        source = locate("shards", rank, 2)
        names = source.prepare(source.split).tensors
        assert (source.kind, source.index) == ("shard", rank)
        assert f"model.layers.{rank}.mlp.up_proj.weight" in names


def test_a_killed_generate_resumes_on_its_shards_with_its_roster_and_keys(stored):
    before = (stored / "killed.jsonl").read_bytes()
    source = ["--model", "shards", "--dtype", "float32", "--roster", "roster/roster.json"]
    own = ["--prompt-file", "rows.jsonl", "--output-file", "killed.jsonl", "--resume"]
    own += ["--temperature", 0, "--max-tokens", 6]
    with Ranks(stored) as ranks:
        last = ranks.start(*source, env={"RANK": 1})
        first = ranks.start(*source, *own, env={"RANK": 0})
        assert "3 of 6 prompts are already answered" in first.succeeds().log
        last.succeeds()
        refused = ranks.start(*source, *own, "--temperature", 1, env={"RANK": 0}).fails()
    assert "--temperature (from 0 to 1) changed" in refused
    assert (stored / "killed.jsonl").read_bytes().startswith(before)
    resumed = lines(stored / "killed.jsonl")
    assert [bool(line.pop("origin", None)) for line in resumed] == [0, 0, 1, 0, 1, 1]
    assert resumed == lines(stored / "finished.jsonl")


@pytest.mark.parametrize(("folder", "length"), [("batch-jsonl", None), ("new", -1)])
def test_plain_completions_keep_the_length_that_a_folder_began_with(stored, folder, length):
    Path("plain.jsonl").write_text('{"prompt": "Hi"}')
    job = Job(Data("plain.jsonl", "m", server="own"), stored / folder)
    part = Part(job, Ledger(Rows(job.data), Layout(stored / "other", "jsonl", 0, 1)), lock=None)
    assert [row.body.get("max_tokens") for row in part.requests()] == [length]


def test_a_stages_own_key_gives_the_same_id(stored, capsys, monkeypatch):
    monkeypatch.setattr(socket, "gethostname", lambda: "example")
    assert main(["id", "--only", "id", "--iroh-relay", "off"]) == 0
    known = "e7ff4b8f5ba1bea55f08504c7912520b8f1fd0a221a22b16147d63294c7c99d4"
    assert capsys.readouterr().out.strip() == known


def test_a_rendezvous_record_is_read(stored):
    folder = stored / "rendezvous"
    written = json.loads((folder / "rank-1.json").read_text())["peer"]
    meeting = Rendezvous(folder, 0)
    peer = meeting._read(folder / "rank-1.json", 1)
    assert (peer.id, list(peer.addresses)) == (written["id"], written["addresses"])


@pytest.mark.parametrize(("kind", "left"), [("jsonl", 3), ("parquet", 2)])
def test_a_killed_batch_resumes(stored, capsys, kind, left):
    out = stored / f"batch-{kind}"
    with StandIn() as server:
        words = ["batch", "run", "-i", "batch.jsonl", "--model", "m", "--max-tokens", "8"]
        words += ["--base-url", server.base_url, "--output-dir", str(out), "--output-format", kind]
        assert main([*words, "--temperature", "1"]) == 1
        assert "the request values changed" in capsys.readouterr().err
        assert main(words) == 0
        assert server.prompts == ["four", "five", "six"][-left:]
        assert main([*words, "--server-command", "serve --port $SERVER_PORT"]) == 1
    assert "done: 5 rows succeeded and 1 failed" in capsys.readouterr().err
    if kind == "jsonl":
        assert sorted(line["custom_id"] for line in lines(out / "results.jsonl")) == IDS
    else:
        import pyarrow.parquet as pq  # It starts threads, which the isolation must precede.

        assert sorted(pq.read_table(out)["id"].to_pylist()) == IDS


@pytest.mark.parametrize("kind", ["jsonl", "parquet"])
def test_a_batchs_rows_may_change_once_it_has_resumed(stored, capsys, kind):
    out, rows = stored / f"batch-{kind}", stored / "batch.jsonl"
    before = rows.read_text()
    first, *others = before.splitlines(keepends=True)
    mended = json.loads(first.replace("one", "mended")) | {"system": "was never sent"}
    edited = "".join(others) + json.dumps(mended)
    with StandIn() as server:
        words = ["batch", "run", "-i", "batch.jsonl", "--model", "m", "--max-tokens", "8"]
        words += ["--base-url", server.base_url, "--output-dir", str(out), "--output-format", kind]
        rows.write_text(edited)
        assert main(words) == 1
        assert "Put the input back and resume once" in capsys.readouterr().err
        for text, sent in ((before, None), (edited, ["mended"]), (before, [])):
            rows.write_text(text)
            server.seen = []
            assert main(words) == 0
            assert sent in (None, server.prompts) and "never sent" not in str(server.seen)
    results = sorted(parts.read(out, kind, 0, 1), key=lambda each: each.index)
    assert [each.id for each in results] == IDS and "echo: one" in str(results[0].response)


def test_a_run_reports_resumes_and_exports(stored, capsys):
    assert main(["batch", "status", "--run-dir", "run", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["parts"][0]["state"] == "done"
    with StandIn() as server:
        edit(stored / "run/config.yaml", "http://127.0.0.1:8123/v1", server.base_url)
        for part in range(2):
            run = Run.open(stored / "run")
            rows = fixed.unchanged_rows(run, run.config())
            assert work(run.job(run.config(), part), rows).state == "done"
    assert len(server.seen) == 3 and all(body["temperature"] == 0.5 for body in server.seen)
    assert main(["batch", "export", "--run-dir", "run", "--output", "all.jsonl"]) == 0
    exported = lines(stored / "all.jsonl")
    assert [row["id"] for row in exported] == IDS
    assert [row["response_text"] for row in exported[:3]] == ["echo: one!", None, "echo: three é!"]


def test_a_run_of_our_own_pipeline_keeps_what_it_recorded_and_gains_the_rest(stored):
    config = stored / "run-own/config.yaml"

    def resume():
        run = Run.open(stored / "run-own")
        return fixed.unchanged_rows(run, run.config()).total

    edit(config, "revision: main", "revision: other")
    with pytest.raises(P2PError, match="the server's tokenizer-revision changed"):
        resume()
    edit(config, "revision: other", "revision: main")
    assert resume() == resume() == 6
    edit(config, "float32", "bfloat16")
    with pytest.raises(P2PError, match=r"--dtype \(from float32 to bfloat16\) changed"):
        resume()


def test_a_fleet_goes_on_from_its_folder(stored):
    with Fleets(stored) as fleets:
        fleet = fleets.serve(name="stored", min_replicas=1, max_replicas=1)
        fleet.wait_for(r2="ready")
        assert fleet.ask() == "r2 says hi"
        fleet.stop()
        status = fleet.status()
    assert status.device_s > 2.4 and status.events[1].text == "r1 is ready"
