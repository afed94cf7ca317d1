"""Finds secrets in the files that a run's folder keeps copies of."""

import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from p2p.batch.runs.config import Config
from p2p.deploy.cluster.resources import SECRET_TEXT, is_secret
from p2p.errors import P2PError

_SHORTEST = 8  # a shorter value would turn up in any text
# Not `token` after any word: eos_token and its like are no secrets.
_NAME = (
    r"(?:[\w-]*(?:api[-_]?key|(?:hf|hub|auth|access)[-_]token|secret(?:[-_]access[-_]key)?"
    r"|password|authorization)|token)"
)
_IN_A_COMMAND = re.compile(rf"(?:--{_NAME}[=\s]+|(?<![\w-]){_NAME}=)['\"]?[^\s$'\"`-]", re.I)
_FIX = (
    "and it would be copied to the run's folder. Take it out, and export it (HF_TOKEN, "
    "VLLM_API_KEY, OPENAI_API_KEY) in the shell that submits: jobs inherit it."
)


def refuse_secrets(config: Config, config_file: Path) -> None:
    for place in _places(config):
        raise P2PError(f"{config_file}: {place} holds a secret, {_FIX}")
    refuse_secrets_in(config_file)


def refuse_secrets_in(path: Path) -> None:
    """Comments count too."""
    known = [value for name, value in os.environ.items() if is_secret(name, value)]
    known = [value for value in known if len(value) >= _SHORTEST]
    try:
        content = path.expanduser().read_bytes()
    except OSError as error:
        raise P2PError(f"cannot read {path}: {error.strerror}.") from None
    text = content.decode(json.detect_encoding(content), "replace")
    for number, line in enumerate(text.splitlines(), 1):
        if SECRET_TEXT.search(line) or any(secret in line for secret in known):
            raise P2PError(f"{path} line {number} holds a secret, {_FIX}")


def _places(config: Config) -> Iterator[str]:
    for key in ("inference_server_command", "env_activation_command"):
        if _IN_A_COMMAND.search(getattr(config, key) or ""):
            yield key
    for key in ("engine_args", "dataset_kwargs", "completions_kwargs", "apply_udf_kwargs"):
        yield from _named_secrets(getattr(config, key), key)


def _named_secrets(values: dict[Any, Any], place: str) -> Iterator[str]:
    for key, value in values.items():
        if isinstance(value, dict):
            yield from _named_secrets(value, f"{place}.{key}")
        elif value and value is not True and re.fullmatch(_NAME, str(key), re.I):
            yield f"{place}.{key}"
