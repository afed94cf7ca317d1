"""A fleet of local stand-in replicas, from its start to its end."""

import json
import os
import signal
import socket
import subprocess

import httpx2
import openai
import pytest

from p2p.cli.main import main
from tests.deploy.fleet.fleets import KEY, WITH_STAND_INS, is_running
from tests.serve.ports import forwarding
from tests.support.prometheus import MONITORING, running_prometheus
from tests.support.serving import eventually

QUICK = {"scale_up_after_s": 0.1, "scale_down_after_s": 0.5}
TOKEN = "hf_a-token-for-the-fleet"


def shown(capsys, *words):
    assert main(["fleet", "status", *map(str, words)]) == 0
    return capsys.readouterr().out


@pytest.mark.system
def test_a_burst_takes_it_from_zero_to_two_and_back(fleets, capsys, tmp_path):
    fleets.touch("loading")
    env, more = {"HF_TOKEN": TOKEN}, {"env_vars": {"EXTRA": "a $b"}, "stages": 2}
    more |= {"engine_args": {"max_num_seqs": 3}, "max_queued": 8}
    fleet = fleets.serve(max_replicas=2, env=env, **more, **QUICK)
    with running_prometheus(tmp_path, fleet.url.removeprefix("http://")) as query:
        assert fleet.health().status_code == 200 and fleet.model == "tiny"
        assert fleet.metric("replicas_wanted") == 0 and not fleets.seen("started")

        streams = [fleet.stream("after burst", 2) for _ in range(8)]
        fleet.wait_for(r1="starting", r2="starting")
        fleet.wait_until(lambda: fleet.metric("requests_queued") == 8)
        with pytest.raises(openai.InternalServerError, match="the queue is full"):
            fleet.ask()
        fleets.remove("loading")
        fleet.wait_until(
            lambda: sorted(s.text for s in streams) == ["", "", *["r1"] * 3, *["r2"] * 3]
        )
        fleet.wait_until(lambda: [r.requests for r in fleet.status().replicas] == [3, 3])
        printed = shown(capsys, "--config", tmp_path / "fleet.yaml")
        assert "2 ready; 2 wanted" in printed and "2 queued, 6 running" in printed

        dashboard = json.loads((MONITORING / "grafana/p2p-dashboards/ring.json").read_text())
        targets = [t["expr"] for panel in dashboard["panels"] for t in panel.get("targets", ())]
        queries = [each for each in targets if "$fleet" in each]
        assert len(queries) >= 8
        for each in queries:
            each = each.replace("$fleet", fleet.url.removeprefix("http://"))
            each = each.replace("$__rate_interval", "5m")
            fleet.wait_until(lambda: query(each))  # noqa: B023

    first, second = fleets.started("r1"), fleets.started("r2")
    assert {"--stages=2", "--max-num-seqs=3"} <= set(first["flags"])
    assert first["env"].items() >= {"HF_TOKEN": TOKEN, "EXTRA": "a $b"}.items()
    assert sorted({*first["cores"], *second["cores"]}) == sorted(os.sched_getaffinity(0))
    assert len(os.sched_getaffinity(0)) == 1 or not {*first["cores"]} & {*second["cores"]}

    fleets.touch("burst")
    assert all(stream.wait().text.endswith(" says hi") for stream in streams)
    fleet.wait_for()
    assert not is_running(first["pid"]) and not is_running(second["pid"])
    assert fleet.client.models.list().data[0].max_model_len == 512
    used = fleet.metric("device_seconds_total")
    assert 0 < used < fleet.metric("always_on_device_seconds_total")
    assert [fleet.metric("events_total", kind=k) for k in ("start", "stop", "crash")] == [2, 2, 0]
    fleet.stop()
    assert fleet.status().device_s == used and ", stopped" in shown(capsys)

    written = [*(tmp_path / "state").rglob("*"), *tmp_path.glob("process-*")]
    text = "".join(path.read_text() for path in written if path.is_file()) + str(first["flags"])
    assert KEY not in text and TOKEN not in text


def test_a_full_cache_adds_a_replica_which_is_drained_before_it_stops(fleets):
    fleet = fleets.serve(max_replicas=2, **QUICK)
    fleets.touch("kv", "0.95")
    first = fleet.stream("after first", 2)
    fleet.wait_for(r1="ready", r2="ready")
    second = fleet.stream("after second", 2)
    fleet.wait_until(lambda: second.text == "r2")
    fleets.touch("kv", "0.1")
    fleet.wait_for(r1="ready", r2="draining")
    assert fleet.ask() == "r1 says hi"

    fleets.touch("kv", "0.95")
    fleet.wait_for(r1="ready", r2="ready")
    assert fleet.metric("events_total", kind="resume") == 1
    fleets.touch("kv", "0.1")
    fleet.wait_for(r1="ready", r2="draining")
    fleets.touch("second")
    assert second.wait().text == "r2 says hi"
    fleet.wait_for(r1="ready")

    fleet.process.process.send_signal(signal.SIGINT)
    fleet.wait_for(r1="draining")
    assert fleet.health().json() == {"status": "stopping"}
    fleets.touch("first")
    assert first.wait().text == "r1 says hi"
    fleet.process.succeeds()
    assert not is_running(fleets.started("r1")["pid"])


