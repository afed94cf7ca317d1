import json
import os
import shlex
import shutil
import signal
from pathlib import Path
from unittest import mock

import pytest
import yaml

from p2p.batch.runs.folder import Run
from p2p.cli.main import main
from tests.support.stand_in import StandIn


class Project:
    """A folder with data and a config, and the commands as its user types them."""

    def __init__(self, folder, capsys, prompts, settings):
        self.folder, self._capsys = folder, capsys
        self.config, self.data, self.run = (folder / n for n in ("c.yaml", "in.jsonl", "run"))
        folder.mkdir(parents=True)
        if isinstance(prompts, int):
            prompts = [f"question {number}" for number in range(prompts)]
        self.rows = [
            {"id": f"r{number}"} | (each if isinstance(each, dict) else {"prompt": each})
            for number, each in enumerate(prompts)
        ]
        self.data.write_text("".join(json.dumps(row) + "\n" for row in self.rows))
        self.config.write_text(yaml.safe_dump({"dataset_path": "in.jsonl"} | settings))

    def call(self, command, *words):
        place = {
            "validate": ["--config", self.config],
            "create": ["--config", self.config, "--output", self.run],
        }.get(command, ["--run-dir", self.run])
        self._capsys.readouterr()
        return main(["batch", command, *map(str, [*place, *words])]), self._capsys.readouterr()

    def does(self, *words):
        code, printed = self.call(*words)
        assert code == 0, printed.err
        return printed.out

    def refuses(self, *words):
        code, printed = self.call(*words)
        assert code == 1, printed.out
        return printed.out + printed.err

    def created(self, *words):
        self.does("create", *words)
        return self

    def edit(self, **settings):
        path = self.run / "config.yaml"
        path.write_text(yaml.safe_dump(yaml.safe_load(path.read_text()) | settings))

    def work(self, *parts):
        """What the parts' jobs would do, in this process."""
        from p2p.batch.worker.work import (
            work,
        )  # NumPy starts threads, which isolation must precede.

        run = Run.open(self.run)
        for part in parts or run.parts:
            assert work(run.job(run.config(), part)).state == "done"

    def status(self):
        return json.loads(self.does("status", "--json"))

    def parts(self, key="state"):
        return [part[key] for part in self.status()["parts"]]

    def exported(self):
        self.does("export", "--output", self.folder / "out.jsonl")
        return [json.loads(line) for line in (self.folder / "out.jsonl").read_bytes().splitlines()]

    def logs(self, kind="*"):
        return "".join(path.read_text() for path in sorted(self.run.glob(f"logs/{kind}/*")))


@pytest.fixture(autouse=True)
def _leave_no_trace(request, tmp_path):
    """Commands set variables and handlers. Without a cluster, SLURM is not installed."""
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    hidden = {} if "slurm" in request.fixturenames else {"PATH": str(tmp_path / "nothing")}
    with mock.patch.dict(os.environ, hidden):
        yield
    for number, handler in handlers.items():
        signal.signal(number, handler)


@pytest.fixture
def server():
    with StandIn() as stand_in:
        yield stand_in


@pytest.fixture
def project(tmp_path, capsys, server):
    """Makes a project that uses `server`, unless `api_base_url` says otherwise."""

    def make(prompts=6, name="project", **settings):
        defaults = {"model": "stand-in", "api_base_url": server.base_url}
        return Project(tmp_path / name, capsys, prompts, defaults | settings)

    return make


@pytest.fixture
def fault(tmp_path):
    """Puts a shell script in front of a SLURM command, which it reaches as $real."""
    folder = tmp_path / "faults"
    folder.mkdir()
    path = os.environ["PATH"]
    os.environ["PATH"] = f"{folder}:{path}"

    def inject(command, script):
        real = shlex.quote(shutil.which(command, path=path))
        (folder / command).write_text(f"#!/bin/bash\nreal={real}\n{script}\n")
        (folder / command).chmod(0o755)
        return Path(folder / command)

    return inject
