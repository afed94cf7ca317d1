"""An embedder's modules go with its weights."""

import json
import shutil

import pytest

from p2p.data.results.model import of_pipeline
from p2p.errors import P2PError
from p2p.node.holding import find_source
from p2p.settings import Settings
from p2p.shards.locate import locate

MODULES = {"1_Pooling/config.json", "2_Dense/config.json", "2_Dense/model.safetensors"}


@pytest.fixture
def embedder(llama):
    for name in MODULES:
        (llama / name).parent.mkdir(exist_ok=True)
        (llama / name).write_text("{}")
    kinds = ("1_Pooling", "2_Dense", "3_Normalize")
    modules = [{"path": each, "type": f"sentence_transformers.models.{each[2:]}"} for each in kinds]
    (llama / "modules.json").write_text(json.dumps(modules))
    return llama


def test_modules_are_downloaded_and_several_stages_are_refused_first(embedder, hub):
    hub.publish("me/embedder", embedder)
    with pytest.raises(P2PError, match="on one stage only"):
        find_source(Settings(model="me/embedder", world_size=2), 1)
    assert hub.bytes_served < 150_000
    source = locate("me/embedder", 0, 1)
    folder = source.prepare(source.split).folder
    assert all((folder / name).is_file() for name in MODULES)


def test_another_pooling_is_another_model(embedder):
    before = of_pipeline({"model": embedder})
    (embedder / "1_Pooling/config.json").write_text('{"pooling_mode_cls_token": true}')
    with pytest.raises(P2PError, match="model's code or other"):
        before.resumed_by(of_pipeline({"model": embedder}), embedder, "start again")


def test_a_missing_module_is_refused(embedder):
    shutil.rmtree(embedder / "1_Pooling")
    with pytest.raises(P2PError, match=r"1_Pooling/config\.json is missing"):
        locate(str(embedder), 0, 1)
    (embedder / "modules.json").write_text("[1]")
    with pytest.raises(P2PError, match="is not a list of modules"):
        locate(str(embedder), 0, 1)
