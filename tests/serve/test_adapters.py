"""LoRA across stages gives the tokens of the model with the adapter merged into it."""

import shutil
from types import SimpleNamespace

import openai
import pytest
from safetensors.torch import load_file, save_file

from benchmarks.derived import adapter
from tests.pipeline.test_speculation import FEW, run_jobs
from tests.support import reference
from tests.support.pools import Pool, room
from tests.support.ranks import EXACT, Ranks
from tests.support.serving import Server, eventually

PROMPTS = ["the rain in late autumn fell on stone roads and no one " * 3, "a"]
TOKENS = 40
KINDS = {
    "every": {},
    "narrow": {"rank": 3, "modules": ["q_proj", "v_proj"]},
    "late": {"rank": 24, "modules": ["layers.5.mlp.down_proj", "lm_head"]},
}


def with_adapters(base, folder):
    """The flags that name them, and each one's tokens for each prompt."""
    flags, merged = ["--lora-modules"], {"base": base}
    for seed, (name, kind) in enumerate(KINDS.items()):
        added = adapter(base, folder / name, seed, strength=0.1, **kind)
        merged[name] = shutil.copytree(base, folder / f"merged-{name}")
        weights = load_file(base / "model.safetensors")
        weights = {key: weight + added.get(key, 0) for key, weight in weights.items()}
        save_file(weights, merged[name] / "model.safetensors", metadata={"format": "pt"})
        flags.append(f"{name}={folder / name}")
    expected = {(n, p): reference.greedy(f, p, TOKENS) for n, f in merged.items() for p in PROMPTS}
    assert len(set(map(tuple, expected.values()))) == len(expected)
    return SimpleNamespace(base=base, flags=flags, expected=expected)


@pytest.fixture(scope="module")
def llama(model, tmp_path_factory):
    return with_adapters(model("llama"), tmp_path_factory.mktemp("adapters"))


def streams(server, expected):
    return {(name, prompt): server.stream(prompt, TOKENS, model=name) for name, prompt in expected}


def tokens(started):
    return {key: stream.whole() for key, stream in started.items()}


def test_requests_for_several_adapters_run_together_and_outlive_a_stage(tmp_path, llama):
    with Ranks(tmp_path) as ranks:
        shards = ranks.shard(llama.base, "--num-shards", 3)
        flags = ["--dtype", "float32", "--port", 0, "--served-model-name", "base", "--enable-lora"]
        ring = {"WORLD_SIZE": 3, "P2P_RENDEZVOUS": tmp_path / "meeting"}
        leader = ranks.start(
            "serve", shards, *flags, *llama.flags, env=ring | {"RANK": 0}, script=None
        )
        _, last = (ranks.start("--model", shards, env=ring | {"RANK": rank}) for rank in (1, 2))
        server = Server(leader)
        assert [each.id for each in server.client.models.list()] == ["base", *KINDS]
        assert tokens(streams(server, llama.expected)) == llama.expected
        with pytest.raises(openai.NotFoundError):
            server.client.completions.create(model="other", prompt="a")

        started = streams(server, llama.expected)
        eventually(lambda: any(stream.token_ids for stream in started.values()))
        last.child("worker-2").kill()
        assert tokens(started) == llama.expected
        leader.wait_for("has formed again")
        assert tokens(streams(server, llama.expected)) == llama.expected


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "stages"), [("qwen3", 2), ("llama", 1)])
def test_a_row_names_its_adapter_and_all_share_steps(tmp_path, model, kind, stages):
    made = with_adapters(model(kind), tmp_path)
    rows = [
        {"prompt": prompt, "model": str(made.base) if name == "base" else name}
        for name, prompt in made.expected
    ]
    with Ranks(tmp_path) as ranks:
        flags = ["--stages", stages, "--max-tokens", TOKENS, *EXACT, *made.flags]
        files = ranks.files([*rows, {"prompt": "a"}])
        ranks.start("--model", made.base, *flags, *files).succeeds()
        *answered, unnamed = ranks.results()
    assert [record["token_ids"] for record in answered] == list(made.expected.values())
    assert "every, narrow, late" in unnamed["error"]


@pytest.mark.slow
def test_drafts_and_preemption_change_no_token(tmp_path, llama):
    few = {"max_tokens": TOKENS, "allowed_token_ids": FEW}
    rows = [{"id": f"{n} {p}", "prompt": p, "model": n} | few for n in KINDS for p in PROMPTS]
    rows += [row | {"id": f"again {row['id']}", "prompt": f"and {row['prompt']}"} for row in rows]
    jobs = {"plain": (rows, [0]), "drafting": (rows, [1, 3]), "overlapping": (rows, [3], 0.9)}
    found = run_jobs(tmp_path, 3, {"model": llama.base, "lora_modules": llama.flags[1:]}, jobs)
    for job in ("drafting", "overlapping"):
        assert found[job]["answers"] == found["plain"]["answers"]
        assert found[job]["accepted"] > 0
    assert found["drafting"]["preemptions"] > 0


@pytest.mark.slow
def test_a_pool_hands_out_other_parts_when_its_cut_changes(tmp_path, llama):
    with Pool(tmp_path) as pool:
        pool.lead(llama.base, "--served-model-name", "base", *llama.flags, memory=room(2))
        ann = pool.join("ann", room(4))
        server = pool.server()
        assert tokens(streams(server, llama.expected)) == llama.expected
        for name in ("bob", "cat"):
            pool.join(name, room(2))
        ann.process.kill()
        pool.wait_for_stages("lead", "bob", "cat")
        assert tokens(streams(server, llama.expected)) == llama.expected
