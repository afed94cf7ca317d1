"""One pipeline on two SLURM clusters, 50 ms apart, that share no folder."""

import json
import shutil

import pytest

from p2p.cli.bench.network import Network
from p2p.cli.main import main
from tests.deploy.cluster.wrappers import Job
from tests.support import reference
from tests.support.ranks import EXACT
from tests.support.slurm import Cluster

TOKENS = 30
ROWS = [{"id": f"{n}", "prompt": f"the rain {n % 3}", "max_tokens": TOKENS} for n in range(14)]


@pytest.mark.slurm
@pytest.mark.slow
def test_jobs_start_apart_and_a_requeued_one_rejoins(tmp_path, model):
    made, east, west = (tmp_path / name for name in ("made", "east", "west"))
    results = east / "results.jsonl"

    def written():
        return results.read_text().split("\n")[:-1] if results.exists() else []

    with (
        Network(2, rtt_s=0.05) as network,
        Cluster("east", network.prefix(0)) as first,
        Cluster("west", network.prefix(1)) as second,
    ):
        # Only rank 2's address is known. The east site's two stages meet on its own disk.
        way = ["--relay", "off", "--address", f"2={network.address(1)}:4100"]
        assert main(["roster", "init", "--stages", "3", "--output", str(made), *way]) == 0
        for site, ranks in ((east, [0, 1]), (west, [2])):
            (site / "mine").mkdir(parents=True)
            shutil.copy(made / "roster.json", site)
            for rank in ranks:
                shutil.copy(made / f"keys/stage-{rank}.key", site / "mine")
        shutil.rmtree(made)
        (east / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS))

        both = ["--model", model("llama"), "--roster", "roster.json", "--keys", "mine"]
        rows = ["--prompt-file", "rows.jsonl", "--output-file", results, "--max-num-seqs", 2]
        leader = Job(first, east, "generate", *both, *rows, *EXACT, options=["-N", 2])
        leader.wait_for("rank 1 is waiting for rank 2")
        follower = Job(second, west, "generate", *both, "--first-rank", 2)

        leader.wait_until(written)
        second.run("scontrol", "requeue", follower.id)
        follower.wait_for("start 2")
        assert len(written()) < len(ROWS)
        assert leader.ending() == "COMPLETED", leader.log
        assert follower.ending() == "COMPLETED", follower.log

    assert leader.log.count("loading layers") == follower.log.count("loading layers") == 2
    for row, line in zip(ROWS, written(), strict=True):
        expected = reference.greedy(model("llama"), row["prompt"], TOKENS)
        assert (json.loads(line)["id"], json.loads(line)["token_ids"]) == (row["id"], expected)
