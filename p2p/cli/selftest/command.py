"""`p2p selftest`: does a split model give the unsplit model's output on this hardware?"""

import argparse
import os
import platform
from importlib.metadata import version

from p2p import logs
from p2p.cli import flags
from p2p.cli.selftest import comparison as selftest
from p2p.errors import P2PError
from p2p.machine import devices
from p2p.settings import Settings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "The whole model must fit on one device. With no --dtype, it runs in the model's own type "
        "and then in float32."
    )
    parser.add_argument("--stages", metavar="N", help="stages of the split run (default: 2)")
    flags.add_model_flags(parser)


def run(args: argparse.Namespace) -> None:
    settings = flags.settings_from(args)
    logs.configure(settings.log_level)
    stages = settings.stages or (len(settings.layers) if settings.layers else 2)
    if stages < 2:
        raise P2PError("--stages must be 2 or more: the other run is the unsplit one.")
    gpus = devices.visible_gpus()
    hardware = f"GPUs {','.join(gpus)}" if gpus else f"{len(os.sched_getaffinity(0))} CPU cores"
    versions = ", ".join(f"{name} {version(name)}" for name in ("p2p-vllm", "vllm", "torch"))
    print(f"model     {settings.model}, greedy")
    print(f"machine   {platform.machine()}, {hardware}")
    print(f"versions  {versions}", flush=True)

    # float32 shows far smaller errors, but on a GPU it takes other kernels than users get.
    given = settings.engine_options.get("dtype")
    verdicts = [
        verdict
        for dtype in ([given] if given else ["auto", "float32"])
        for verdict in _compare(settings.model_copy(update={"dtype": dtype}), stages)
    ]
    if failed := verdicts.count("DIFFERENT"):
        raise P2PError(f"{failed} of {len(verdicts)} answers differ by more than rounding.")
    ties = "near-tie" in verdicts
    print(f"\npassed: {stages} stages give the unsplit output{', but for near-ties' * ties}.")


def _compare(settings: Settings, stages: int) -> list[str]:
    """Prints one type's table, and returns its verdicts."""
    unsplit, split = selftest.run(settings, 1), selftest.run(settings, stages)
    tolerance = selftest.tolerance(settings)
    comparisons = [
        selftest.compare(expected, got, tolerance)
        for expected, got in zip(unsplit.records, split.records, strict=True)
    ]
    print(f"\ndtype     {settings.dtype}, with a tolerance of {tolerance:g}")
    print(
        f"speed     {unsplit.tokens_per_second:.1f} tokens/s unsplit, "
        f"{split.tokens_per_second:.1f} in {stages} stages"
    )
    print("prompt  equal tokens  mean logprob error  verdict")
    for number, each in enumerate(comparisons, 1):
        equal = f"{each.equal_tokens} of {each.tokens}"
        print(f"{number:>6}  {equal:>12}  {each.logprob_error:>18.1e}  {each.verdict}", flush=True)
    return [each.verdict for each in comparisons]
