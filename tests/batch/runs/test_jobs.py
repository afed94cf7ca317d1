"""A run's jobs at work on real SLURM, and each way that they can end."""

import os
import re
import shlex
import sys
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


def stall(server, made, answered):
    """Submits, and returns the jobs once each has saved some rows and waits for another."""
    server.behaviour.delay_s = 0.2
    made.does("submit")
    eventually(lambda: min(made.parts("succeeded")) >= answered)
    server.behaviour.hang_after = 0
    return made.parts("job")


def free(server):
    server.behaviour.delay_s, server.behaviour.hang_after = 0, -1


def restarts(slurm, job):
    return int(re.search(r"Restarts=(\d+)", slurm.run("scontrol", "show", "job", job))[1])


def test_more_parts_than_an_array_holds_start_by_themselves_so_many_at_a_time(
    slurm, project, server
):
    prompts = ["[flaky 1] once", *(f"question {number}" for number in range(26))]
    made = project(prompts, num_data_shards=9, num_inference_servers=3, max_retries=0).created()
    made.does("submit", "--limit", 4)
    made.does("submit")
    running = []
    eventually(lambda: running.append(Counter(slurm.jobs().values())) or not running[-1])
    assert max(states["RUNNING"] for states in running) == 3
    assert (made.status()["failed"], sorted(server.prompts)) == (1, sorted(prompts))

    assert "Nothing to submit" in made.does("submit")
    assert "Submitted part 0 as" in made.does("submit", "--retry-failed")
    assert made.does("status", "--watch", 1).count("\nparts ") > 1
    assert server.prompts[len(prompts) :] == prompts[:1]
    each_id_once(made)


def test_a_job_gets_odd_text_unchanged_and_no_allocation_and_shows_no_secret(slurm, project):
    odd = """it's "a" $HOME `id` 100%j;"""
    made = project(
        ["[sleep 1] a", "b"],
        name=odd,
        job_name=odd,
        num_nodes_per_inference_server=2,
        gres_per_node="gpu:2",
        env_vars={"NOTE": odd},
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
    made = project(240, num_inference_servers=4, max_connections=1)
    # The second part's cluster allows no requeue.
    refused = made.folder / "refused"
    fault("scontrol", f'[ "$2" = "$(cat {refused})" ] && exit 1; exec "$real" "$@"')
    warned, barred, cancelled, killed = stall(server, made.created(), answered=1)
    refused.write_text(barred)
    assert made.status()["rows_per_s"] > 0
    slurm.run("scancel", "--batch", "--signal=USR1", warned, barred)
    slurm.run("scancel", cancelled)
    slurm.run("scancel", "--batch", "--signal=KILL", killed)
    free(server)

    eventually(lambda: not {cancelled, killed} & slurm.jobs().keys())
    assert made.parts()[2:] == ["stopped", "killed"]
    assert restarts(slurm, cancelled) == 0
    assert "Submitted part 2-3 as" in made.does("submit")
    slurm.wait_until_empty()
    assert (restarts(slurm, warned), restarts(slurm, barred)) == (1, 0)
    assert made.logs("client").count("part 1 of") == 2
    each_id_once(made)
    # Each job loses the request that it had open, and a killed one what it had not yet saved.
    assert len(server.seen) < 240 + 20


def test_restarts_have_a_cap_and_status_gives_the_cause(slurm, project, server):
    dying = project(
        name="dying", max_restarts=1, max_connections=1, **served_by(":", "--die-after=1")
    )
    slow = project(["[hang]"], name="slow", max_restarts=0)
    changed = project(name="changed", additional_sbatch_args={"hold": True})
    runs = (dying, slow, changed)
    for made in runs:
        made.created().does("submit")
    crashing, hanging, waiting = (made.parts("job")[0] for made in runs)
    changed.edit(model="another")
    slurm.run("scontrol", "release", waiting)
    eventually(lambda: "[hang]" in server.prompts)
    slurm.run("scancel", "--batch", "--signal=USR1", hanging)
    slurm.wait_until_empty()

    assert [made.parts() for made in runs] == [["crashed"]] * 3
    assert [restarts(slurm, job) for job in (crashing, hanging, waiting)] == [1, 0, 0]
    assert "ran out of memory" in dying.does("status")
    assert (dying.status()["succeeded"], dying.status()["failed"]) == (2, 0)
    assert "Raise time_limit" in slow.does("status")
    assert "the model changed" in changed.does("status")
    assert server.prompts == ["[hang]"]


@pytest.mark.slow
def test_a_job_that_gets_only_sigterm_at_its_time_limit_goes_on(slurm, project, server):
    made = project(60, time_limit="2", max_connections=1).created()
    [job] = stall(server, made, answered=1)
    # SLURM looks for jobs past their end every 30 s.
    slurm.run("scontrol", "update", f"JobId={job}", "EndTime=now+1")
    eventually(lambda: slurm.jobs().get(job) != "RUNNING")
    free(server)
    assert slurm.ending(job) == "TIMEOUT"
    slurm.wait_until_empty()
    each_id_once(made)
