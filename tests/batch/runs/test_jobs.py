"""A run's jobs at work on real SLURM, and each way that they can end."""

import os
import re
import shlex
import sys
import time
from collections import Counter
from contextlib import suppress

import psutil
import pytest

from tests.support import stand_in
from tests.support.serving import eventually

pytestmark = pytest.mark.slurm

SECRETS = {"HF_TOKEN": "hub-s3cret-of-mine", "VLLM_API_KEY": "api-s3cret-of-mine"}


def served_by(before, *flags):
    """Settings for a stand-in on a replica's first node, after the shell line `before` on each."""
    start = shlex.join([sys.executable, stand_in.__file__, *flags]) + " --port=$SERVER_PORT"
    return {
        "inference_server_command": f"{before}; [ $SLURM_NODEID = 0 ] && exec {start}; sleep 300",
        "api_base_url": "http://127.0.0.1:$SERVER_PORT/v1",
    }


def each_id_once(made):
    assert [row["id"] for row in made.exported()] == [row["id"] for row in made.rows]
    status = made.status()
    assert set(status["states"]) == {"done"}, made.logs()
    assert status["succeeded"] == len(made.rows)


def part_way(server, made):
    """Submits, and returns the jobs once each has saved a row. The server stays slow."""
    server.behaviour.delay_s = 0.5
    made.created().does("submit")
    eventually(lambda: time.sleep(0.2) or min(made.parts("succeeded")))
    return made.parts("job")


def asked(server):
    """Without what a worker sends to learn whether the server still answers."""
    return [prompt for prompt in server.prompts if "question" in prompt]


def restarts(slurm, job):
    return int(re.search(r"Restarts=(\d+)", slurm.run("scontrol", "show", "job", job))[1])


def test_more_parts_than_an_array_holds_start_by_themselves_so_many_at_a_time(
    slurm, project, server
):
    prompts = ["[flaky 1] question", *(f"question {number}" for number in range(26))]
    made = project(prompts, num_data_shards=9, num_inference_servers=3, max_retries=0).created()
    made.does("submit", "--limit", 4)
    made.does("submit")
    running = []
    eventually(lambda: running.append(Counter(slurm.jobs().values())) or not running[-1])
    assert max(states["RUNNING"] for states in running) == 3
    assert (made.status()["failed"], sorted(asked(server))) == (1, sorted(prompts))

    assert "Nothing to submit" in made.does("submit")
    assert "Submitted part 0 as" in made.does("submit", "--retry-failed")
    assert made.does("status", "--watch", 1).count("\nparts ") > 1
    assert asked(server)[len(prompts) :] == prompts[:1]
    each_id_once(made)


def test_a_job_gets_odd_text_unchanged_and_no_allocation_and_shows_no_secret(slurm, project):
    odd = """it's "a" $HOME `id` 100%j;"""
    made = project(
        ["[sleep 1] a", "b"],
        name=odd,
        job_name=odd,
        num_nodes_per_inference_server=2,
        gres_per_node="gpu:2",
        env_vars={"NOTE": odd.replace("$", "\\$")},
        **served_by(
            'printf "%s\\n" "$NOTE" "$SLURM_JOB_NAME" "$MASTER_NODE" "$CUDA_VISIBLE_DEVICES" '
            '"$HF_HUB_OFFLINE ${#HF_TOKEN} $SLURM_MEM_PER_CPU$SLURM_CPU_BIND_OUTER" '
            "> node-\\$SLURM_NODEID"
        ),
    )
    os.environ.update(SECRETS)
    made.created()
    os.environ.update(SLURM_JOB_ID="999", SLURM_MEM_PER_CPU="999999", SLURM_CPU_BIND_OUTER="x")
    os.environ.update(SLURM_NTASKS="64", SBATCH_TIMELIMIT="x", CUDA_VISIBLE_DEVICES="7")
    os.environ.pop("HF_HUB_OFFLINE")
    made.does("submit")
    command_lines = set()

    def note_processes():
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                command_lines.add(" ".join(process.cmdline()))
        return not slurm.jobs()

    eventually(note_processes)
    each_id_once(made)
    for node in (0, 1):
        note, name, first, gpus, rest = (made.folder / f"node-{node}").read_text().splitlines()
        assert (note, gpus, rest) == (odd, "0,1", f"1 {len(SECRETS['HF_TOKEN'])} ")
        assert name.startswith(odd)
        assert first in (*slurm.nodes, "localhost")
    assert "the stand-in listens" in made.logs("server")
    assert "the stand-in listens" not in made.logs("client")
    assert any(stand_in.__file__ in line for line in command_lines)
    kept = [path.read_bytes() for path in made.run.rglob("*") if path.is_file()]
    assert b"s3cret-of-mine" not in b"".join(kept) + "".join(command_lines).encode()


