"""The flags that name a command's input, and the requests that they stand for."""

import argparse
import logging
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

import msgspec

from p2p.cli import flags
from p2p.data import fields
from p2p.data.spec import Data, Kind
from p2p.data.values import located
from p2p.errors import P2PError
from p2p.settings import DEFAULT_MODEL, Settings
from p2p.settings.declared import SAMPLING

if TYPE_CHECKING:
    from p2p.data.prompts import Requests

log = logging.getLogger(__name__)

EXAMPLE_PROMPT = "Why is the sky blue? Answer in two sentences."
EXAMPLE_SAMPLING = {"temperature": 0.2, "max_tokens": 256}
SOURCES = "a file, a folder, a glob in quotes, or a dataset's name on the Hub"


def json_object(text: str) -> dict[str, Any]:
    with suppress(msgspec.DecodeError, ValueError, RecursionError):
        return msgspec.json.decode(_as_utf8(text), type=dict)
    raise argparse.ArgumentTypeError("it takes a JSON object in quotes, such as '{\"a\": 1}'")


def _as_utf8(word: str) -> str:
    """In an ASCII locale, Python leaves the other bytes of a command line undecoded."""
    return word.encode(errors="surrogateescape").decode(errors="surrogateescape")


_JSON: dict[str, Any] = {"type": json_object, "metavar": "JSON"}
_NAME = {"type": _as_utf8, "metavar": "NAME"}
_READING_FLAGS: dict[str, dict[str, Any]] = {
    "input_format": {"choices": get_args(Kind), "help": "(default: by the name's suffix)"},
    "dataset_kwargs": _JSON | {"help": "for the reader: encoding, delimiter, split, ..."},
    "id_column": _NAME | {"help": "(default: custom_id, id, or the row's position)"},
    "input_column": _NAME | {"help": "(default: prompt or messages)"},
    "udf": {"metavar": "FILE:NAME", "help": "a function that takes a row and returns the row"},
    "udf_kwargs": _JSON | {"help": "its other arguments"},
}


def add_reading_flags(group: argparse._ArgumentGroup) -> None:
    for name, options in _READING_FLAGS.items():
        group.add_argument("--" + name.replace("_", "-"), **options)


def add_request_flags(parser: argparse.ArgumentParser) -> argparse._ArgumentGroup:
    group = parser.add_argument_group("requests", SAMPLING.about)
    for name in ("chat", *SAMPLING.names):
        flags.add_flag(group, name)
    about = "a system message for the rows that have none; it makes text a chat"
    group.add_argument("--system", type=_as_utf8, metavar="TEXT", help=about)
    group.add_argument("--request-values", **_JSON, help="any others, as a row would give them")
    return group


def flagged_values(args: argparse.Namespace) -> dict[str, Any]:
    """The request values that have a flag of their own on the command line."""
    values = {}
    for name in SAMPLING.names:
        if (text := getattr(args, name)) is not None:
            with located("--" + name.replace("_", "-")):
                values[name] = fields.convert(name, name, text)
    return values


def data_from(args: argparse.Namespace, path: str) -> Data:
    file, _, name = (args.udf or "").rpartition(":")
    if (args.udf or args.udf_kwargs) and not (file and name):
        raise P2PError("--udf takes a file and a function in it, as in udf.py:add_prompt.")
    return Data(
        path=path,
        model="",
        kind=args.input_format,
        loader_arguments=args.dataset_kwargs or {},
        id_column=args.id_column,
        input_column=args.input_column,
        udf_file=Path(file).expanduser() if file else None,
        udf_name=name or None,
        udf_arguments=args.udf_kwargs or {},
        system=args.system,
        server=None,
    )


def add_prompt_flags(group: argparse._ArgumentGroup) -> None:
    source = group.add_mutually_exclusive_group().add_argument
    source("--prompts", metavar="TEXT", type=_as_utf8, nargs="+", action="extend")
    source("--prompt-file", "--input", "-i", metavar="FILE", help=f"{SOURCES}; - is stdin")
    add_reading_flags(group)


def given(args: argparse.Namespace) -> list[str]:
    """The names of the input flags on the command line."""
    names = ("prompts", "prompt_file", "system", "request_values", *_READING_FLAGS)
    return [name for name in names if getattr(args, name) is not None]


def requests_from(
    args: argparse.Namespace, settings: Settings
) -> tuple["Requests", dict[str, Any]]:
    """The requests, and the sampling values for whatever a row leaves out."""
    from p2p.data.prompts import Requests, read_requests, requests_from_texts
    from p2p.data.sampling import check_sampling

    sampling = check_sampling((args.request_values or {}) | settings.sampling, "the sampling flags")
    if args.prompt_file == "":
        raise P2PError("--prompt-file cannot be empty.")
    if args.prompt_file is not None:
        data = data_from(args, args.prompt_file)
        return read_requests(data, chat=settings.chat, defaults=sampling), sampling
    if unused := [name for name in given(args) if name in _READING_FLAGS]:
        raise P2PError(f"--{unused[0].replace('_', '-')} needs --prompt-file.")
    if args.prompts is not None:
        requests = requests_from_texts(args.prompts, chat=settings.chat, system=args.system)
        return Requests(requests), sampling
    log.info("no --prompts or --prompt-file: running an example")
    chat = settings.chat or settings.model == DEFAULT_MODEL
    requests = requests_from_texts([EXAMPLE_PROMPT], chat=chat, system=args.system)
    return Requests(requests), EXAMPLE_SAMPLING | sampling
