"""Whether a stage's errors are those of rounding.

A token's error is its distance from a float32 reference, over what the stage's layers added to it.
The yardstick is a *twin*: the same layers on the same rows, rounded as an honest stage rounds.
"""

import math

import numpy as np

OFF = 3.0  # times the twin's usual error
_FAR_OFF = 12.0
_LEAST = 1e-3  # A GPU multiplies float32 in fewer bits.
_OFF_BY_CHANCE = 0.1  # of an honest stage's tokens, besides as many as the twin's
_UNLIKELY = 1e-5


def usual(twin: np.ndarray) -> float:
    return max(float(np.median(twin)), _LEAST)


def fault(
    errors: np.ndarray, twin: np.ndarray, typical: float, prompt_rows: int, has_experts: bool
) -> str:
    """The prompt and the answer also count apart, so that a long one cannot hide the other."""
    near = 1 - float(np.mean(twin > OFF * typical))
    chance = 1 - (1 - _OFF_BY_CHANCE) * near
    allowed = 1 - (1 - _OFF_BY_CHANCE) * near**2  # for a device that meets twice the near-ties
    parts = {
        "answer": slice(prompt_rows, None),
        "prompt": slice(prompt_rows),
        "request": slice(None),
    }
    for name, rows in parts.items():
        times = errors[rows] / typical
        off = int((times > OFF).sum())
        is_far_off = (errors[rows] > _FAR_OFF * twin[rows].clip(min=typical)).any()
        is_often_off = off > allowed * len(times) and _is_unlikely(off, len(times), chance)
        if is_often_off or (is_far_off and not has_experts):
            return (
                f"{off} of its {len(times)} activations for the {name} are off, by up to "
                f"{times.max():.0f} times an honest stage's rounding"
            )
    return ""


def _is_unlikely(off: int, rows: int, chance: float) -> bool:
    """That so many are off, by Chernoff's bound."""
    sides = (off, chance * rows), (rows - off, (1 - chance) * rows)
    surprise = sum(seen * math.log(seen / expected) for seen, expected in sides if seen)
    return surprise > -math.log(_UNLIKELY)
