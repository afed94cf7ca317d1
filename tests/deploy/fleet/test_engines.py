"""The fleet with real engines, on each launcher."""

import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest

from tests.deploy.fleet.fleets import is_running
from tests.support.ranks import titled

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:deprecated")]
CLIENTS, TOKENS = 8, 48


def burst(fleets, model, kill, **config):
    """From no replica to two and back, under clients that ask again and again."""
    engine = {"dtype": "float32", "max_num_seqs": 2}
    quick = {"scale_up_after_s": 0.5, "scale_down_after_s": 2}
    fleet = fleets.serve(
        script=None, model=str(model), max_replicas=2, engine_args=engine, **quick, **config
    )
    assert fleet.health().status_code == 200 and fleet.states() == {}
    answers, cut, is_over = [], [], threading.Event()

    def keep_asking(number):
        asked = {"model": fleet.model, "prompt": "the", "max_tokens": TOKENS, "temperature": 0}
        asked |= {"stream": number % 2 == 0}
        asked |= {"extra_body": {"ignore_eos": True, "return_token_ids": True}}
        while not is_over.is_set():
            raw, tokens = fleet.client.completions.with_raw_response.create(**asked), []
            try:
                for chunk in raw.parse() if asked["stream"] else [raw.parse()]:
                    tokens += chunk.choices[0].token_ids
                answers.append((raw.headers["X-Replica"], tuple(tokens)))
            except openai.APIError as error:
                cut.append((error.message, tokens))

    with ThreadPoolExecutor(CLIENTS) as threads:
        clients = [threads.submit(keep_asking, number) for number in range(CLIENTS)]

        def wait_until(condition):
            fleet.wait_until(lambda: condition() or any(c.result() for c in clients if c.done()))

        try:
            wait_until(lambda: {name for name, _ in answers} == {"r1", "r2"})
            processes = psutil.Process().children(recursive=True)
            wait_until(lambda: any(r.name == "r2" and r.requests for r in fleet.status().replicas))
            kill(fleet, next(r.where for r in fleet.status().replicas if r.name == "r2"))
            wait_until(lambda: "r2 failed" in fleet.process.log)
            before = len(answers)
            wait_until(lambda: len(answers) >= before + CLIENTS)
        finally:
            is_over.set()
    assert [client.result() for client in clients] == [None] * CLIENTS
    [tokens] = {tokens for _, tokens in answers}
    assert len(tokens) == TOKENS
    assert all("r2 was lost" in message and begun for message, begun in cut) and len(cut) <= 2
    assert fleet.metric("retries_total") + len(cut) > 0

    fleet.wait_for()
    assert fleet.metric("requests_total", outcome="answered") == len(answers)
    fleet.stop()
    return processes


def test_two_stage_replicas_on_this_machine_outlast_the_death_of_one(fleets, model):
    others = psutil.Process().children(recursive=True)

    def kill(fleet, where):
        """First its second stage, which breaks its ring, and then rank 0."""
        leader = psutil.Process(int(where.removeprefix("pid ").partition(",")[0]))
        titled(leader.pid, "worker-1").kill()
        fleet.process.wait_for("r2 takes no requests: rank 1")
        leader.kill()

    processes = set(burst(fleets, model("llama"), kill, stages=2)) - set(others)
    assert len(processes) >= 7 and not any(is_running(each.pid) for each in processes)


@pytest.mark.slurm
def test_replicas_in_slurm_jobs_outlast_the_death_of_one(fleets, model, slurm):
    def kill(_, where):
        slurm.run("scancel", "--full", "--signal=KILL", where.split()[1].rstrip(","))

    burst(fleets, model("llama"), kill, launcher="slurm", key=None, time_limit=30)
    assert not slurm.jobs()