def test_it_backs_off_from_crashes_shows_their_error_and_recovers(fleets, capsys):
    fleets.touch("crash")
    fleet = fleets.serve()
    with pytest.raises(openai.InternalServerError, match=r"3 replicas in a row.*does not fit"):
        fleet.ask()
    fleet.process.wait_for("r3 failed")
    fleet.wait_until(lambda: fleet.status().crashes >= 3)
    printed = shown(capsys)
    assert "exit code 1. the model does not fit" in printed and "\x1b" not in printed
    assert "does not fit" not in fleet.health().text + fleet.request("GET", "/metrics").text
    fleets.remove("crash")
    fleet.wait_until(lambda: "ready" in fleet.states().values())
    times = {event.text.split(" for")[0].split(":")[0]: event.at for event in fleet.status().events}
    assert times["started r4"] - times["r3 failed"] > 0.99
    assert fleet.ask().endswith("says hi")
    fleet.wait_until(lambda: fleet.status().crashes == 0)


def test_no_wait_is_endless_and_a_deaf_replica_is_killed_with_its_children(fleets):
    for name in ("loading", "deaf"):
        fleets.touch(name)
    fleet = fleets.serve(hold_timeout_s=0.3, broken_timeout_s=0.3)
    with pytest.raises(openai.InternalServerError, match=r"within 0.3 s .hold_timeout_s") as caught:
        fleet.ask()
    assert caught.value.response.headers["Retry-After"]
    fleets.remove("loading")
    fleet.wait_for(r1="ready")
    stream = fleet.stream("after never", 2)
    fleet.wait_until(lambda: stream.text)
    fleets.touch("broken-r1")
    assert "r1 was lost" in stream.wait().error.message
    fleet.process.wait_for("r1 failed: it did not recover within broken_timeout_s. rank 1 is gone")

    fleet.wait_for(r2="ready")
    stream = fleet.stream("after never", 2)
    fleet.wait_until(lambda: stream.text)
    fleet.wait_until(lambda: fleet.process.process.terminate() or not stream.is_open)
    assert "r2 was lost" in stream.error.message
    fleet.process.succeeds()
    assert not any(is_running(s[key]) for s in fleets.seen("started") for key in ("pid", "child"))


def test_a_killed_fleet_adopts_its_own_replicas_and_nothing_else(fleets, capsys, tmp_path):
    config = {"min_replicas": 3, "max_replicas": 3, "key": None}
    fleet = fleets.serve(**config)
    fleet.wait_for(r1="ready", r2="ready", r3="ready")
    r1, r2 = fleets.started("r1"), fleets.started("r2")
    assert httpx2.get(f"{r1['url']}/v1/models", trust_env=False).status_code == 401
    assert main(["fleet", "--config", str(tmp_path / "fleet.yaml"), "--port", "0"]) == 1
    assert "is already running" in capsys.readouterr().err
    fleet.kill()
    assert "Start it again to adopt" in shown(capsys)

    # Another program gets r2's pid and port, and r3 turns out to have other settings.
    os.kill(r2["pid"], signal.SIGKILL)
    (fleet.home.folder("r3") / "fingerprint").write_text("other")
    eventually(lambda: not is_running(r2["pid"]))
    address = ("127.0.0.1", httpx2.URL(r2["url"]).port)
    with (
        subprocess.Popen(["cat"], stdin=subprocess.PIPE) as other,
        socket.create_server(address) as port,
    ):
        record = fleet.home.folder("r2") / "process.json"
        record.write_text(json.dumps(json.loads(record.read_text()) | {"pid": other.pid}))
        used = fleet.status().device_s
        second = fleets.launch(fleets.write("second.yaml", min_replicas=1))
        again = fleets.serve(**config)
        again.wait_for(r1="ready", r4="ready", r5="ready")
        assert again.ask() == "r1 says hi" and again.status().device_s > used
        second.wait_for("r1 is ready")
        again.stop()
        assert other.poll() is None
        port.setblocking(False)
        with pytest.raises(BlockingIOError):
            port.accept()
    running = [each for each in fleets.seen("started") if is_running(each["pid"])]
    assert [each["replica"] for each in running] == ["r1"] and running != [r1]
    assert [json.loads(line)["is_running"] for line in shown(capsys, "--json").splitlines()] == [
        False,
        True,
    ]


