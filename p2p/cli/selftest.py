"""`p2p selftest`: does a split model give the unsplit model's output on this hardware?"""

import argparse
import os
import platform
from importlib.metadata import version

from p2p import logs
from p2p.cli import flags
from p2p.errors import P2PError
from p2p.pipeline import devices, selftest


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "The whole model must fit on one device. --dtype is float32 unless given."
    parser.add_argument("--stages", metavar="N", help="stages of the split run (default: 2)")
    flags.add_model_flags(parser)


def run(args: argparse.Namespace) -> None:
    settings = flags.settings_from(args)
    logs.configure(settings.log_level)
    stages = settings.stages or (len(settings.layers) if settings.layers else 2)
    if stages < 2:
        raise P2PError("--stages must be 2 or more: the other run is the unsplit one.")
    dtype = settings.dtype or "float32"
    settings = settings.model_copy(update={"dtype": dtype})
    unsplit, split = selftest.run(settings, 1), selftest.run(settings, stages)
    comparisons = [
        selftest.compare(*pair, dtype) for pair in zip(unsplit.records, split.records, strict=True)
    ]

    gpus = devices.visible_gpus()
    hardware = f"GPUs {','.join(gpus)}" if gpus else f"{len(os.sched_getaffinity(0))} CPU cores"
    versions = ", ".join(f"{name} {version(name)}" for name in ("p2p-vllm", "vllm", "torch"))
    print(f"model     {settings.model}, {dtype}, greedy")
    print(f"machine   {platform.machine()}, {hardware}")
    print(f"versions  {versions}")
    print(
        f"speed     {unsplit.tokens_per_second:.1f} tokens/s unsplit, "
        f"{split.tokens_per_second:.1f} in {stages} stages"
    )
    print("\nprompt  equal tokens  largest logprob error  verdict")
    for number, each in enumerate(comparisons, 1):
        verdict = "near-tie" if each.near_tie else "equal" if each.passed else "DIFFERENT"
        equal = f"{each.equal_tokens} of {each.tokens}"
        print(f"{number:>6}  {equal:>12}  {each.logprob_error:>21.1e}  {verdict}")
    if failed := sum(not each.passed for each in comparisons):
        raise P2PError(f"{failed} of {len(comparisons)} answers differ by more than rounding.")
    ties = any(each.near_tie for each in comparisons)
    print(f"\npassed: {stages} stages give the unsplit output{', but for near-ties' * ties}.")
