"""No weights are downloaded that cannot run, or that would not be used."""

import json
import shutil

import pytest

from tests.support import heads, reference
from tests.support.hub import serve_hub
from tests.support.ranks import EXACT, Ranks

HEADERS_AND_SAMPLES = 150_000

pytestmark = pytest.mark.slow


@pytest.fixture
def ranks(tmp_path):
    with Ranks(tmp_path) as ranks, serve_hub(tmp_path / "hub") as ranks.hub:
        ranks.env = ranks.hub.env(tmp_path / "home") | {"IROH_RELAY": "off"}
        yield ranks


@pytest.mark.parametrize(
    ("changes", "flags", "reason"),
    [
        ({"architectures": ["NoSuchForCausalLM"], "model_type": "other"}, [], "other"),
        ({"index_topk": 8}, ["--stages", 2], "needs a GPU, for its sparse attention"),
        ({"architectures": ["HrmTextForCausalLM"]}, ["--invite"], "on one stage only"),
    ],
)
def test_a_model_that_cannot_run_is_refused_first(ranks, model, changes, flags, reason):
    folder = shutil.copytree(model("llama"), ranks.folder / "changed")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))
    ranks.hub.publish("me/model", folder)
    assert reason in ranks.start("--model", "me/model", *flags, env=ranks.env).fails()
    assert ranks.hub.bytes_served < HEADERS_AND_SAMPLES


@pytest.mark.parametrize("flags", [["--speculate", "off"], []])
def test_the_mtp_head_is_downloaded_only_if_rank_0_may_draft_by_it(ranks, flags):
    folder = heads.build_with_mtp(ranks.folder / "whole")
    ranks.hub.publish("me/model", folder)
    ring = ranks.env | {"WORLD_SIZE": 2, "P2P_RENDEZVOUS": ranks.folder / "meeting"}
    first = [*flags, *EXACT, *ranks.files([{"prompt": "a", "max_tokens": 8}])]
    started = [
        ranks.start("--model", "me/model", *own, env=ring | {"RANK": rank})
        for rank, own in enumerate([first, []])
    ]
    for rank in started:
        rank.succeeds()
    assert ranks.results()[0]["token_ids"] == reference.greedy(folder, "a", 8)
    kept = [path.read_text() for path in (ranks.folder / "home").rglob("p2p_shard.json")]
    assert len(kept) == 2
    assert any("mtp" in manifest for manifest in kept) == (not flags)