def test_a_batch_wakes_a_fleet_at_zero_and_loses_no_row_to_a_crash(fleets, tmp_path):
    fleets.touch("crash-r1")
    fleet = fleets.serve(max_replicas=2, **QUICK)
    rows = [{"id": number, "prompt": f"row {number}"} for number in range(50)]
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    words = ["--input", "rows.jsonl", "--model", "tiny", "--output-dir", "out"]
    words += ["--base-url", f"{fleet.url}/v1"]
    fleets.start("batch", "run", *words, script=None, env={"VLLM_API_KEY": KEY}).succeeds()
    lines = (tmp_path / "out/results.jsonl").read_text().splitlines()
    assert len(lines) == len(rows) and all("says hi" in line for line in lines)
    assert sorted(s["prompt"] for s in fleets.seen("asked")) == sorted(r["prompt"] for r in rows)


def test_while_its_only_ring_is_broken_it_says_why_and_a_batch_waits(fleets, tmp_path):
    fleet = fleets.serve(min_replicas=1)
    fleet.wait_for(r1="ready")
    fleets.touch("broken-r1")
    fleet.wait_for(r1="broken")
    (tmp_path / "rows.jsonl").write_text('{"id": 1, "prompt": "a row"}\n')
    words = ["--input", "rows.jsonl", "--model", "tiny", "--output-dir", "out"]
    words += ["--base-url", f"{fleet.url}/v1", "--max-retries", 0]
    batch = fleets.start("batch", "run", *words, script=None, env={"VLLM_API_KEY": KEY})
    with pytest.raises(openai.InternalServerError, match="r1 is broken: rank 1 is gone") as caught:
        fleet.ask()
    assert (caught.value.status_code, caught.value.response.headers["Retry-After"]) == (503, "1")
    fleet.wait_until(lambda: fleet.metric("requests_total", outcome="refused") >= 2)
    fleets.remove("broken-r1")
    batch.succeeds()
    assert "r1 says hi" in (tmp_path / "out/results.jsonl").read_text()


def test_a_replica_with_the_weights_of_before_is_not_adopted(fleets, tmp_path):
    (tmp_path / "tuned").mkdir()
    for name in ("config.json", "model.safetensors"):
        fleets.touch(f"tuned/{name}", "old")
    config = {"model": str(tmp_path / "tuned"), "min_replicas": 1}
    fleet = fleets.serve(**config)
    fleet.wait_for(r1="ready")
    fleet.kill()
    fleets.touch("tuned/model.safetensors", "new")
    assert fleets.serve(**config).ask() == "r2 says hi"
    eventually(lambda: not is_running(fleets.started("r1")["pid"]))


def test_a_stranger_on_a_dead_replicas_port_gets_neither_key_nor_prompt(fleets, tmp_path):
    dead, live = by_hand(fleets, "dead"), by_hand(fleets, "live")
    urls = [fleets.started(name)["url"] for name in ("dead", "live")]
    fleet = fleets.serve(replica_urls=urls, max_replicas=0)
    fleet.wait_for(listed1="ready", listed2="ready")
    dead.stop()
    with forwarding(httpx2.URL(urls[0]).port, httpx2.URL(urls[1]).port) as stranger:
        fleet.wait_until(lambda: "cannot prove" in fleet.status().replicas[0].note)
        assert {fleet.ask("a private matter") for _ in range(4)} == {"live says hi"}
    assert stranger.heard and live.process.poll() is None
    assert KEY.encode() not in stranger.heard and b"private" not in stranger.heard


def by_hand(fleets, name, key=KEY, model="tiny"):
    (fleets.folder / name).mkdir()
    words = [f"--model={model}", "--host=127.0.0.1", "--port=0"]
    words.append(f"--url-file={fleets.folder / name}/url")
    env = {"STAND_IN": fleets.folder, "VLLM_API_KEY": key}
    return fleets.start(*words, script=WITH_STAND_INS.with_name("stand_in.py"), env=env)


def test_listed_replicas_serve_first_and_are_left_running(fleets, tmp_path):
    listed = {
        "mine": by_hand(fleets, "mine"),
        "theirs": by_hand(fleets, "theirs", key="another key"),
        "other": by_hand(fleets, "other", model="huge"),
    }
    urls = [fleets.started(name)["url"] + "/v1/" for name in listed]
    fleet = fleets.serve(replica_urls=urls, **QUICK)
    fleet.process.wait_for("cannot prove that it is our server, with our key")
    fleet.process.wait_for("listed3 takes no requests: it serves ['huge'], not 'tiny'")
    fleet.wait_for(listed1="ready", listed2="broken", listed3="broken")
    assert fleet.ask() == "mine says hi" and fleet.metric("replicas_wanted") == 0

    fleets.touch("broken-mine")
    assert fleet.ask() == "r1 says hi"
    fleets.remove("broken-mine")
    fleet.wait_for(listed1="ready", listed2="broken", listed3="broken")
    fleet.stop()
    assert all(each.process.poll() is None for each in listed.values())
