"""Sampled tokens and guesses on their way into the model runner."""

from types import SimpleNamespace

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from p2p.engine.compat import sampled
from p2p.engine.compat.sampled import RingPPHandler
from p2p.engine.compat.verify import accept
from p2p.protocol.messages import Sampled

GPU = torch.device("cuda:0")


@pytest.fixture(autouse=True)
def first_stage(monkeypatch):
    monkeypatch.setattr(sampled, "get_pp_group", lambda: SimpleNamespace(is_last_rank=False))


def states(device="cpu"):
    return SimpleNamespace(
        req_id_to_index={"a": 3, "b": 1},
        draft_tokens=torch.zeros(4, 3, dtype=torch.int64, device=device),
    )


def test_sampled_tokens_reach_the_runner_on_its_own_device():
    handler = RingPPHandler(4, 0, GPU)
    held = states()
    with FakeTensorMode(allow_non_fake_inputs=True):
        handler.put({"a": Sampled([7], 0), "b": Sampled([9], 0)}, {}, held)
    given = handler.get_prev_sampled_outputs()
    assert {name: (t.device, t.dtype, tuple(t.shape)) for name, t in given.items()} == {
        "idx_mapping": (GPU, torch.int64, (2,)),
        "sampled_tokens": (GPU, torch.int64, (2, 1)),
        "num_sampled": (GPU, torch.int32, (2,)),
        "num_rejected": (GPU, torch.int32, (2,)),
    }
    assert handler.get_prev_sampled_outputs() is None


def test_a_stage_learns_the_drafts_to_check_and_later_which_were_accepted():
    handler, held = RingPPHandler(4, 3, torch.device("cpu")), states()
    handler.put({}, {"a": [11, 12, 13], "b": [21]}, held)
    assert held.draft_tokens[[3, 1]].tolist() == [[11, 12, 13], [21, 0, 0]]
    assert handler.get_prev_sampled_outputs() is None

    news = {"a": Sampled([11, 12, 50], 1), "dropped": Sampled([5], 0), "b": Sampled([60], 1)}
    handler.put(news, {}, held)
    assert {name: t.tolist() for name, t in handler.get_prev_sampled_outputs().items()} == {
        "idx_mapping": [3, 1],
        "sampled_tokens": [[11, 12, 50, 0], [60, 0, 0, 0]],
        "num_sampled": [3, 1],
        "num_rejected": [1, 1],
    }


def test_drafts_stand_up_to_the_first_that_differs_and_never_across_requests():
    inputs = torch.tensor([1, 5, 6, 7, 8, 2, 3, 9, 4, 4])
    picked = torch.tensor([5, 6, 0, 8, 2, 3, 9, 4, 4, 4])
    tokens, counts = accept(picked, inputs, torch.tensor([0, 5, 6, 10], dtype=torch.int32), 4)
    kept = [row[:count] for row, count in zip(tokens.tolist(), counts.tolist(), strict=True)]
    assert kept == [[5, 6, 0], [3], [9, 4, 4, 4]]
