"""The gate's settings, as `p2p serve` and `p2p fleet` take them."""

import argparse
import json
import os
import re

from p2p.configs.files import read_dotenv
from p2p.errors import P2PError
from p2p.origins import ANY
from p2p.serve.refusals import KEY_VARIABLE

_ORIGIN = re.compile(r"[a-z][a-z0-9+.-]*://([\w.-]+|\[[0-9a-f:.]+\])(:\d+)?", re.ASCII)


def add_flag(parser: argparse._ActionsContainer) -> None:
    parser.add_argument(
        "--allowed-origins",
        metavar="URL",
        nargs="+",
        action="extend",
        help="other names of this server, and sites whose pages may call it",
    )


def allowed_origins(words: list[str] | None) -> list[str]:
    """As browsers spell them. A word may be a JSON list, which is how vLLM takes the flag."""
    given: list[object] = []
    for word in words or ():
        try:
            given += json.loads(word) if word.lstrip().startswith("[") else [word]
        except (ValueError, RecursionError):
            given.append(word)
    return [_origin(str(each)) for each in given]


def _origin(text: str) -> str:
    origin = text.strip().lower().removesuffix("/")
    if origin != ANY and not _ORIGIN.fullmatch(origin):
        raise P2PError(
            f"--allowed-origins has {text[:100]!r}. Give each as https://HOST or "
            "http://HOST:PORT, with no path."
        )
    return origin.removesuffix({"http": ":80", "https": ":443"}.get(origin.split(":")[0], ""))


def configured_key() -> str:
    """From the environment, or else from `.env`. Empty if neither has one."""
    return (os.environ.get(KEY_VARIABLE) or read_dotenv().get(KEY_VARIABLE) or "").strip()
