"""An encoder's attention against the textbook formula."""

import pytest
import torch
from torch.testing import assert_close

from p2p.cpu import encoder


@pytest.mark.parametrize(("window", "slopes"), [(None, None), (3, None), (5, [0.1, 0.2, 0.3, 0.4])])
def test_each_token_sees_its_own_text_both_ways(monkeypatch, window, slopes):
    monkeypatch.setattr(encoder, "_QUERIES_AT_ONCE", 4)
    texts, query = [(0, 1), (1, 12), (12, 16)], torch.randn(16, 4, 8)
    key, value = torch.randn(2, 16, 2, 8)
    layer = encoder.EncoderAttention(4, 8, 0.3, 2, slopes, window)
    output = layer.forward(None, query, key, value, None, texts, torch.empty_like(query))

    key, value = (x.repeat_interleave(2, dim=1) for x in (key, value))
    text = torch.tensor([start for start, stop in texts for _ in range(start, stop)])
    apart = (torch.arange(16)[:, None] - torch.arange(16)).abs()
    scores = torch.einsum("qhc,khc->hqk", query, key) * 0.3
    scores -= torch.tensor(slopes or [0.0])[:, None, None] * apart
    scores.masked_fill_((text[:, None] != text) | (apart >= (window or 16)), -torch.inf)
    assert_close(output, torch.einsum("hqk,khc->qhc", scores.softmax(-1), value))
