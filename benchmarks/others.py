"""What targets are measured against, each fetched at its first use: a release, and llama.cpp."""

import hashlib
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

from p2p.cli.bench.cases import System
from p2p.errors import P2PError

RELEASE = "1bf31c22c55684c65efc83a04f46edd2341e1ccb"
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "p2p-vllm/bench"
BEFORE, LLAMA_CPP = CACHE / RELEASE[:7], CACHE / "llama.cpp"
ROOT = Path(__file__).parents[1]
PYTHON = "env", f"PYTHONPATH={ROOT}", sys.executable, "-P", "-m"


def run(*command: str | Path, **options: object) -> bytes:
    try:
        done = subprocess.run(command, capture_output=True, **options)  # type: ignore[call-overload]
    except OSError as error:
        raise P2PError(f"cannot run {command[0]}: {error.strerror}.") from None
    if done.returncode:
        last_line = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise P2PError(f"{command[0]} ended with exit code {done.returncode}. {last_line}")
    return bytes(done.stdout)


def python_of(checkout: Path) -> tuple[str, ...]:
    # Two versions of vLLM would overwrite each other's notes on a model at every start.
    cache = f"VLLM_CACHE_ROOT={checkout / '.venv/vllm-cache'}"
    return "env", cache, str(checkout / ".venv/bin/python"), "-P", "-m"


def before(ours: System) -> System:
    driver = *python_of(BEFORE), "p2p.bench.driver"
    return replace(ours, name=f"before: {ours.name}", driver=driver)


def fetch_before() -> None:
    if not (mark := BEFORE / "installed").exists():
        BEFORE.mkdir(parents=True, exist_ok=True)
        run("tar", "-xC", BEFORE, input=run("git", "-C", ROOT, "archive", RELEASE))
        run("uv", "sync", "--no-dev", "--project", BEFORE)
        mark.touch()


def llama_cpp(alone: System, cores: int, *quantization: str) -> System:
    driver = *PYTHON, "benchmarks.llama_cpp", *quantization
    name = " ".join(["llama.cpp", *quantization, f"on {cores}"])
    return replace(alone, name=name, cores=cores, driver=driver)


def derived(kind: str, model: str, *seed: str) -> str:
    """The folder for what `benchmarks.derived` makes of a model."""
    return str(CACHE / "-".join([kind, hashlib.sha256(model.encode()).hexdigest()[:12], *seed]))


def derive(kind: str, model: str, *seed: str) -> None:
    if not (mark := Path(derived(kind, model, *seed), "made")).exists():
        run(*PYTHON, "benchmarks.derived", kind, model, mark.parent, *seed)
        mark.touch()


def llama_cpp_program() -> Path:
    """The user's own build if there is one, since conda-forge's uses no AVX."""
    return Path(shutil.which("llama-batched-bench") or LLAMA_CPP / "bin/llama-batched-bench")


def fetch_llama_cpp() -> None:
    if not (LLAMA_CPP / "bin/llama-quantize").exists():
        channel = "--override-channels", "-c", "conda-forge"
        run("micromamba", "create", "-y", "-p", LLAMA_CPP, *channel, "llama.cpp=9222=cpu*")
