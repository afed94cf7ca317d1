"""Reading a LoRA adapter, and cutting it by stage."""

import json
from pathlib import Path

import pytest
import safetensors.numpy
from pydantic import ValidationError

from p2p.errors import P2PError
from p2p.settings import Settings
from p2p.shards.adapters import engine_options, read_adapters
from tests.shards.weights import noise

MODULES = ["model.embed_tokens", *(f"model.layers.{n}.mlp.up_proj" for n in range(4)), "lm_head"]


def save(modules=MODULES, width=8, more=(), **config):
    names = [f"base_model.model.{module}.lora_{side}.weight" for module in modules for side in "AB"]
    tensors = {name: noise(name, (2, width) if "_A" in name else (width, 2)) for name in names}
    Path("lora").mkdir()
    safetensors.numpy.save_file(
        tensors | {n: noise(n) for n in more}, "lora/adapter_model.safetensors"
    )
    Path("lora/adapter_config.json").write_text(json.dumps({"r": 2, "lora_alpha": 4} | config))
    return tensors


def read(path="lora"):
    return read_adapters.__wrapped__((f"mine={path}",), None)[0]


def test_each_tensor_goes_to_one_stage():
    tensors = save()
    parts = [
        safetensors.numpy.load(read().part(range(*pair), 4)) for pair in [(0, 1), (1, 3), (3, 4)]
    ]
    names = list(tensors)
    assert [set(part) for part in parts] == [set(names[:4]), set(names[4:8]), set(names[8:])]
    assert all(t.tobytes() == tensors[name].tobytes() for part in parts for name, t in part.items())


def test_an_adapter_on_the_hub_is_the_same(hub):
    save()
    hub.publish("me/lora", Path("lora"))
    assert read("me/lora").digest == read().digest


def test_vllm_is_given_room_for_all_of_them():
    save(rank_pattern={"up_proj": 20})
    assert engine_options([read()] * 3, {"max_loras": 1}) == {
        "enable_lora": True,
        "max_loras": 3,
        "max_lora_rank": 32,
        "lora_target_modules": ["embed_tokens", "lm_head", "up_proj"],
    }


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"r": "8"}, 'a rank "r" from 1 to 512'),
        ({"more": ["base_model.model.model.norm.weight"]}, "norm.weight is no LoRA matrix"),
        ({"modules": []}, "holds no LoRA matrices"),
        ({"width": 6}, "is for another model"),
        ({"modules": ["model.layers.4.mlp.up_proj"]}, "is for another model"),
    ],
)
def test_what_vllm_would_get_wrong_is_refused(changes, reason):
    save(**changes)
    with pytest.raises(P2PError, match=f"the adapter mine.*{reason}"):
        read().check_fit(num_layers=4, width=8)


def test_pickled_weights_are_not_read():
    save()
    Path("lora/adapter_model.safetensors").rename("lora/adapter_model.bin")
    with pytest.raises(P2PError, match=r"has no adapter_model\.safetensors"):
        read()


def test_the_flag_takes_both_of_vllms_forms_and_no_name_twice():
    given = ["a=one", '{"name": "b", "path": "two", "base_model_name": "c"}']
    assert Settings(lora_modules=given).lora_modules == ["a=one", "b=two"]
    for bad in (["one"], ["a="], ["a=one", "a=two"], ["{"], ['{"name": "b"}']):
        with pytest.raises(ValidationError):
            Settings(lora_modules=bad)
