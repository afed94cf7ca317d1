"""A model's folder runs as it is, whatever its name and whatever else it holds."""

import json
import shutil

import pytest
from safetensors.numpy import load_file, save_file

from tests.support import reference
from tests.support.ranks import EXACT

PROMPT, TOKENS = "The capital of France is", 8


@pytest.mark.slow
@pytest.mark.parametrize("stages", [1, 2])
def test_a_model_named_like_a_shard_with_a_stale_index_and_an_adapter(ranks, model, stages):
    folder = shutil.copytree(model("llama"), ranks.folder / "tiny-1.2")
    tensors = list(load_file(folder / "model.safetensors").items())
    for half in range(2):
        save_file(dict(tensors[half::2]), folder / f"model-0000{half + 1}-of-00002.safetensors")
    (folder / "model.safetensors").unlink()
    save_file({"lora_A.weight": tensors[0][1]}, folder / "adapter_model.safetensors")
    index = {"weight_map": {name: "gone.safetensors" for name, _ in tensors}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))

    files = ranks.files([{"prompt": PROMPT, "max_tokens": TOKENS}])
    ranks.run(stages, ["--model", folder], *EXACT, *files)
    [result] = ranks.results()
    assert result["token_ids"] == reference.greedy(model("llama"), PROMPT, TOKENS)
