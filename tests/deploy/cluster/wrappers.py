"""Submits the scripts in slurm/ as users do."""

import sys

from tests.support.ranks import ROOT
from tests.support.serving import eventually


class Job:
    def __init__(self, cluster, folder, script, *arguments, options=(), env=None):
        self._cluster, self._folder = cluster, folder
        folder.mkdir(exist_ok=True)
        if not (folder / "slurm").exists():
            (folder / "slurm").symlink_to(ROOT / "slurm")
            (folder / ".venv").symlink_to(sys.prefix)
        env = {"OMP_NUM_THREADS": 1} | (env or {})
        command = ["sbatch", "--parsable", *options, f"slurm/{script}.sbatch", *arguments]
        self.id = cluster.run(*command, env=env, cwd=folder).strip()

    @property
    def log(self):
        return "".join(path.read_text(errors="replace") for path in self._folder.glob("p2p-*.log"))

    def wait_until(self, condition):
        def is_met():
            is_queued = any(job.partition("_")[0] == self.id for job in self._cluster.jobs())
            outcome = condition()
            assert outcome or is_queued
            return outcome

        try:
            return eventually(is_met)
        except AssertionError:
            raise AssertionError(self.log) from None

    def wait_for(self, text):
        self.wait_until(lambda: text in self.log)

    def ending(self):
        state = self._cluster.ending(self.id)
        assert "Traceback" not in self.log
        return state
