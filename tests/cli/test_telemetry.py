"""No library reports to its makers, unless the user turns that on."""

import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from unittest import mock

import pytest

from p2p import telemetry

ASK_THE_LIBRARIES = """
from p2p import telemetry
telemetry.turn_off()
import datasets.config, huggingface_hub.constants, wandb.env
from vllm.usage.usage_lib import is_usage_stats_enabled
print(
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS,
    not huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY,
    wandb.env.error_reporting_enabled(),
    is_usage_stats_enabled(),
)
"""


@pytest.fixture
def fresh(tmp_path):
    """The variables of a user who has set none."""
    kept = {name: os.environ[name] for name in ("PATH", "PYTHONPATH") if name in os.environ}
    return kept | {"HOME": str(tmp_path)}


def test_the_hub_is_asked_only_for_the_model(fresh, tmp_path):
    asked = []

    class Recorder(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append((self.path, self.headers["User-Agent"]))
            self.send_error(404)

        do_HEAD = do_GET

    with HTTPServer(("127.0.0.1", 0), Recorder) as hub:
        threading.Thread(target=hub.serve_forever, args=(0.02,), daemon=True).start()
        subprocess.run(
            [
                sys.executable,
                "-m",
                "p2p",
                "shard",
                "--model=me/m",
                "--num-shards=2",
                "--local-dir=.",
            ],
            env=fresh | {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}"},
            cwd=tmp_path,
        )
        hub.shutdown()
    assert asked and all("me/m" in path and "torch" not in agent for path, agent in asked), asked


@pytest.mark.slow
def test_each_library_obeys_the_variable_that_we_set(fresh):
    said = subprocess.check_output([sys.executable, "-c", ASK_THE_LIBRARIES], env=fresh, text=True)
    assert said.split()[-4:] == ["False"] * 4


def test_a_user_may_turn_a_report_on():
    with mock.patch.dict(os.environ, VLLM_NO_USAGE_STATS="0"):
        telemetry.turn_off()
        assert os.environ["VLLM_NO_USAGE_STATS"] == "0"
