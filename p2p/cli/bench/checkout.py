"""Speed targets and emulated stages are in a checkout's `benchmarks/`, and not in the wheel."""

import importlib
import sys
from pathlib import Path
from typing import Any

import p2p
from p2p.errors import P2PError

_ROOT = Path(p2p.__file__).parents[1]


def need(flag: str) -> None:
    if not (_ROOT / "pyproject.toml").exists():
        raise P2PError(f"{flag} needs a checkout of p2p-vllm. Run it there, with `uv run`.")


def load(module: str, flag: str) -> Any:
    need(flag)
    sys.path.insert(0, str(_ROOT))
    return importlib.import_module(f"benchmarks.{module}")
