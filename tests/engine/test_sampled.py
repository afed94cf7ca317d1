"""Sampled tokens on their way into the model runner."""

from types import SimpleNamespace

import numpy as np
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from p2p.engine import sampled
from p2p.engine.sampled import RingPPHandler
from p2p.ring.messages import RunningRequests

GPU = torch.device("cuda:0")


def test_sampled_tokens_reach_the_runner_on_its_own_device(monkeypatch):
    monkeypatch.setattr(sampled, "get_pp_group", lambda: SimpleNamespace(is_last_rank=False))
    handler = RingPPHandler(4, 0, GPU)
    states = SimpleNamespace(
        req_id_to_index={"prefilling": 0, "a": 3, "b": 1},
        prefill_len=SimpleNamespace(np=np.array([9, 5, 0, 5])),
    )
    running = RunningRequests(["a", "prefilling", "b"], [7, 8, 9], [None] * 3, [5, 4, 6], [1, 0, 2])
    with FakeTensorMode(allow_non_fake_inputs=True):
        handler.put(running, states)
    given = handler.get_prev_sampled_outputs()
    assert {name: (t.device, t.dtype, tuple(t.shape)) for name, t in given.items()} == {
        "idx_mapping": (GPU, torch.int64, (2,)),
        "sampled_tokens": (GPU, torch.int64, (2, 1)),
        "num_sampled": (GPU, torch.int32, (2,)),
        "num_rejected": (GPU, torch.int32, (2,)),
    }
    assert handler.get_prev_sampled_outputs() is None
