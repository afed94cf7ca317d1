"""Runs `p2p fleet` as users do, and looks at it as its clients do."""

import json
import os
import signal
from contextlib import suppress
from pathlib import Path

import httpx2
import psutil
import yaml
from prometheus_client.parser import text_string_to_metric_families

from p2p.deploy.fleet import overview as status
from p2p.deploy.fleet.home import Home
from tests.support.ranks import Ranks
from tests.support.serving import Server, eventually

KEY = "a-key-for-the-fleet"
FRIEND = "https://friend.test"
WITH_STAND_INS = Path(__file__).with_name("with_stand_ins.py")


def is_running(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


class Fleets(Ranks):
    """Fleets with one home folder, which also steers their stand-ins."""

    def __init__(self, folder):
        super().__init__(folder)
        self.callback(self._end_replicas)

    def write(self, file="fleet.yaml", **config):
        (self.folder / file).write_text(yaml.safe_dump({"model": "tiny"} | config))
        return self.folder / file

    def launch(self, path, key=KEY, env=None, script=WITH_STAND_INS):
        env = {"STAND_IN": self.folder, "VLLM_API_KEY": key or ""} | (env or {})
        env |= {name: os.environ[name] for name in os.environ.keys() & {"SLURM_CONF"}}
        words = ["fleet", "--config", path, "--port", 0, "--allowed-origins", FRIEND]
        return self.start(*words, script=script, env=env, cold=True)

    def serve(self, file="fleet.yaml", key=KEY, env=None, script=WITH_STAND_INS, **config):
        path = self.write(file, **config)
        home = Home.of(path, config.get("name"))
        return Fleet(self.launch(path, key, env, script), key, home)

    def touch(self, name, text=""):
        (self.folder / name).write_text(text)

    def remove(self, name):
        (self.folder / name).unlink()

    def seen(self, what, **having):
        path = self.folder / "seen"
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        wanted = (having | {"what": what}).items()
        return [each for each in map(json.loads, lines) if each.items() >= wanted]

    def started(self, replica):
        return eventually(lambda: self.seen("started", replica=replica), 60)[-1]

    def _end_replicas(self):
        """Those of a test that failed, or that killed its fleet."""
        for record in self.folder.glob("state/*/fleets/*/replicas/*/process.json"):
            with suppress(psutil.Error):
                process = psutil.Process(json.loads(record.read_text())["pid"])
                if str(record.parent) in " ".join(process.cmdline()):
                    for each in [process, *process.children(recursive=True)]:
                        each.kill()


class Fleet(Server):
    def __init__(self, process, key, home):
        super().__init__(process, key)
        self.process, self.home = process, home
        self._http = httpx2.Client(base_url=self.url, trust_env=False)

    def status(self):
        return status.read(self.home.status_file)

    def states(self):
        return {replica.name: replica.state for replica in self.status().replicas}

    def wait_until(self, condition):
        self.process.wait_until(condition)

    def wait_for(self, **states):
        self.wait_until(lambda: self.states() == states)

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self._http.get("/metrics").text)
        samples = [sample for family in families for sample in family.samples]
        [value] = [s.value for s in samples if (s.name, s.labels) == (f"p2p_fleet_{name}", labels)]
        return value

    def ask(self, prompt="hi"):
        return self.client.completions.create(model=self.model, prompt=prompt).choices[0].text

    def kill(self):
        self.process.stop()

    def stop(self):
        os.kill(self.process.process.pid, signal.SIGTERM)
        self.process.succeeds()
