"""`submit` and `cancel` on real SLURM. Jobs are held, since only the queue matters here."""

import shutil
import signal
import subprocess

import pytest

from p2p.deploy.cluster.replica import P2P

pytestmark = pytest.mark.slurm


@pytest.fixture
def held(slurm, project):
    def make(parts, **settings):
        hold = {"additional_sbatch_args": {"hold": True}}
        return project(20, num_data_shards=parts, **hold, **settings).created()

    return make


def queued_parts(slurm):
    comments = slurm.run("squeue", "-h", "-o", "%k").splitlines()
    return sorted(int(comment.split(":")[2]) for comment in comments)


def submitter(made):
    command = [*P2P, "batch", "submit", "--run-dir", made.run]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True)


def test_no_part_that_is_queued_or_done_is_submitted(slurm, held):
    made = held(5)
    made.work(1)
    assert "Submitted part 0, 2 as job" in made.does("submit", "--limit", 2)
    assert made.parts() == ["queued", "done", "queued", "not started", "not started"]
    assert "Left alone: 2 queued or running, 1 done." in made.does("submit")
    assert "Nothing to submit" in made.does("submit", "--retry-failed")
    assert queued_parts(slurm) == [0, 2, 3, 4]


def test_two_submits_at_once_submit_each_part_once(slurm, held, fault):
    fault("sbatch", 'sleep 0.2; exec "$real" "$@"')
    made = held(4)
    printed = sorted(each.communicate()[0] for each in [submitter(made), submitter(made)])
    assert [text.split()[0] for text in printed] == ["Nothing", "Submitted"]
    assert queued_parts(slurm) == [0, 1, 2, 3]


def test_a_submit_killed_before_it_hears_of_its_job_leaves_no_double(slurm, held, fault):
    script = fault("sbatch", '"$real" "$@" > /dev/null; kill -KILL $PPID')
    made = held(3)
    assert submitter(made).wait() == -signal.SIGKILL
    assert queued_parts(slurm) == [0]
    script.unlink()
    made.does("submit")
    assert queued_parts(slurm) == [0, 1, 2]


def test_a_second_submit_fills_the_gaps_that_sbatch_left(slurm, held, fault):
    refusal = 'echo "sbatch: error: QOSMaxSubmitJobPerUserLimit" >&2; exit 1'
    script = fault("sbatch", f'if [ "${{@: -1}}" = --part=2 ]; then {refusal}; fi; "$real" "$@"')
    made = held(4)
    printed = made.refuses("submit")
    assert "submitted 2 of 4 parts" in printed
    assert "QOSMaxSubmitJobPerUserLimit" in printed
    script.unlink()
    made.does("submit")
    assert queued_parts(slurm) == [0, 1, 2, 3]


def test_while_squeue_fails_nothing_is_submitted_and_status_says_so(slurm, held, fault):
    made = held(2)
    made.does("submit", "--limit", 1)
    script = fault("squeue", 'echo "Socket timed out" >&2; exit 1')
    assert "nothing was submitted" in made.refuses("submit")
    assert "Socket timed out" in made.refuses("cancel")
    assert "Socket timed out" in made.does("status")
    assert made.parts() == ["unknown", "unknown"]
    script.unlink()
    assert queued_parts(slurm) == [0]


def test_cancel_stops_this_runs_jobs_only(slurm, held):
    made, copy = held(2, job_name="same"), held(2, name="copy", job_name="same")
    shutil.rmtree(copy.run)
    shutil.copytree(made.run, copy.run)
    stranger = slurm.run("sbatch", "--parsable", "--hold", "-J", "same", "--wrap", "true").strip()
    made.does("submit")
    copy.does("submit")
    assert "Cancelled 2" in made.does("cancel")
    assert set(slurm.jobs()) == {stranger, *copy.parts("job")}
    assert len(slurm.jobs()) == 3
    assert "no jobs" in made.does("cancel")


def test_new_jobs_get_edited_resources_and_fewer_replicas_need_a_cancel(slurm, held):
    made = held(4, num_inference_servers=2, time_limit="10")
    made.does("submit", "--limit", 2)
    made.edit(num_inference_servers=1, time_limit="20", gres_per_node="gpu:2")
    assert "Run `p2p batch cancel` first" in made.refuses("submit")
    made.does("cancel")
    made.does("submit")
    [(_name, limit, gres)] = {
        tuple(line.split()) for line in slurm.run("squeue", "-h", "-o", "%j %l %b").splitlines()
    }
    assert (limit, gres.endswith("gpu:2"), len(slurm.jobs())) == ("20:00", True, 4)
