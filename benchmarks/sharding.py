"""Peak memory and time of `p2p shard`, beside `cp`: python -m benchmarks.sharding"""

import argparse
import json
import math
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from p2p.cli.bench.isolation import isolate
from p2p.cli.bench.models import fetch_model
from p2p.errors import P2PError
from p2p.shards.headers import Tensor, encode_header

MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
SHARDS = 4
CP = ("cp", "--reflink=never", "--sparse=never")  # so that it too writes every byte
Shapes = dict[str, tuple[int, ...]]


def dense_layer(width: int) -> Shapes:
    attention = {f"self_attn.{part}_proj.weight": (width, width) for part in "qkvo"}
    mlp = {f"mlp.{part}_proj.weight": (4 * width, width) for part in ("gate", "up", "down")}
    return {**attention, **mlp}


def expert_layer(width: int) -> Shapes:
    names = [f"{p}_proj.{leaf}" for p in ("gate", "up", "down") for leaf in ("weight", "scale")]
    return {f"mlp.experts.{e}.{name}": (width, width) for e in range(384) for name in names}


def synthesize(folder: Path, layer: Shapes, layers: int, width: int) -> None:
    """A bfloat16 checkpoint, four layers to a file. The files are sparse: they take no disk."""
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps({"num_hidden_layers": layers}))
    for first in range(0, layers, 4):
        numbers = range(first, min(first + 4, layers))
        shapes = {f"model.layers.{n}.{name}": s for n in numbers for name, s in layer.items()}
        if first == 0:
            shapes["model.embed_tokens.weight"] = (49152, width)
        tensors = [Tensor(n, "BF16", s, "", 0, 2 * math.prod(s)) for n, s in shapes.items()]
        with (folder / f"model-{first:03}.safetensors").open("wb") as file:
            header_size = file.write(encode_header(tensors, {}))
            file.truncate(header_size + sum(tensor.size for tensor in tensors))


def flush_and_evict(files: Iterable[Path]) -> None:
    for path in files:
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def measure(command: list[str], sources: list[Path], output: Path) -> tuple[float, int]:
    """Seconds from a cold page cache until the output is on disk, and peak resident bytes."""
    output.mkdir()
    flush_and_evict(sources)
    began = time.perf_counter()
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(command, stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            log.seek(0)
            raise P2PError(f"{' '.join(command[:4])} failed: {log.read().decode()}")
    flush_and_evict(output.rglob("*.safetensors"))
    seconds = time.perf_counter() - began
    shutil.rmtree(output)
    return seconds, usage.ru_maxrss * 1024


def compare(label: str, model: Path, scratch: Path, in_turns: bool) -> None:
    """Print one row. `in_turns` writes and deletes a part at a time, to need less disk."""
    output = scratch / "output"
    sources = sorted(model.glob("*.safetensors"))
    shard = [sys.executable, "-m", "p2p", "shard", "--model", str(model)]
    shard += ["--num-shards", str(SHARDS), "--local-dir", str(output)]
    cut, copied = [], []
    turns = SHARDS if in_turns else 1
    for turn in range(turns):
        cut.append(measure(shard + ["--only", str(turn)] * in_turns, sources, output))
        copy = [*CP, *map(str, sources[turn::turns]), str(output)]
        copied.append(measure(copy, sources, output))
    size = sum(path.stat().st_size for path in sources)
    cut_s, copy_s = (sum(seconds for seconds, _ in runs) for runs in (cut, copied))
    peak = max(memory for _, memory in cut)
    print(
        f"| {label} | {size / 1e9:.1f} GB | {peak / 1e6:.0f} MB | {cut_s:.1f} s | {copy_s:.1f} s |"
    )
    sys.stdout.flush()


def run(scratch: Path, large_layers: int) -> None:
    large_bytes = large_layers * 2 * sum(map(math.prod, dense_layer(4096).values()))
    needed = max(large_bytes * 1.2 / SHARDS, 5e9)
    if shutil.disk_usage(scratch).free < needed:
        raise P2PError(
            f"{scratch.parent} needs {needed / 1e9:.0f} GB free. "
            "Choose another --scratch, or fewer --large-layers."
        )
    model = fetch_model(MODEL)
    isolate()
    print(
        "| checkpoint | size | peak memory | `p2p shard` | `cp` |\n| --- | --- | --- | --- | --- |"
    )
    compare(MODEL.partition("/")[2], model, scratch, in_turns=False)
    for label, layer, layers, width, in_turns in (
        ("synthetic, 140,000 small tensors", expert_layer(32), 61, 32, False),
        ("synthetic, dense", dense_layer(4096), large_layers, 4096, True),
    ):
        # A child's peak memory counts this process's too, so this one has to stay small.
        with ProcessPoolExecutor(1) as builder:
            builder.submit(synthesize, scratch / "model", layer, layers, width).result()
        compare(label, scratch / "model", scratch, in_turns)
        shutil.rmtree(scratch / "model")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scratch", type=Path, default=Path(), help="a folder on the disk to test")
    parser.add_argument(
        "--large-layers",
        type=int,
        default=64,
        choices=range(16, 513, 4),
        metavar="N",
        help="layers of 537 MB in the dense synthetic checkpoint (default: 64)",
    )
    args = parser.parse_args()
    try:
        with tempfile.TemporaryDirectory(prefix="p2p-bench-", dir=args.scratch) as scratch:
            run(Path(scratch), args.large_layers)
    except (P2PError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
