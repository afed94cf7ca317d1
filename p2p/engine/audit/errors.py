"""Whether a stage's errors are those of rounding.

A token's error is its distance from a float32 reference, over what the stage's layers added to it.
The yardstick is a *twin*: the same layers on the same rows, rounded as an honest stage rounds.
"""

import math
from typing import NamedTuple

import numpy as np

_LEAST = 1e-3  # A GPU multiplies float32 in fewer bits.
_OFF = 3.0  # times the twin's error
_FAR_OFF = 12.0
_OFF_BY_CHANCE = 0.1  # of an honest stage's tokens, at least
_UNLIKELY = 1e-5


class Finding(NamedTuple):
    error: float  # its usual one, as a multiple of the twin's
    fault: str


def usual(twin: np.ndarray, floor: float) -> float:
    return max(float(np.median(twin)), floor, _LEAST)


def judge(
    errors: np.ndarray, twin: np.ndarray, floor: float, prompt_rows: int, has_experts: bool
) -> Finding:
    """The prompt and the answer count apart, so that a long one cannot hide the other.

    Where a router nearly ties, an honest stage may pick another expert, and be far off.
    """
    typical, errors = usual(twin, floor), np.nan_to_num(errors, nan=np.inf, posinf=np.inf)
    times = errors / np.maximum(twin, typical)
    chance = min(max(2 * float(np.mean(twin > _OFF * typical)), _OFF_BY_CHANCE), 0.9)
    fault = ""
    for name, part in (("prompt", times[:prompt_rows]), ("answer", times[prompt_rows:])):
        off = part[part > _OFF]
        is_far_off = not has_experts and (off > _FAR_OFF).any()
        if is_far_off or _is_unlikely(len(off), len(part), chance):
            fault = (
                f"{len(off)} of its {len(part)} activations for the {name} are off, by up to "
                f"{off.max():.0f} times an honest stage's rounding"
            )
    return Finding(float(np.median(errors)) / typical, fault)


def _is_unlikely(off: int, rows: int, chance: float) -> bool:
    """That so many are off, by Chernoff's bound."""
    sides = (off, chance * rows), (rows - off, (1 - chance) * rows)
    surprise = sum(seen * math.log(seen / expected) for seen, expected in sides if seen)
    return off > chance * rows and surprise > -math.log(_UNLIKELY)
