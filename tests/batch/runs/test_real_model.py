"""A real model through `submit`, on real SLURM."""

import re

import pytest

from tests.support.serving import eventually

pytestmark = [pytest.mark.slurm, pytest.mark.slow]

CAPITALS = {"France": "Paris", "Japan": "Tokyo", "Italy": "Rome"}


def test_two_replicas_of_two_nodes_answer_every_row_across_a_requeue(slurm, project, smol):
    countries = list(CAPITALS) * 8
    made = project(
        [f"What is the capital of {country}?" for country in countries],
        model=str(smol),
        api_base_url=None,
        api_type="chat-completion",
        num_inference_servers=2,
        num_nodes_per_inference_server=2,
        cpus_per_node=4,  # a whole node
        env_vars={"OMP_NUM_THREADS": 1, "CUDA_VISIBLE_DEVICES": -1},
        engine_args={"dtype": "float32", "max-model-len": 128, "max-num-seqs": 2},
        completions_kwargs={"temperature": 0, "max_tokens": 8},
        max_connections=1,
        max_restarts=0,
    ).created()
    made.does("submit")
    requeued, other = made.parts("job")
    logs = made.run / "logs" / "client"

    def is_sending():
        assert requeued in slurm.jobs(), made.logs()
        return any("sending" in path.read_text() for path in logs.glob("part-0000-*"))

    eventually(is_sending)
    slurm.run("scancel", "--batch", "--signal=USR1", requeued)
    assert [slurm.ending(job) for job in (other, requeued)] == ["COMPLETED"] * 2, made.logs()

    rows = made.exported()
    assert [row["id"] for row in rows] == [row["id"] for row in made.rows]
    answers = {
        (country, row["response_text"]) for country, row in zip(countries, rows, strict=True)
    }
    assert len(answers) == len(CAPITALS)
    assert all(CAPITALS[country] in answer for country, answer in answers)

    first, second, other_part = map(int, re.findall(r"sending (\d+) rows", made.logs("client")))
    assert 0 < second < first == other_part == 12
    places = re.findall(r"job \d+ on (\S+)", made.logs("client"))
    nodes = slurm.run("scontrol", "show", "hostnames", f"{places[0]},{places[2]}").split()
    assert sorted(nodes) == slurm.nodes
    assert made.logs("server").count("[rank 1]") >= 3
    assert made.status()["states"] == {"done": 2}
