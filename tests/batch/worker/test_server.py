"""A server that the worker starts."""

import json
import os
import signal
from pathlib import Path

import psutil
import pytest

from p2p.batch.worker import guard
from p2p.batch.worker.server import Server
from p2p.cli.main import main
from p2p.data.results import model
from p2p.data.results.origin import Origin
from p2p.deploy.cluster import replica
from p2p.serve import connector
from tests.batch.worker.rig import STAND_IN, numbered
from tests.support import checkpoints
from tests.support.ranks import Ranks
from tests.support.serving import eventually


def have_ended(processes):
    def is_gone(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return processes and eventually(lambda: all(map(is_gone, processes)), 30)


def test_a_server_that_dies_leaves_rows_unfinished_and_says_why(rig, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_a_secret_token")
    monkeypatch.setenv("VLLM_API_KEY", "a-secret-api-key")
    ids, log = rig.write(numbered(20)), rig.out / "server.log"
    shows = 'echo "$HF_TOKEN $VLLM_API_KEY [\\$MASTER_NODE] \\${SLURM_NODEID}"'
    once = "$(test -e once || { touch once; echo --die-after 8; })"
    dying = f"{shows}; {STAND_IN} {once} || (echo bye; exit 3)"
    said = rig.batch("--server-command", dying, "--server-log", log, "--max-connections", 1, code=1)
    assert "exit code 3: RuntimeError: the stand-in ran out of memory" in said
    assert (rig.progress().state, rig.progress().succeeded) == ("crashed", 8)
    assert rig.progress().failed == 0
    assert log.read_text().startswith("[secret] [secret] [") and "[]" not in log.read_text()

    rig.batch("--server-command", dying)
    assert rig.ids() == ids
    assert not any(
        b"secret_" in p.read_bytes() or b"secret-" in p.read_bytes()
        for p in rig.out.rglob("*")
        if p.is_file()
    )


def test_a_command_may_leave_its_server_in_the_background_on_inference_hives_port(rig):
    ids = rig.write(numbered(2))
    command = STAND_IN.replace("SERVER_PORT", "IH_PORT") + " &"
    rig.batch("--server-command", command, "--base-url", "http://localhost:${IH_PORT}/v1")
    assert rig.ids() == ids


def test_a_command_that_cannot_start_is_reported_at_once(rig):
    rig.write(numbered(1))
    said = rig.batch("--server-command", "no-such-server $SERVER_PORT", code=1)
    assert "exit code 127" in said and "no-such-server: command not found" in said


def test_no_process_of_a_server_outlives_a_killed_worker(rig):
    rig.write(["[hang]"])
    worker = rig.spawn("--server-command", f"(setsid sleep 600 &); {STAND_IN} --log seen; true")
    worker.wait_until(Path("seen").exists)
    family = psutil.Process(worker.process.pid).children(recursive=True)
    assert "sleep" in [process.name() for process in family]
    worker.stop()
    assert have_ended(family)


def test_a_signal_while_the_server_starts_stops_both(rig):
    rig.write(numbered(1))
    family = []

    def has_started():
        if Path("pid").exists() and (pid := Path("pid").read_text().strip()):
            family.append(psutil.Process(int(pid)))
        return family

    rig.when(has_started, signal.SIGUSR1)
    rig.batch("--server-command", "echo $$ > pid; sleep $SERVER_PORT", code=128 + signal.SIGUSR1)
    assert rig.progress().state == "stopped" and have_ended(family)


def test_a_neighbours_server_on_the_same_port_is_not_used(rig, monkeypatch):
    monkeypatch.setattr(guard, "GRACE_S", 0)
    rig.write(numbered(1))
    said = rig.batch("--server-command", "sleep 60", "--base-url", rig.server.base_url, code=1)
    assert "$SERVER_PORT" in said and rig.server.seen == []


def test_another_users_program_on_the_servers_port_gets_no_request(rig, monkeypatch):
    monkeypatch.setattr(Server, "wait_for_port", lambda _: None)  # it comes while ours loads
    monkeypatch.setattr(connector, "_OWNERS", {os.getuid() + 1})
    rig.write(numbered(1))
    command = ["--server-command", "sleep 60", "--base-url", rig.server.base_url]
    assert "another user's program" in rig.batch(*command, "--health-wait", 0.3, code=1)
    assert rig.server.seen == []


def test_a_program_on_the_port_of_the_workers_own_server_gets_no_request(rig, monkeypatch):
    monkeypatch.setattr(model, "of_pipeline", lambda _: Origin())
    monkeypatch.setattr(replica, "serve_command", lambda *_: ["sleep", "60"])
    monkeypatch.setattr(replica, "url", lambda _: rig.server.base_url.removesuffix("/v1"))
    rig.write(numbered(1))
    words = ["batch", "run", "-i", str(rig.input), "--model", "m", "--health-wait", "0.5"]
    assert main([*words, "--output-dir", str(rig.out)]) == 1
    assert "cannot prove" in rig.progress().error and rig.server.seen == []


@pytest.mark.slow
def test_a_worker_runs_its_own_engine(tmp_path):
    weights = checkpoints.build("llama", tmp_path / "model")
    bodies = [{"prompt": f"row {number}", "max_tokens": 4} for number in range(20)]
    bodies[3] = {"prompt": "far too long " * 300}
    bodies[4] = {"messages": [{"role": "user", "content": "hi"}], "logprobs": True}
    bodies[6] = {"prompt": "with no length", "ignore_eos": True}
    bodies[5] |= {"structured_outputs": {"choice": ["<think>abcdefg</think>yes"]}, "max_tokens": 40}
    rows = [{"custom_id": f"row-{n}", "body": body} for n, body in enumerate(bodies)]
    Path("in.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    words = ["batch", "run", "-i", "in.jsonl", "--model", weights, "-tp", 1]
    words += ["--max_model_len", 128, "--dtype", "float32", "--max-num-seqs", 8]
    with Ranks(tmp_path) as ranks:
        worker = ranks.start(*words, script=None, cold=True, env={"RANK": 1, "WORLD_SIZE": 2})
        worker.wait_for("sending 20 rows")
        family = psutil.Process(worker.process.pid).children(recursive=True)
        key = family[0].environ()["VLLM_API_KEY"]
        assert not any(key in " ".join(process.cmdline()) for process in family)
        assert key not in worker.succeeds().log and have_ended(family)
        assert "interrupted" not in worker.log

    [folder] = Path("outputs").iterdir()
    lines = map(json.loads, (folder / "results.jsonl").read_text().splitlines())
    by_id = {line["custom_id"]: line for line in lines}
    assert len(by_id) == 20 and [i for i, line in by_id.items() if line["error"]] == ["row-3"]
    assert by_id["row-3"]["response"]["status_code"] == 400
    assert "128" in by_id["row-3"]["error"]["message"]
    assert by_id["row-4"]["response"]["body"]["choices"][0]["logprobs"]["content"]
    assert by_id["row-6"]["response"]["body"]["usage"]["total_tokens"] == 128
    thinking = by_id["row-5"]["counts"]
    assert 0 < thinking["answer_tokens"] <= 3 < thinking["completion_tokens"]
    assert json.loads((folder / "metadata.json").read_text())["tokens"]["rows_estimated"] == 0
