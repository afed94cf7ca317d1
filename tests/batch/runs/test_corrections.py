"""`submit` after the input has changed. Jobs are held, and their work is done in this process."""

import json

import pyarrow.parquet as pq
import pytest

pytestmark = pytest.mark.slurm


def test_submit_starts_only_the_parts_with_new_or_changed_rows(slurm, project, server):
    made = project(8, num_data_shards=4, additional_sbatch_args={"hold": True}).created()
    made.work()
    rows = [{"id": "new", "prompt": "first"}, *made.rows[:-1]]
    rows[2] = {"id": "r1", "prompt": "mended"}
    made.data.write_text("".join(json.dumps(row) + "\n" for row in rows))

    made.does("submit")
    assert made.parts() == ["queued", "queued", "done", "done"]
    assert (made.parts("rows"), made.parts("succeeded")) == ([3, 2, 2, 1], [2, 1, 2, 1])
    table = pq.read_table(made.run / "results").sort_by("index")
    assert table["id"].to_pylist() == ["r0", "r2", "r3", "r4", "r5", "r6"]
    assert table["index"].to_pylist() == [1, 3, 4, 5, 6, 7]

    server.seen = []
    made.work(0, 1)
    assert sorted(server.prompts) == ["first", "mended"]
    assert [row["response_text"] for row in made.exported()] == [
        f"echo: {row['prompt']}" for row in rows
    ]
