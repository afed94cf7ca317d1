"""The `p2p` command: picks a subcommand, and turns errors into messages and exit codes."""

import argparse
import importlib
import io
import os
import signal
import sys
from collections.abc import Sequence
from importlib.metadata import version
from typing import Any, NoReturn

from p2p import logs, telemetry
from p2p.configs.files import load_hub_variables
from p2p.errors import P2PError
from p2p.node import exits

# Each is a module of this package with `add_arguments(parser)` and `run(args)`,
# a package with such a module called `command`, or one with COMMANDS of its own.
COMMANDS = {
    "generate": "run a stage of a pipeline; rank 0 answers the prompts",
    "serve": "run a stage of a pipeline; rank 0 is an OpenAI server",
    "join": "offer this machine to a pool, with the invitation that its leader printed",
    "pool": "at a pool's leader: show it, invite, remove a member, or switch the model",
    "cache": "list or clear the weights that this machine has fetched for pools",
    "batch": "answer many rows with none lost, in one worker or across SLURM jobs",
    "fleet": "one OpenAI endpoint in front of replicas that follow the load",
    "shard": "cut a checkpoint into one shard per stage",
    "estimate": "predict whether a model fits some devices, and how fast it would run",
    "bench": "measure a pipeline beside its baselines, over emulated links or real ones",
    "selftest": "compare a split run with an unsplit one on this machine",
    "doctor": "check this machine and, run on every rank, the links between them",
    "srun": "run a command once on each node of this SLURM job, with all that the job has there",
    "roster": "make the roster and keys of a pipeline that spans sites",
    "id": "print the id and ticket that this machine's stage will have",
}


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
    if sys.getfilesystemencoding() == "ascii":
        # Then no path, argument or line of a child's output could hold any other character.
        os.environ["PYTHONUTF8"] = "1"
        os.execv(sys.executable, [sys.executable, "-X", "utf8", *sys.orig_argv[1:]])
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A locale may lack a character.
    exits.run(lambda: main(argv))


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
    telemetry.turn_off()
    parser = argparse.ArgumentParser(prog="p2p", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=version("p2p-vllm"))
    module = _add_commands(parser, COMMANDS, "p2p.cli", words)
    args, others = parser.parse_known_args(words)
    if getattr(module, "TAKES_OTHER_FLAGS", False):
        args.other_flags = others
    elif others:
        parser.error(f"unrecognized arguments: {' '.join(others)}")

    logs.configure()
    exits.interrupt_on_signals()
    module.run(args)


def _add_commands(
    parser: argparse.ArgumentParser, summaries: dict[str, str], package: str, words: list[str]
) -> Any:
    """Returns the module that `words` name, the only one to be imported."""
    commands, chosen = parser.add_subparsers(dest="command", required=True), None
    for name, summary in summaries.items():
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        if words[:1] == [name]:
            chosen = importlib.import_module(f"{package}.{name}")
            if hasattr(chosen, "COMMANDS"):
                chosen = _add_commands(command, chosen.COMMANDS, chosen.__name__, words[1:])
            else:
                if hasattr(chosen, "__path__"):
                    chosen = importlib.import_module(f"{chosen.__name__}.command")
                chosen.add_arguments(command)
    return chosen
