"""Reads the flags of `vllm serve` with vLLM's own parser."""

import argparse
import dataclasses
import difflib
import json
from collections.abc import Callable
from typing import Any, NoReturn

from vllm.engine.arg_utils import EngineArgs
from vllm.entrypoints.common import cli_args
from vllm.utils.argparse_utils import FlexibleArgumentParser

from p2p.engine import failures
from p2p.errors import P2PError

_REFUSED = {
    "headless": "a rank above 0 has no server anyway",
    "api_server_count": "there is one server process",
    "grpc": "only HTTP is served",
    "grpc_port": "only HTTP is served",
    "uds": "use --host and --port",
    "lora_modules": "give it by its whole name",
    "data_parallel_size": "`p2p fleet` and `p2p batch run` start several replicas",
    "enable_fault_tolerance": "a ring recovers by itself",
    "allowed_origins": "give it by its whole name, on the command line",
    "model_tag": "give the model first, or with --model",
}


class _Parser(FlexibleArgumentParser):
    def error(self, message: str) -> NoReturn:
        # It may quote a misspelt flag's value, which may be a key.
        hint = ""
        if message.startswith("unrecognized arguments"):
            names = [word.partition("=")[0] for word in message.split() if word.startswith("-")]
            message = f"unrecognized arguments: {' '.join(names)}"
            for close in difflib.get_close_matches(
                "".join(names[:1]), self._option_string_actions, 1
            ):
                hint = f" Did you mean {close}?"
        raise P2PError(f"{message}.{hint} See `p2p serve --help`, and `vllm serve --help=all`.")


def parse(flags: list[str], is_verbose: bool) -> tuple[argparse.Namespace, dict[str, Any]]:
    """All of the server's arguments, and the engine's options among those that were given."""
    parser = cli_args.make_arg_parser(_Parser())
    parser.set_defaults(sse_keep_alive_interval=15)
    if not is_verbose:
        parser.set_defaults(uvicorn_log_level="warning")
    defaults = vars(parser.parse_args([]))
    typed: dict[str, str] = {}
    for action in parser._actions:
        if action.type is not None:
            action.type = _noting(typed, action.dest, action.type)
    args = parser.parse_args(flags)
    given = {name: value for name, value in vars(args).items() if value != defaults[name]}
    if typed.get("reasoning_parser"):  # `none` gives the default's value, and yet is a choice
        given["reasoning_parser"] = args.reasoning_parser
    for name in given.keys() & _REFUSED.keys():
        flag = "a value with no flag" if name == "model_tag" else "--" + name.replace("_", "-")
        raise P2PError(f"{flag} cannot be used: {_REFUSED[name]}.")
    try:
        cli_args.validate_parsed_serve_args(args)
        cli_args.init_parser_plugin(args)
        cli_args.validate_api_server_args(args)
    except (ValueError, TypeError, KeyError) as error:
        raise P2PError(failures.describe(error).strip("'").removeprefix("Error: ")) from None
    names = given.keys() & {field.name for field in dataclasses.fields(EngineArgs)}
    return args, {name: _plain(given[name], typed.get(name)) for name in names}


def _noting(typed: dict[str, str], name: str, convert: Any) -> Callable[[str], Any]:
    def note(text: str) -> Any:
        typed[name] = text
        return convert(text)

    note.__name__ = getattr(convert, "__name__", "")
    return note


def _plain(value: Any, text: str | None) -> Any:
    """As `--engine-arg` would give it."""
    return json.loads(text or "{}") if dataclasses.is_dataclass(value) else value
