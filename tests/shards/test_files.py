"""Which of a folder's files are the model."""

import json
import shutil
from pathlib import Path

import pytest
from safetensors.numpy import save_file

from p2p.errors import P2PError
from p2p.shards.locate import locate
from tests.shards.weights import (
    add_to_shard,
    contents,
    edit_json,
    noise,
    read_folder,
    read_stage,
    save_model,
    tensors_for,
)

INDEX = "model.safetensors.index.json"
STRAYS = """credentials.json train_data.json notes.txt train.py NOTES.md params.json prompt.jinja
    license_key.txt LICENSE_KEY.txt license.py reward.model trainer_state.json optimizer.pt
    pytorch_model.bin pytorch_model.bin.index.json adapter_config.json""".split()  # noqa: SIM905
NEEDED = """README.md LICENSE LICENSE-MODEL MODEL_LICENSE Notice USE_POLICY.md tokenizer.model
    merges.txt vocab.json hf_quant_config.json additional_chat_templates/a.jinja
    """.split()  # noqa: SIM905

CODE = {
    "configuration_x.py": (
        "from transformers import LlamaConfig\n"
        "from .helpers import scale\n"
        "class XConfig(LlamaConfig):\n"
        "    model_type = 'x'\n"
        "    scaled = scale\n"
    ),
    "helpers.py": "from .constants import scale\n",
    "constants.py": "scale = 3  # from train.py, on train_data.json\n",
    "tokenization_x.py": "from . import (\n    pieces,\n)\nFILES = {'vocab_file': 'words.txt'}\n",
    "pieces.py": "",
    "words.txt": "a b",
}


def side_files(folder):
    return {k: v for k, v in contents(folder).items() if not k.endswith(".safetensors")}


def test_a_shard_holds_what_loading_needs_and_the_rest_is_listed(llama, shard):
    from transformers import AutoConfig

    (llama / "additional_chat_templates").mkdir()
    for name, text in (dict.fromkeys(NEEDED, "needed") | CODE).items():
        (llama / name).write_text(text)
    edit_json(llama / "config.json", auto_map={"AutoConfig": "configuration_x.XConfig"})
    edit_json(llama / "tokenizer_config.json", auto_map={"Auto": ["tokenization_x.X", None]})
    wanted = side_files(llama)
    for name in (*STRAYS, ".env"):
        (llama / name).write_text("not for shards")
    assert f"left out: {', '.join(sorted(STRAYS))}\n" in shard(llama, "--num-shards", 2)

    held = side_files("shards/shard_1")
    assert str(llama.parent) not in held.pop("p2p_shard.json").decode()
    assert held == wanted
    assert not Path("shards/shard_1/.env").exists()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            "transformers.dynamic_module_utils.HF_MODULES_CACHE", str(Path("m").resolve())
        )
        patch.syspath_prepend("m")
        assert AutoConfig.from_pretrained("shards/shard_1", trust_remote_code=True).scaled == 3

    Path("shards/shard_1/constants.py").unlink()
    with pytest.raises(P2PError, match=r"constants\.py is missing"):
        locate("shards", 1, 2)


def test_strays_in_a_shard_may_be_deleted_and_cutting_again_removes_them(shard):
    shard(save_model("model"), "--num-shards", 2)
    clean = contents("shards")
    for name in ("credentials.json", "train.py", "notes.txt"):
        add_to_shard("shards/shard_1", name, "secret")
    Path("shards/shard_1/train.py").unlink()
    Path("shards/shard_1/notes.txt").write_text("written since")
    assert read_stage(locate("shards", 1, 2).prepare((2, 2))) == read_folder("shards/shard_1")

    assert "removed shards/shard_1/credentials.json" in shard("model", "--num-shards", 2, warned=1)
    assert contents("shards") == clean | {"shard_1/notes.txt": b"written since"}


def in_two_files(folder):
    model = save_model(folder, files=2)
    for number in range(2):
        file = model / f"model-{number}.safetensors"
        file.rename(model / f"model-0000{number + 1}-of-00002.safetensors")
    return model


@pytest.mark.parametrize("other", ["consolidated", "consolidated-00001-of-00001", "adapter_model"])
@pytest.mark.parametrize("save", [save_model, in_two_files])
@pytest.mark.parametrize("stale_index", [False, True])
def test_one_copy_of_the_weights_is_taken(other, save, stale_index, shard):
    model = save("model")
    expected = read_folder(model)
    (model / INDEX).unlink(missing_ok=True)
    if stale_index:
        (model / INDEX).write_text(json.dumps({"weight_map": {"a": "gone.safetensors"}}))
    save_file({"layers.0.attention.wq.weight": noise("wq")}, model / f"{other}.safetensors")
    assert f"left out: {other}.safetensors" in shard(model, "--num-shards", 1)
    assert read_folder("shards/shard_0") == expected

    # vLLM's own loader picks Mistral's copy by itself, but would trip on the others.
    weights = locate("model", 0, 1).prepare((4,))
    assert read_stage(weights) == expected
    assert (weights.folder == model.absolute()) == ("consolidated" in other and not stale_index)


def test_mistrals_copy_is_taken_with_its_settings_where_it_is_the_only_one(shard):
    model = save_model("model", tensors_for(prefix="layers."))
    (model / "model.safetensors").rename(model / "consolidated.safetensors")
    (model / "params.json").write_text("{}")
    assert "left out" not in shard(model, "--num-shards", 1)
    assert read_folder("shards/shard_0") == read_folder(model)


def test_a_set_that_lacks_a_file_and_files_that_an_index_overlooks_are_named(shard):
    (in_two_files("part") / "model-00001-of-00002.safetensors").unlink()
    assert "but not file 1 of those 2" in shard("part", "--num-shards", 1, status=1)
    model = save_model("model", files=2)
    shutil.move(model / "model-0.safetensors", model / "a.safetensors")
    shutil.move(model / "model-1.safetensors", model / "b.safetensors")
    refusal = shard(model, "--num-shards", 1, status=1)
    assert "delete the index if the weights are a.safetensors, b.safetensors" in refusal
