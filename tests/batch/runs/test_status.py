"""`status` with no cluster. What it shows of jobs is in the tests that run them."""

import json
import subprocess
import sys

import msgspec
import pytest

from p2p.batch.progress import Progress
from p2p.batch.runs.folder import Run

_WATCHING_FILES = """
import sys
opened = []
sys.addaudithook(lambda event, details: opened.append(details[0]) if event in EVENTS else None)
EVENTS = {"open", "os.listdir", "os.scandir", "sqlite3.connect"}
from p2p.cli.main import main
code = main(sys.argv[1:])
# The hook would not see what a native library opens, so none may be loaded.
assert not {"pyarrow", "datasets", "numpy", "torch"} & sys.modules.keys()
print(*opened, sep="\\n", file=sys.stderr)
sys.exit(code)
"""


def write(run, part, **values):
    run.progress_file(part).write_bytes(msgspec.json.encode(Progress(**values)))


def test_status_counts_failures_by_cause_and_says_that_slurm_is_absent(project):
    prompts = ["a", "[length] b", "[status 400] \x1b[2J", "[status 400] c", {"prompt": None}, "d"]
    made = project(prompts, num_data_shards=2).created()
    made.work()
    status = made.status()
    assert [status[key] for key in ("rows", "succeeded", "failed", "cut_off")] == [6, 3, 3, 1]
    assert [cause["rows"] for cause in status["causes"].values()] == [2, 1]
    assert status["states"] == {"done": 2}

    text = made.does("status", "--detailed")
    for words in ("squeue is not on the PATH", "6 of 6 (100.0%), 3 failed", "1 (33.3% of"):
        assert words in text
    assert "the stand-in refuses" in text
    assert "--retry-failed" in text
    assert "3 of 3" in made.does("status", "--shards", 1).partition("rows")[2].splitlines()[0]
    assert "no part 2" in made.refuses("status", "--shards", 2)


def test_time_and_gpu_hours_left_follow_the_pace_so_far(project):
    sizes = {"num_data_shards": 4, "num_inference_servers": 2, "num_nodes_per_inference_server": 2}
    made = project(400, gres_per_node="gpu:h100:4", **sizes).created()
    assert made.status()["seconds_left"] is None
    run = Run.open(made.run)
    write(run, 0, state="done", succeeded=100, working_s=3600, starting_s=600)
    write(run, 1, state="stopped", succeeded=50, working_s=1800, starting_s=600)
    # 250 rows at 100 an hour, and three starts of 10 minutes: 3 hours of a replica with 8 GPUs.
    status = made.status()
    assert status["seconds_left"] == pytest.approx(1.5 * 3600)
    assert status["gpu_hours_left"] == pytest.approx(24)
    assert "1 h 30 min with every replica at work, 24.0 GPU-hours" in made.does("status")


def test_status_outlasts_a_broken_config_and_a_broken_progress_file(project):
    made = project(num_data_shards=2).created()
    made.work(0)
    made.edit(tme_limit=5)
    Run.open(made.run).progress_file(1).write_text("{")
    text = made.does("status")
    assert all(words in text for words in ("3 of 6", "Did you mean time_limit?", "cannot read"))


def test_the_plot_is_drawn_before_any_work_and_after(project):
    made = project(num_data_shards=2).created()
    empty, full = made.folder / "empty.png", made.folder / "full.svg"
    made.does("status", "--plot", empty)
    write(Run.open(made.run), 0, succeeded=3, history=[(0, 0, 0), (600, 3, 90)])
    made.does("status", "--plot", full)
    assert empty.read_bytes().startswith(b"\x89PNG")
    assert "minutes since the first request" in full.read_text()
    assert ".png, .svg or .pdf" in made.refuses("status", "--plot", made.folder / "a.doc")


def test_status_on_1000_parts_opens_no_result_and_no_input(project):
    made = project(2000, num_data_shards=1000).created()
    made.work(0)
    run = Run.open(made.run)
    for part in run.parts[1:]:
        write(run, part, state="done", succeeded=2)

    command = ["batch", "status", "--run-dir", made.run, "--json"]
    done = subprocess.run(
        [sys.executable, "-c", _WATCHING_FILES, *command], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["succeeded"] == 2000
    ours = {path for path in done.stderr.splitlines() if path.startswith(str(made.folder))}
    progress = {path for path in ours if path.startswith(str(run.progress_folder))}
    assert len(progress) >= 1000
    assert ours - progress == {str(made.run / "run.json"), str(made.run / "config.yaml")}
