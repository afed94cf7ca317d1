"""A stage's loader gives the model its own tensors, exactly as they are stored."""

import torch
from safetensors.torch import save_file
from vllm.config import LoadConfig

from p2p.engine import loader
from p2p.shards.locate import StageWeights


def test_a_stage_gets_only_its_tensors_under_the_whole_models_names(tmp_path):
    packed = torch.arange(8, dtype=torch.int32)
    fp8 = torch.tensor([0.5, -2.0]).to(torch.float8_e4m3fn)
    a, b = tmp_path / "a.safetensors", tmp_path / "b.safetensors"
    save_file({"layers.0.qweight": packed, "layers.5.qweight": -packed}, a)
    save_file({"layers.0.weight": fp8, "layers.0.scale": torch.tensor(0.25)}, b)
    (tmp_path / "of_another_stage.safetensors").write_text("never opened")
    tensors = {
        "layers.5.qweight": (a, "layers.0.qweight"),
        "layers.5.weight": (b, "layers.0.weight"),
        "layers.5.scale": (b, "layers.0.scale"),
    }
    read = list(loader._read(StageWeights(tmp_path, tensors), LoadConfig()))
    assert sorted((name, t.dtype, t.float().tolist()) for name, t in read) == [
        ("layers.5.qweight", torch.int32, packed.tolist()),
        ("layers.5.scale", torch.float32, 0.25),
        ("layers.5.weight", torch.float8_e4m3fn, [0.5, -2.0]),
    ]
