"""Configs to estimate from."""

import json
from pathlib import Path

from p2p.planning.model import from_config
from p2p.shards.config import parse_config

ROOT = Path(__file__).parents[3]
QWEN_FILE = ROOT / "examples/models/qwen3-14b.json"
QWEN = json.loads(QWEN_FILE.read_text())
MIXTURE = QWEN | {"num_experts": 64, "num_experts_per_tok": 4, "moe_intermediate_size": 256}


def model_of(config=QWEN, **changes):
    return from_config(parse_config(config | changes, "config.json"), "config.json", "no weights")
