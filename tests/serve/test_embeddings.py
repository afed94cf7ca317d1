"""Pooling models, against Transformers' vectors."""

import json
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import yaml

from tests.support import checkpoints
from tests.support.ranks import Ranks
from tests.support.serving import Server

KEY = "a-key-for-embeddings"
TEXTS = ["Rain", "The sky is blue, mostly.", "Größe 天気 🙂", "one two three " * 70]


def hidden_states(folder, text):
    import torch
    from transformers import AutoModel, AutoTokenizer

    tokens = AutoTokenizer.from_pretrained(folder)(text, return_tensors="pt")
    with torch.no_grad():
        return AutoModel.from_pretrained(folder, dtype=torch.float32)(**tokens)[0][0]


def unit(vector):
    return pytest.approx((vector / vector.norm()).tolist(), abs=2e-5)


@pytest.mark.slow
def test_a_fleet_gives_a_sentence_transformers_vectors(tmp_path, model):
    folder = model("minilm")
    config = {"model": str(folder), "min_replicas": 1, "engine_args": {"dtype": "float32"}}
    (tmp_path / "fleet.yaml").write_text(yaml.safe_dump(config))
    env = {"VLLM_API_KEY": KEY, "XDG_STATE_HOME": tmp_path}
    with Ranks(tmp_path) as ranks:
        fleet = ranks.start("fleet", "--config", "fleet.yaml", "--port", 0, env=env, script=None)
        try:
            check(Server(fleet, KEY), folder)
        finally:
            fleet.process.terminate()
            fleet.succeeds()


def check(server, folder):
    def embed(given, **more):
        answer = server.client.embeddings.create(model=server.model, input=given, **more)
        return [each.embedding for each in answer.data]

    expected = [unit(hidden_states(folder, text).mean(0)) for text in TEXTS]
    assert embed(TEXTS) == expected
    for bad in ([[10**6]], [[-1]], [], [[]], "word " * 300):
        with pytest.raises(openai.BadRequestError):
            embed(bad)
    with pytest.raises(openai.BadRequestError):
        embed("Rain", dimensions=7)
    with pytest.raises(openai.BadRequestError, match="generates no text"):
        server.client.completions.create(model=server.model, prompt="Rain")
    assert server.request("POST", "/v1/embeddings", headers={}, json={}).status_code == 401
    with ThreadPoolExecutor(8) as threads:
        assert [each for [each] in threads.map(embed, TEXTS * 4)] == expected * 4


@pytest.fixture(scope="module")
def decoder(tmp_path_factory):
    """A Qwen3 with no head, whose last token goes through a dense layer."""
    import torch
    from safetensors.torch import save_file
    from transformers import AutoModel

    whole, folder = tmp_path_factory.mktemp("whole"), tmp_path_factory.mktemp("embedder")
    body = AutoModel.from_pretrained(checkpoints.build("qwen3", whole))
    body.config.tie_word_embeddings = True
    body.save_pretrained(folder)
    checkpoints.save_tokenizer(folder)
    dense = {"in_features": 128, "out_features": 16, "bias": False}
    dense["activation_function"] = "torch.nn.modules.linear.Identity"
    configs = {"1_Pooling": {"pooling_mode_lasttoken": True}, "2_Dense": dense, "3_Normalize": {}}
    for name, config in configs.items():
        (folder / name).mkdir()
        (folder / name / "config.json").write_text(json.dumps(config))
    weight = torch.randn(16, 128, generator=torch.Generator().manual_seed(0))
    save_file({"linear.weight": weight}, folder / "2_Dense/model.safetensors")
    modules = [{"path": n, "type": f"sentence_transformers.models.{n[2:]}"} for n in configs]
    (folder / "modules.json").write_text(json.dumps(modules))
    return folder, weight


@pytest.mark.slow
def test_two_replicas_behind_a_worker_give_a_decoders_vectors(tmp_path, decoder):
    folder, weight = decoder
    texts = [f"{text[:400]} {number}" for number in range(3) for text in TEXTS]
    lines = [
        {"custom_id": str(number), "url": "/v1/embeddings", "body": {"input": text}}
        for number, text in enumerate(texts)
    ]
    (tmp_path / "in.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    words = ["batch", "run", "-i", "in.jsonl", "--model", folder, "--output-dir", "out", "-dp", 2]
    words += ["--dtype", "float32", "--max-num-batched-tokens", 64, "--max-num-seqs", 8]
    with Ranks(tmp_path) as ranks:
        worker = ranks.start(*words, script=None, cold=True).succeeds()
    assert "[replica 1, core" in worker.log and "[replica 2, core" in worker.log
    results = map(json.loads, (tmp_path / "out/results.jsonl").read_text().splitlines())
    assert {
        int(each["custom_id"]): each["response"]["body"]["data"][0]["embedding"] for each in results
    } == {n: unit(weight @ hidden_states(folder, text)[-1]) for n, text in enumerate(texts)}


def test_generate_says_that_an_embedder_writes_no_text(tmp_path, model):
    with Ranks(tmp_path) as ranks:
        assert "does not generate text" in ranks.start("--model", model("minilm")).fails()
