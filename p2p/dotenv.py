"""The `.env` file in the working folder."""

import io
import os
from pathlib import Path

from dotenv import dotenv_values

from p2p.batch.decoding import read_text


def read_dotenv() -> dict[str, str]:
    if not Path(".env").is_file():
        return {}
    values = dotenv_values(stream=io.StringIO(read_text(".env", ".env"), newline=None))
    return {name: value for name, value in values.items() if value}


def load_hub_variables() -> None:
    """huggingface_hub reads the environment alone, and only when it is first imported."""
    for name, value in read_dotenv().items():
        if name.startswith("HF_") or name == "CACHE_DIR":
            os.environ.setdefault(name, value)
