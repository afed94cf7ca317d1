"""Fetches the public models that tests and benchmarks use, before they leave the network."""

import os
import subprocess
import sys
from pathlib import Path

from p2p.errors import P2PError

# A child process downloads, so that the caller stays free of threads and can still isolate itself.
_DOWNLOAD = """
import sys
from pathlib import Path
from huggingface_hub import snapshot_download

kinds = ["*.json", "*.txt", "*.jinja", "*.model", "*.py", "*.safetensors"]
files = dict(allow_patterns=kinds, ignore_patterns="[!0-9]*/*")  # but keep 1_Pooling
files |= dict(revision=sys.argv[2] or None, cache_dir=sys.argv[3] or None)
try:
    folder = snapshot_download(sys.argv[1], local_files_only=True, **files)
    next(Path(folder).glob("*.safetensors"))
except Exception:
    folder = snapshot_download(sys.argv[1], **files)
print(folder)
"""


def fetch_model(name: str, revision: str | None = None, cache_dir: Path | None = None) -> Path:
    """The model's folder in the Hub cache; downloaded if it is not there yet."""
    done = subprocess.run(
        [sys.executable, "-c", _DOWNLOAD, name, revision or "", str(cache_dir or "")],
        capture_output=True,
        text=True,
        env={**os.environ, "HF_HUB_DISABLE_PROGRESS_BARS": "1"},
    )
    if done.returncode != 0:
        raise P2PError(f"cannot download {name}: {done.stderr.strip().splitlines()[-1]}")
    return Path(done.stdout.strip().splitlines()[-1])
