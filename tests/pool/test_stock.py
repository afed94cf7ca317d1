"""Fetching parts: a member's real stock and cache, with the others answering in this process."""

import errno
import os
import shutil
from concurrent.futures import Future
from contextlib import ExitStack

import pytest
from huggingface_hub import constants
from safetensors.numpy import load_file

from p2p.errors import P2PError
from p2p.node.pool import stock as stock_module
from p2p.node.pool.model import share
from p2p.node.pool.stock import Stock
from p2p.node.pool.suppliers import DATA, Suppliers
from p2p.protocol import messages
from p2p.settings import Settings
from p2p.shards.part_cache import PartCache
from p2p.shards.store import Cache
from tests.support.hub import serve_hub
from tests.support.serving import eventually


class Others(ExitStack):
    """A leader, and members that `change` what it would send."""

    def __init__(self, model, folder, **settings):
        super().__init__()
        self.shared = share(Settings(model=str(model), download_dir=folder / "leader", **settings))
        self.catalog, self.folder = self.shared.catalog, folder
        self.members, self.sent = {}, {}

    def ask(self, node, question):
        want, answer = messages.decode(question), Future()
        data = b"".join(self.shared.sources[want.part].stream(want.start, want.start + want.size))
        try:
            data = self.members.get(node, bytes)(data)
            self.sent[node] = self.sent.get(node, 0) + len(data)
            answer.set_result((memoryview(DATA + data), True))
        except P2PError as error:
            answer.set_exception(error)
        return answer

    def stock(self, limit=None):
        cache = Cache.at(self.folder / "member")
        holders = {name: name for name in self.members if name != "leader"}
        suppliers = Suppliers(self.catalog, "leader", cache, self.ask, lambda _: holders)
        stock = Stock(self.catalog, PartCache(cache, limit), suppliers, lambda: None)
        self.callback(stock.close)
        return stock

    def fetch(self, stock, layers):
        needed = self.catalog.parts_for(layers)
        stock.want(needed, [])
        eventually(lambda: stock.held >= set(needed) or stock.problem, 30)
        names = (n for n in needed if self.catalog.parts[n].name.endswith("safetensors"))
        return (
            {}
            if stock.problem
            else {k: v for n in names for k, v in load_file(stock.path(n)).items()}
        )


@pytest.fixture
def others(model, tmp_path):
    with Others(model("llama-tied"), tmp_path) as others:
        yield others


def assert_are_the_models(tensors, folder):
    whole = load_file(folder / "model.safetensors")
    assert tensors
    assert all((tensor == whole[name]).all() for name, tensor in tensors.items())


def test_a_stage_gets_its_own_tensors_and_any_later_cut_reuses_them(others, model):
    first = others.fetch(others.stock(), range(3, 6))
    assert_are_the_models(first, model("llama-tied"))
    assert {name.split(".")[2] for name in first if ".layers." in name} == set("345")
    assert "model.embed_tokens.weight" in first  # which is also its head
    whole = others.fetch(others.stock(), range(6))
    assert whole.keys() == load_file(model("llama-tied") / "model.safetensors").keys()
    assert others.sent["leader"] == sum(part.size for part in others.catalog.parts)


def test_a_member_that_sends_wrong_bytes_is_named_and_passed_over(others, model):
    others.members["mallory"] = lambda data: data[:-1] + bytes([data[-1] ^ 1])
    stock = others.stock()
    assert_are_the_models(others.fetch(stock, range(6)), model("llama-tied"))
    assert stock.complaint == "mallory sent wrong bytes of the model's weights."
    assert others.sent["mallory"] < others.sent["leader"] / 1.5


