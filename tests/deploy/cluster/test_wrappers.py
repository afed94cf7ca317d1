import json
import re
import shlex
import subprocess
import sys

import openai
import pytest

from tests.deploy.cluster.wrappers import Job
from tests.support import reference, stand_in
from tests.support.pools import Pool, room

pytestmark = pytest.mark.slurm


def test_a_model_is_cut_on_a_compute_node(slurm, tmp_path, model):
    folder, target = tmp_path / "a b $c", "it's $HOME"
    arguments = ["--model", model("llama"), "--num-shards", 2, "--local-dir", target]
    job = Job(slurm, folder, "shard", *arguments)
    assert job.ending() == "COMPLETED", job.log
    assert job.log.startswith(f"job {job.id}, start 1, on n1\n")
    assert "node n1: 4 CPUs, GPUs none" in job.log
    assert sorted(path.name for path in (folder / target).iterdir()) == ["shard_0", "shard_1"]


def test_a_mistake_at_one_rank_ends_the_job_with_its_cause(slurm, tmp_path, model):
    arguments = ["--model", model("llama"), "--prompt-file", "absent.jsonl"]
    job = Job(slurm, tmp_path, "generate", *arguments, options=["-N", 2, "--gpus-per-node=2"])
    assert job.ending() == "FAILED"
    assert "the input absent.jsonl does not exist" in job.log
    assert "node n1: 4 CPUs, GPUs 0,1" in job.log and "node n2: 4 CPUs, GPUs 0,1" in job.log
    assert not list(tmp_path.glob(".p2p-*"))


def test_an_arrays_tasks_split_the_rows_and_one_near_its_time_limit_requeues(slurm, tmp_path):
    ids = [f"row-{number}" for number in range(40)]
    rows = [{"id": name, "prompt": name} for name in ids]
    (tmp_path / "it's $in.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    server = shlex.join([sys.executable, stand_in.__file__, "--delay-s", "0.15"])
    arguments = ["--input", "it's $in.jsonl", "--model", "m", "--max_connections", 1]
    arguments += ["--server-command", f"{server} --port $SERVER_PORT"]
    job = Job(slurm, tmp_path, "batch", *arguments, options=["--array=0-1"])

    def answered(rank):
        files = tmp_path.glob(f"outputs/*/rank_{rank}_results.jsonl")
        lines = [line for file in files for line in file.read_text().split("\n")[:-1]]
        return [json.loads(line)["custom_id"] for line in lines]

    job.wait_until(lambda: answered(1))
    slurm.run("scancel", "--batch", "--signal=USR1", f"{job.id}_1")
    slurm.wait_until_empty()
    assert job.log.count("start 2") == job.log.count("resuming") == 1, job.log
    assert len(answered(0)) == 20 and sorted(answered(0) + answered(1)) == sorted(ids)


def test_a_jobs_nodes_join_a_pool_and_hand_over_when_it_is_cancelled(slurm, tmp_path, model):
    with Pool(tmp_path) as pool:
        leader = pool.lead(model("llama"))
        arguments = ["--invite-file", pool.invitation, "--memory", room(3)]
        job = Job(slurm, tmp_path, "join", *arguments, options=["-N", 2], env=pool.machine("node"))
        job.wait_until(lambda: pool.cut() == {"node": 3, "node-2": 3})
        pool.join("home", room(6))
        leader.wait_until(lambda: pool.member("home").get("devices"))
        slurm.run("scancel", job.id)
        assert job.ending() == "CANCELLED"
        pool.wait_for_stages("home")
        assert "node has left" in leader.log


@pytest.mark.slow
def test_a_server_on_two_nodes_says_how_to_reach_it(slurm, tmp_path, model):
    env = {"VLLM_API_KEY": "a-secret-key", "RANK": 5}
    arguments = ["--model", model("llama"), "--dtype", "float32", "--port", 0]
    job = Job(slurm, tmp_path, "serve", *arguments, options=["-N", 2], env=env)
    job.wait_for("curl ")
    assert "healthy on node n1" in job.log and "[rank 1]" in job.log
    port, place = re.search(r"ssh -N -L (\d+):(\S+) root@\S+\n", job.log).groups()
    assert place == f"localhost:{port}"

    curl = re.search(r"curl .*", job.log)[0]
    printed = subprocess.check_output(["sh", "-c", curl], env={"VLLM_API_KEY": "a-secret-key"})
    assert json.loads(printed)["usage"]["completion_tokens"] > 0
    client = openai.OpenAI(base_url=f"http://{place}/v1", api_key="a-secret-key")
    request = {"prompt": "the rain", "max_tokens": 8, "temperature": 0}
    answer = client.completions.create(
        model=str(model("llama")), **request, extra_body={"return_token_ids": True}
    )
    assert answer.choices[0].token_ids == reference.greedy(model("llama"), "the rain", 8)

    assert "a-secret-key" not in job.log + slurm.run("ps", "-eww", "-o", "args")
    slurm.run("scancel", job.id)
    assert job.ending() == "CANCELLED"
    assert f"serve --model {model('llama')}" not in slurm.run("ps", "-eww", "-o", "args")
