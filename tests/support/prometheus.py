"""A real Prometheus, on the configuration that ships, pointed at one server."""

import shutil
import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx2
import yaml

MONITORING = Path(__file__).parents[2] / "monitoring"


@contextmanager
def running_prometheus(folder, target):
    """Yields a function from a query to its series, as (labels, value) pairs."""
    program = shutil.which("prometheus")
    assert program, "the `prometheus` program is missing: apt install prometheus"
    config = yaml.safe_load((MONITORING / "prometheus.yml").read_text())
    config["global"]["scrape_interval"] = "500ms"
    config["scrape_configs"][0]["static_configs"][0]["targets"] = [target]
    (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    command = [
        program,
        f"--config.file={folder / 'prometheus.yml'}",
        f"--storage.tsdb.path={folder / 'data'}",
        f"--web.listen-address={address}",
        # By default the first scrape waits for five seconds.
        "--scrape.discovery-reload-interval=100ms",
        "--log.level=warn",
    ]

    def query(expression):
        answer = client.get("/api/v1/query", params={"query": expression}).json()
        assert answer["status"] == "success", (expression, answer)
        return [(each["metric"], float(each["value"][1])) for each in answer["data"]["result"]]

    client = httpx2.Client(base_url=f"http://{address}", trust_env=False, timeout=30)
    with client, subprocess.Popen(command) as process:
        try:
            deadline = time.monotonic() + 60
            while True:
                with suppress(httpx2.TransportError):
                    if client.get("/-/ready").is_success and query("up == 1"):
                        break
                assert process.poll() is None, "Prometheus has stopped"
                assert time.monotonic() < deadline, f"Prometheus has not scraped {target}"
                time.sleep(0.1)
            yield query
        finally:
            process.kill()