def test_a_download_goes_on_where_it_stopped_and_a_damaged_start_is_fetched_again(others, model):
    stock, sources = others.stock(), others.shared.sources
    drafts = [n for n, part in enumerate(others.catalog.parts) if part.layers in ((2,), (3,))]
    for number, damage in zip(drafts, (b"", b"x"), strict=True):
        draft = stock.cache.draft(others.catalog.parts[number].blake3)
        draft.parent.mkdir(parents=True, exist_ok=True)
        draft.write_bytes(damage + b"".join(sources[number].stream(0, 500_000)))
    assert_are_the_models(others.fetch(stock, range(2, 3)), model("llama-tied"))
    assert others.sent["leader"] < 100_000
    assert_are_the_models(others.fetch(stock, range(3, 4)), model("llama-tied"))
    assert stock.complaint == ""


def test_the_cache_keeps_to_its_limit_and_says_when_a_stage_cannot(others):
    stock = others.stock(limit=1.3e6)
    for layers in (range(1, 3), range(3, 5), range(1, 3)):
        assert others.fetch(stock, layers)
        assert sum(each.size for each in stock.cache.models()) <= 1.3e6
    assert not others.fetch(stock, range(1, 4))
    assert "has room for only 1.2 MiB of weights" in stock.problem


def test_a_full_disk_is_named_and_tried_again(others, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    stock = others.stock()
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        assert not others.fetch(stock, range(2))
    assert "No space left on device. Free some of its disk" in stock.problem
    monkeypatch.setattr(stock_module, "RETRY_S", 0.2)
    eventually(lambda: not stock.problem)
    assert others.fetch(stock, range(2))


def test_a_leaders_changed_file_is_never_taken_for_the_model(model, tmp_path):
    folder = shutil.copytree(model("llama"), tmp_path / "llama")
    with Others(folder, tmp_path) as others, (folder / "model.safetensors").open("r+b") as file:
        os.pwrite(file.fileno(), b"changed", 2_000_000)
        stock = others.stock()
        assert not others.fetch(stock, range(6))
        assert "the leader sent wrong bytes" in stock.problem


def test_only_configs_and_weights_are_handed_out_and_code_only_if_it_is_trusted(model, tmp_path):
    folder = shutil.copytree(model("llama"), tmp_path / "llama")
    config = (folder / "config.json").read_text()
    (folder / "config.json").write_text(config.replace("{", '{"auto_map": {"A": "own.B"},', 1))
    (folder / "own.py").touch()
    for trusts in (False, True):
        catalog = Others(folder, tmp_path, trust_remote_code=trusts).catalog
        small = {part.name for part in catalog.parts if not part.name.endswith(".safetensors")}
        assert small == {"config.json", "generation_config.json", *["own.py"] * trusts}
        assert str(tmp_path) not in repr(catalog)


@pytest.mark.parametrize("is_private", [False, True])
def test_a_public_model_comes_from_the_hub_and_a_private_one_through_the_leader(
    model, tmp_path, monkeypatch, is_private
):
    with serve_hub(tmp_path / "hub") as hub:
        hub.publish("org/tiny", model("llama"), private=is_private)
        for name, value in hub.env(tmp_path / "home").items():
            monkeypatch.setenv(name, value)
        template = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", False)
        monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", hub.url)
        with Others("org/tiny", tmp_path) as others:
            assert hub.bytes_served < 100_000
            others.members["mallory"] = lambda data: bytes(len(data))
            stock = others.stock()
            stock.suppliers._hub()
            monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", False)  # the leader's
            assert_are_the_models(others.fetch(stock, range(1, 3)), model("llama"))
            assert (others.sent["leader"] > 1e6) == is_private
            assert others.sent["mallory"] < 10_000, "a part with no hash came from a member"


def test_an_auditor_borrows_more_than_the_cache_holds_and_a_lack_of_room_is_no_problem(others):
    layers = [others.catalog.parts_for(range(n, n + 1)) for n in range(1, 5)]
    room = sum(others.catalog.parts[number].size for number in layers[0])
    stock = others.stock(limit=1.5 * room)
    for numbers in layers * 2:
        stock.borrow(numbers)
        assert all(stock.path(number).is_file() for number in numbers)
    with pytest.raises(P2PError, match="cache-size"):
        stock.borrow(layers[0] + layers[1])
    assert not stock.problem
