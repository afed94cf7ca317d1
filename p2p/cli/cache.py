"""`p2p cache`: the weights that this machine has fetched for pools."""

import argparse
import shutil
import time

from p2p.cli import flags
from p2p.errors import P2PError
from p2p.protocol.state import cleaned
from p2p.settings import load_settings
from p2p.shards.files import disk_errors, size_text
from p2p.shards.part_cache import PartCache
from p2p.shards.store import Cache


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "A running member fetches again whatever it next needs."
    parser.add_argument("action", nargs="?", choices=["list", "clear"], default="list")
    parser.add_argument("model", nargs="?", metavar="MODEL", help="this one alone")
    for name in ("download_dir", "cache_size"):
        flags.add_flag(parser, name)


@disk_errors()
def run(args: argparse.Namespace) -> None:
    settings = load_settings(vars(args) | {"model": None})
    cache = PartCache(Cache.at(settings.download_dir), settings.cache_bytes)
    models = [each for each in cache.models() if args.model in (None, each.model)]
    if args.model and not models:
        raise P2PError(f"the cache has nothing of {args.model}. `p2p cache list` names its models.")
    total = size_text(sum(each.size for each in models))
    if args.action == "clear":
        for path in (path for each in models for path in each.paths):
            path.unlink(missing_ok=True)
        if not args.model:
            shutil.rmtree(cache.folder / "models", ignore_errors=True)
        print(f"Deleted {total}.")
        return
    for each in models:
        day = time.strftime("%Y-%m-%d", time.localtime(each.used_at))
        print(f"{size_text(each.size):>10}  last used {day}  {cleaned(each.model)}")
    print(f"{total:>10}  of {size_text(cache.capacity())} at most, in {cache.folder}")
