"""What a replica that started now would be made of. One that is made otherwise is not adopted."""

import hashlib
import json
import os
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

from p2p.configs.files import read_dotenv
from p2p.deploy.fleet.config import Config
from p2p.serve.refusals import KEY_VARIABLE

_SETTINGS = ("P2P_", "VLLM_")


def fingerprint(config: Config) -> str:
    inherited = read_dotenv() | dict(os.environ) | config.env_vars
    variables = {
        name: str(value)
        for name, value in inherited.items()
        if name.startswith(_SETTINGS) and name != KEY_VARIABLE  # the key has its own proof
    }
    # A chat template, a drafter, an adapter or a settings file is named by a path too.
    values = [word.partition("=")[2] if word.startswith("--") else word for word in config.flags]
    values += [value.partition("=")[2] for value in values if "=" in value]
    paths = {value: _state(value) for value in [config.model, *values, *variables.values()]}
    parts = [version("p2p-vllm"), config.fingerprint, variables, paths]
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]


def _state(value: str) -> list[object]:
    """Of a file or a model's folder. Empty if `value` names neither here."""
    with suppress(OSError, ValueError, RuntimeError):
        path = Path(value).expanduser().resolve()
        files = [path] if path.is_file() else _model_files(path)
        return [(str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in files]
    return []


def _model_files(folder: Path) -> list[Path]:
    configs = [
        *folder.glob("config.json"),
        *folder.glob("adapter_config.json"),
        *folder.glob("shard_*/config.json"),
    ]
    return sorted(file for config in configs for file in config.parent.iterdir() if file.is_file())
