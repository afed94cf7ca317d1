"""`p2p pool`: picks one of its own commands. They run on the leader's machine."""

import argparse

from p2p.cli import flags
from p2p.node.pool.home import Home
from p2p.settings import load_settings

# Each is a module of this package with `add_arguments(parser)` and `run(args)`.
COMMANDS = {
    "status": "show who has joined, and what each holds and does",
    "invite": "print the invitation, or make a new one",
    "remove": "put a member out for good",
    "switch": "serve another model on the same members",
}


def add_pool_flag(parser: argparse.ArgumentParser) -> None:
    flags.add_flag(parser, "pool")


def home_from(args: argparse.Namespace) -> Home:
    return Home(load_settings({"pool": args.pool}).pool)
