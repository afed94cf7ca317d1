"""`p2p shard`: cut a checkpoint into one shard per stage."""

import argparse
import logging
import re
from pathlib import Path

from p2p.errors import P2PError
from p2p.shards.config import MAX_LAYERS
from p2p.shards.cut import Plan, carry_out, plan_cut
from p2p.shards.files import GIB, size_text
from p2p.shards.plan import split_text

log = logging.getLogger(__name__)

_MAX_LISTED = 50


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", required=True, metavar="M", help="a Hub name or a folder")
    add("--revision", metavar="REV", help="a branch, tag or commit of a Hub model")
    add("--num-shards", type=int, metavar="N", help="how many stages; bytes are balanced")
    cut = parser.add_mutually_exclusive_group().add_argument
    cut("--layers", type=layer_counts, metavar="8,12,10", help="each stage's layer count")
    cut("--memory", type=_gibibytes, metavar="24,80", help="cut in proportion to these GiB")
    add("--only", type=int, metavar="I", help="make shard I alone, and download only its tensors")
    add("--dry-run", action="store_true", help="print the plan from headers alone, and stop")
    add(
        "--local-dir",
        type=Path,
        default=Path("shards"),
        metavar="DIR",
        help="where shard_0, shard_1 and so on go (default: ./shards)",
    )
    add("--remote-dir", metavar="USER/REPO", help="upload shard I of N as USER/REPO-I.N")
    seen = parser.add_mutually_exclusive_group().add_argument
    seen("--public", action="store_true", help="publish a folder's, private or gated model")
    seen("--private", action="store_true", help="keep even a public model's repos private")
    add("--cache-dir", type=Path, metavar="DIR", help="the download cache (default: $CACHE_DIR)")


def run(args: argparse.Namespace) -> None:
    count = _shard_count(args)
    if args.only is not None and not 0 <= args.only < count:
        raise P2PError(f"--only {args.only}: the {count} shards are numbered 0 to {count - 1}.")
    private = args.private if args.private or args.public else None
    if private is not None and not args.remote_dir:
        flag = "--private" if private else "--public"
        raise P2PError(f"{flag} is for uploads. Add --remote-dir USER/REPO, or drop it.")
    if args.remote_dir is not None and not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", args.remote_dir):
        raise P2PError(f"--remote-dir should look like USER/REPO, not {args.remote_dir!r}.")

    plan = plan_cut(
        args.model,
        args.memory or [1] * count,
        layers=args.layers,
        revision=args.revision,
        cache_dir=args.cache_dir,
    )
    print(_table(plan), flush=True)
    for index, gib in enumerate(args.memory or ()):
        if (size := plan.stage(index).weight_bytes) > gib * GIB:
            log.warning(
                "shard %d has %s of weights, more than its %g GiB. "
                "Add a machine, or use a quantized model.",
                index,
                size_text(size),
                gib,
            )
    if not args.dry_run:
        indices = range(count) if args.only is None else [args.only]
        carry_out(plan, indices, args.local_dir.expanduser(), args.remote_dir, private)


def _shard_count(args: argparse.Namespace) -> int:
    flag, listed = ("--layers", args.layers) if args.layers else ("--memory", args.memory)
    if listed is None and args.num_shards is None:
        raise P2PError("say how to cut: --num-shards N, --layers 8,12,10 or --memory 24,80.")
    if listed and args.num_shards not in (None, len(listed)):
        raise P2PError(f"--num-shards is {args.num_shards}, but {flag} has {len(listed)} entries.")
    count = len(listed) if listed else args.num_shards
    if not 0 < count <= MAX_LAYERS:
        raise P2PError(f"the number of shards must be from 1 to the layer count, not {count}.")
    return count


def layer_counts(text: str) -> tuple[int, ...]:
    if not re.fullmatch(r" *[0-9]{1,4} *(, *[0-9]{1,4} *)*", text):
        raise argparse.ArgumentTypeError(f"expected layer counts such as 8,12,10, not {text!r}")
    return tuple(map(int, text.split(",")))


def _gibibytes(text: str) -> tuple[float, ...]:
    found = [
        re.fullmatch(r" *([0-9]{0,6}\.?[0-9]{1,6}) *(G|GB|GiB)? *", word, re.IGNORECASE)
        for word in text.split(",")
    ]
    sizes = tuple(float(match[1]) if match else 0.0 for match in found)
    if 0 in sizes:
        raise argparse.ArgumentTypeError(f"expected GiB above 0, such as 24,80, not {text!r}")
    return sizes


def _table(plan: Plan) -> str:
    model = plan.checkpoint
    at = f" at {model.store.revision[:12]}" if model.store.revision else ""
    lines = [
        f"{model.store.name}{at}: {model.config.num_layers} layers of {model.dtype}, "
        f"cut {split_text(plan.split)}",
        f"{'shard':>5}  {'layers':>9}  {'weights':>10}  {'KV per token':>12}",
    ]
    for index in range(len(plan.split)):
        stage = plan.stage(index)
        layers = f"{stage.layers[0]}-{stage.layers[-1]}"
        kv = "unknown" if stage.kv_bytes_per_token is None else size_text(stage.kv_bytes_per_token)
        lines.append(f"{index:>5}  {layers:>9}  {size_text(stage.weight_bytes):>10}  {kv:>12}")
    if left := plan.left_out:
        more = f" and {len(left) - _MAX_LISTED} more" if len(left) > _MAX_LISTED else ""
        lines.append(f"left out: {', '.join(left[:_MAX_LISTED])}{more}")
    return "\n".join(lines)
