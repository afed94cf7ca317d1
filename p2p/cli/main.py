"""The `p2p` command: picks a subcommand, and turns errors into messages and exit codes."""

import argparse
import importlib
import os
import signal
import sys
import threading
from collections.abc import Sequence
from importlib.metadata import version
from typing import NoReturn

from p2p import logs
from p2p.errors import P2PError
from p2p.settings_files import load_hub_variables

# Each is a module of this package with `add_arguments(parser)` and `run(args)`.
COMMANDS = {
    "generate": "run a stage of a pipeline; rank 0 answers the prompts",
    "serve": "run a stage of a pipeline; rank 0 is an OpenAI server",
    "shard": "cut a checkpoint into one shard per stage",
    "estimate": "predict whether a model fits some devices, and how fast it would run",
    "bench": "measure a pipeline beside its baselines, over emulated links or real ones",
    "selftest": "compare a split run with an unsplit one on this machine",
    "doctor": "check this machine and, run on every rank, the links between them",
    "id": "print the id and ticket that this machine's stage will have",
}
_TEARDOWN_S = 0.2


def with_dashes(argv: Sequence[str]) -> list[str]:
    """Spell `--top_p=0.9` as `--top-p=0.9`. Values stay as they are."""
    spelled = []
    for word in argv:
        name, equals, value = word.partition("=")
        is_flag = name.startswith("--") and name[2:].replace("-", "_").isidentifier()
        spelled.append(name.replace("_", "-") + equals + value if is_flag else word)
    return spelled


def program(argv: Sequence[str] | None = None) -> NoReturn:
    """`main`, as a whole process."""
    code = main(argv)
    if code != 0:
        # Results are saved and links closed by now. vLLM's own teardown waits for the device,
        # which after a failure may never answer.
        deadline = threading.Timer(_TEARDOWN_S, os._exit, [code])
        deadline.daemon = True
        deadline.start()
    sys.exit(code)


def main(argv: Sequence[str] | None = None) -> int:
    words = with_dashes(sys.argv[1:] if argv is None else argv)
    try:
        _run(words)
    except P2PError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt as interrupt:
        print("interrupted", file=sys.stderr)
        return 128 + (interrupt.args[0] if interrupt.args else signal.SIGINT)
    return 0


def _run(words: list[str]) -> None:
    load_hub_variables()
    parser = argparse.ArgumentParser(prog="p2p", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=version("p2p-vllm"))
    commands = parser.add_subparsers(dest="command", required=True)
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        if words[:1] == [name]:
            module = importlib.import_module(f"p2p.cli.{name}")
            module.add_arguments(command)
    args, others = parser.parse_known_args(words)
    if getattr(module, "TAKES_OTHER_FLAGS", False):
        args.other_flags = others
    elif others:
        parser.error(f"unrecognized arguments: {' '.join(others)}")

    logs.configure()
    # A script that starts ranks with `&` leaves SIGINT ignored, and Ctrl-C must end those too.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, _interrupt)
    module.run(args)


def _interrupt(number: int, _frame: object) -> None:
    raise KeyboardInterrupt(number)