def test_a_warning_requeues_a_cancel_does_not_and_all_resume(slurm, project, server, fault):
    made = project(500, num_inference_servers=5, max_connections=1)
    # Part 1's cluster allows no requeue. Part 2 is cancelled after its warning, as it stops.
    is_part = '[[ "$(tr "\\0" " " < /proc/$PPID/cmdline)" == *--part={}* ]]'.format
    fault("scontrol", f'{is_part(1)} && exit 1; exec "$real" "$@"')
    fault("squeue", f'{is_part(2)} && trap "" TERM && scancel "$4"; exec "$real" "$@"')
    warned, barred, late, cancelled, killed = part_way(server, made)
    assert made.status()["rows_per_s"] > 0
    slurm.run("scancel", "--batch", "--signal=USR1", warned, barred, late)
    slurm.run("scancel", cancelled)
    slurm.run("scancel", "--batch", "--signal=KILL", killed)
    eventually(lambda: not {barred, late, cancelled, killed} & slurm.jobs().keys())
    eventually(lambda: restarts(slurm, warned))
    server.behaviour.delay_s = 0

    assert made.parts()[2:] == ["stopped", "stopped", "killed"]
    assert restarts(slurm, late) == restarts(slurm, cancelled) == 0
    assert "Submitted part 2-4 as" in made.does("submit")
    slurm.wait_until_empty()
    assert (restarts(slurm, warned), restarts(slurm, barred)) == (1, 0)
    assert made.logs("client").count("part 1 of") == 2
    each_id_once(made)
    # Only the killed job loses anything: the request that it had open.
    assert len(asked(server)) <= 500 + 1


def test_restarts_have_a_cap_and_status_gives_the_cause(slurm, project, server):
    dying = project(
        name="dying", max_restarts=1, max_connections=1, **served_by(":", "--die-after=1")
    )
    slow = project(
        name="slow",
        max_restarts=0,
        inference_server_command="touch started; sleep 300 $SERVER_PORT",
        api_base_url=None,
    )
    changed = project(name="changed", additional_sbatch_args={"hold": True})
    runs = (dying, slow, changed)
    for made in runs:
        made.created().does("submit")
    crashing, loading, waiting = (made.parts("job")[0] for made in runs)
    changed.edit(model="another")
    slurm.run("scontrol", "release", waiting)
    eventually((slow.folder / "started").exists)
    slurm.run("scancel", "--batch", "--signal=USR1", loading)
    slurm.wait_until_empty()

    assert [made.parts() for made in runs] == [["crashed"]] * 3
    assert [restarts(slurm, job) for job in (crashing, loading, waiting)] == [1, 0, 0]
    assert "ran out of memory" in dying.does("status")
    assert "same command" not in dying.does("status")
    assert (dying.status()["succeeded"], dying.status()["failed"]) == (2, 0)
    assert "Raise time_limit" in slow.does("status")
    assert "the model changed" in changed.does("status")
    assert not server.seen


@pytest.mark.slow
def test_a_job_that_gets_only_sigterm_at_its_time_limit_goes_on(slurm, project, server):
    made = project(200, time_limit="2", max_connections=1)
    [job] = part_way(server, made)
    # SLURM looks for jobs past their end every 30 s.
    slurm.run("scontrol", "update", f"JobId={job}", "EndTime=now+1")
    assert slurm.ending(job) == "TIMEOUT"
    server.behaviour.delay_s = 0
    slurm.wait_until_empty()
    each_id_once(made)
