"""Runs a whole ring on the fake GPU, as `--stages` does, and reports what each stage saw."""

import multiprocessing
import pickle
import tempfile
import traceback
from dataclasses import dataclass, field
from pathlib import Path

# One server imports vLLM, and every ring is forked from it.
_processes = multiprocessing.get_context("forkserver")
_processes.set_forkserver_preload(["tests.engine.preload"])
_TIMEOUT_S = 170


@dataclass
class Ring:
    model: Path
    split: tuple[int, ...]
    cache: Path  # vLLM's cache folder, the same for every stage
    options: dict  # given to every rank
    own_options: dict = field(default_factory=dict)  # by rank
    prompts: tuple[str, ...] = ()
    max_tokens: int = 3
    one_gpu: bool = False
    overlaps: bool = False

    def run(self):
        """A report from each stage, in rank order."""
        with tempfile.TemporaryDirectory() as name:
            child = _processes.Process(target=_lead, args=(self, Path(name)))
            child.start()
            child.join(_TIMEOUT_S)
            child.kill()
            if (failure := Path(name, "failure")).exists() or child.exitcode != 0:
                raise StageFailed(failure.read_text() if failure.exists() else "it did not end")
            names = [*map(str, range(len(self.split))), "leader"]
            *reports, leader = (pickle.loads(Path(name, each).read_bytes()) for each in names)
        return [reports[0] | leader, *reports[1:]]


class StageFailed(Exception):
    pass


def _lead(ring, folder):
    try:
        from tests.engine import stage_process

        stage_process.run(ring, folder)
    except BaseException:
        (folder / "failure").write_text(traceback.format_exc())
