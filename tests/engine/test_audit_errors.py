import numpy as np
import pytest

from p2p.engine.audit.errors import fault, usual

ROWS, PROMPT = 400, 390


def noise(seed, level=0.01):
    return level * np.random.default_rng(seed).lognormal(0, 0.2, ROWS)


def changed(where, value):
    errors = noise(1)
    errors[where] = value
    return errors


@pytest.mark.parametrize(
    ("errors", "floor", "has_experts", "named"),
    [
        (noise(1), 0, False, ""),
        (noise(1, 0.018), 0, False, ""),
        (changed(slice(PROMPT), 0.05), 0, True, "prompt"),
        (noise(1, 0.05), 0.06, False, ""),
        (changed(slice(PROMPT, None), 0.05), 0, True, "answer"),
        (changed(-1, 0.5), 0, False, "answer"),
        (changed(-1, np.inf), 0, False, "answer"),
        (changed(slice(None, None, 17), 0.5), 0, True, ""),
    ],
)
def test_rounding_and_near_ties_pass_and_nothing_else_does(errors, floor, has_experts, named):
    found = fault(errors, noise(0), max(usual(noise(0)), floor), PROMPT, has_experts)
    assert f"for the {named}" in found if named else not found
