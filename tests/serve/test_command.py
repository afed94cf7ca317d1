"""What `p2p serve` says and refuses before it has a model."""

import socket

import httpx2
import pytest

from tests.support import checkpoints
from tests.support.ranks import Ranks
from tests.support.serving import Server, eventually


@pytest.fixture
def serve(tmp_path, smol):
    with Ranks(tmp_path) as ranks:
        yield lambda *flags, **env: ranks.start(
            "serve", "--model", smol, *flags, env=env, script=None
        )


def test_a_port_in_use_is_named(serve):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"port {port}: Address already in use" in serve("--port", port).fails()


def test_an_empty_key_is_refused(serve):
    assert "--api-key is empty" in serve("--api-key", "").fails()


@pytest.mark.parametrize("key", [None, "secret"])
def test_it_answers_503_while_it_waits_and_warns_if_open_to_all(serve, tmp_path, key):
    (tmp_path / ".env").write_text(f"VLLM_API_KEY={key or ''}\n")
    run = serve("--host", "0.0.0.0", WORLD_SIZE=2, P2P_RENDEZVOUS=tmp_path / "meeting")
    run.wait_for("waiting for rank 1")
    answer = httpx2.get("http://127.0.0.1:8000/health", trust_env=False)
    assert (answer.status_code, answer.json()["status"]) == (503, "starting")
    for foreign in ({"Host": "other.test"}, {"Origin": "https://other.test"}):
        answer = httpx2.get("http://127.0.0.1:8000/health", headers=foreign, trust_env=False)
        assert answer.status_code == 403
    assert ("anyone who can reach 0.0.0.0:8000" in run.log) == (key is None)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--apikey", "hunter2"], "unrecognized arguments: --apikey"),
        (["--lora-modules", "a=./absent"], "the adapter a: "),
    ],
)
def test_vllms_flags_that_are_misspelt_or_cannot_work_are_refused(serve, flags, words):
    run = serve("--port", 0, *flags)
    assert words in run.fails()
    assert "hunter2" not in run.log


@pytest.mark.slow
def test_one_stage_serves_and_open_streams_get_an_error_when_it_is_stopped(serve, tmp_path):
    model = checkpoints.build("llama", tmp_path / "llama")
    (too_long_for_a_socket := tmp_path / ("x" * 109)).mkdir()
    flags = ["--model", model, "--port", 0, "--drain-timeout", 0, "--max-num-seqs", 1]
    server = Server(run := serve(*flags, TMPDIR=too_long_for_a_socket))
    assert server.request("GET", "/v1/models", headers={"Host": "other.test"}).status_code == 403
    assert server.model == str(model)
    assert len(server.stream("the rain", 5).whole()) == 5
    eventually(lambda: server.status()["stages"][0]["busy_s"] > 0)

    streams = [server.stream("the rain", 500) for _ in range(20)]
    eventually(lambda: server.status()["waiting"] >= 15)
    run.process.terminate()
    assert run.process.wait(15) == 143
    assert any("The server had an error" in str(stream.wait().error) for stream in streams)
    assert all(stream.wait().error or len(stream.token_ids) == 500 for stream in streams)
    assert "Traceback" not in run.log
