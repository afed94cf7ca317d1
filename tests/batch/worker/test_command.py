"""Flags, job arrays and W&B."""

import json
import signal
from pathlib import Path

import pytest

from p2p.batch.worker import allocation, copies, stop
from p2p.cli.main import main
from p2p.deploy.cluster import slurm
from p2p.errors import P2PError
from tests.batch.worker.rig import numbered


def test_workers_split_a_sample_that_is_kept(rig):
    rig.write(numbered(50))
    for rank in (2, 0, 1):
        rig.batch("--rank", rank, "--num_workers", 3, "--num_samples", 10)
        assert rig.metadata(rank, 3)["rows"] in (3, 4)
    sample = (rig.out / "input_sampled.jsonl").read_text().splitlines()
    assert rig.ids() == sorted(json.loads(line)["id"] for line in sample) and len(sample) == 10
    assert (rig.out / "rank_2_results.jsonl").exists()


def test_replicas_run_all_rows_each_with_its_recorded_seed(rig):
    ids = rig.write(numbered(3))
    for rank in range(2):
        rig.server.seen = []
        rig.batch("--rank", rank, "--num-workers", 2, "--replicate")
        seed = rig.metadata(rank, 2)["seed"]
        assert sorted(body["seed"] for body in rig.server.seen) == [seed, seed + 1, seed + 2]
    assert rig.ids() == sorted(ids * 2) and seed != rig.metadata(0, 2)["seed"]


def test_the_default_folder_follows_from_the_input_and_the_model(rig, monkeypatch):
    monkeypatch.setattr(copies, "LARGE_INPUT_BYTES", 10)
    rig.write(numbered(2))
    command = ["batch", "run", "--base-url", rig.server.base_url.removesuffix("/v1")]
    for path, model in (("in.jsonl", "org/a"), (str(rig.input), "org/a"), ("in.jsonl", "else/a")):
        assert main([*command, "-i", path, "--model", model]) == 0
    folders = list(Path("outputs").glob("in-a-*"))
    assert len(folders) == 2 and len(rig.server.seen) == 4
    assert (folders[0] / "input.jsonl").readlink() == rig.input

    rig.batch("--experiment-id", "it's $a try")
    assert (rig.out / "it's $a try" / "results.jsonl").exists()


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["--rank", 2, "--num-workers", 2], "rank 2 is not among 2"),
        (["--num-workers", 2], "Give --rank"),
        (["--experiment-id", "../up"], "names one folder"),
        (["--udf", "udf.py"], "a file and a function"),
        (["--max-conections", 2], "--max-conections is no flag"),
        (["more.jsonl"], "belongs to no flag"),
        (["--base-url", "localhost:8000"], "should look like"),
        (["--base-url", "http://me:hunter2@localhost/v1"], "no password"),
        (["--server-command", "serve"], "where will the server command listen"),
        (["-i", "missing.jsonl"], "missing.jsonl"),
    ],
)
def test_bad_flags_are_refused_before_anything_is_written(rig, flags, said):
    rig.write(numbered(1))
    assert said in rig.batch(*flags, code=1)
    assert not rig.out.exists() and "hunter2" not in rig.log


@pytest.mark.parametrize(
    ("task", "first", "last", "step", "count", "workers", "place"),
    [
        (2, 0, 3, 1, 4, None, (2, 4)),
        (4, 1, 4, 1, 4, 4, (3, 4)),
        (7, 3, 7, 2, 3, None, (2, 3)),
        (3, 2, 3, 1, 2, 4, (3, 4)),
        (5, 0, 5, 1, 3, 8, (5, 8)),
        (5, 0, 5, 1, 3, None, None),
    ],
)
def test_an_arrays_task_finds_its_rank(monkeypatch, task, first, last, step, count, workers, place):
    values = {"ID": task, "MIN": first, "MAX": last, "STEP": step, "COUNT": count}
    for name, value in values.items():
        monkeypatch.setenv(f"SLURM_ARRAY_TASK_{name}", str(value))
    if place:
        assert allocation.place(None, workers) == place
    else:
        with pytest.raises(P2PError, match="Give --num-workers"):
            allocation.place(None, workers)


def test_only_a_time_limit_requeues_and_not_for_ever(rig, monkeypatch):
    requeued = []
    monkeypatch.setattr(slurm, "requeue", requeued.append)
    monkeypatch.setitem(stop.GRACE_S, signal.SIGUSR1, 0.2)
    for name, value in (("JOB_ID", "7"), ("ARRAY_JOB_ID", "7"), ("ARRAY_TASK_ID", "0")):
        monkeypatch.setenv(f"SLURM_{name}", value)
    rig.write(["quick", "[hang]"])

    def stopped_by(*numbers, code):
        rig.server.seen = []
        rig.when(lambda: "[hang]" in rig.server.prompts, *numbers)
        return rig.batch("--max-connections", 1, code=code)

    stopped_by(signal.SIGUSR1, signal.SIGTERM, code=128 + signal.SIGTERM)
    assert requeued == []
    for _ in range(2):
        stopped_by(signal.SIGUSR1, code=128 + signal.SIGUSR1)
    assert "longer --time" in stopped_by(signal.SIGUSR1, code=1)
    assert requeued == ["7_0", "7_0"]


def test_wandb_gets_figures_and_twenty_generations(rig):
    from wandb.proto.wandb_internal_pb2 import Record

    rig.write(["[status 400]", *(f"[say]<think>why {n}</think>so {n}" for n in range(24))])
    flags = ["--use_wandb", "--wandb-project", "tides", "--wandb-entity", "lab"]
    homes = {f"WANDB_{kind}_DIR": rig.folder / kind for kind in ("CACHE", "CONFIG", "DATA")}
    env = homes | {"WANDB_MODE": "offline", "WANDB_API_KEY": "k" * 40}
    rig.spawn(*flags, "--experiment-id", "trial", env=env).succeeds()

    [folder] = rig.out.glob("trial/.p2p/wandb/offline-run-*")
    [table] = (json.loads(p.read_text()) for p in folder.rglob("sample_generations*.table.json"))
    rows = [dict(zip(table["columns"], row, strict=True)) for row in table["data"]]
    assert len(rows) == 20
    assert all(row["reasoning"] == row["generation"].replace("so", "why") for row in rows)

    # After a header of 7 bytes, each record has a checksum, a length and a kind in 7 more.
    log, records = next(folder.glob("*.wandb")).read_bytes()[7:], []
    assert b"k" * 40 not in log
    while log:
        end = 7 + int.from_bytes(log[4:6], "little")
        records, log = [*records, Record.FromString(log[7:end])], log[end:]
    run = next(record.run for record in records if record.HasField("run"))
    assert (run.run_group, run.project, run.entity) == ("trial", "tides", "lab")
    logged = {i.key or i.nested_key[0]: i.value_json for r in records for i in r.history.item}
    assert float(logged["success_rate"]) == 24 / 25
    assert float(logged["throughput/completion_tokens_per_s"]) > 0
