"""The flags that name a command's input, and the requests that they stand for."""

import argparse
import logging
from typing import Any

from p2p.data.prompts import Request, read_requests, requests_from_texts
from p2p.data.sampling import check_sampling
from p2p.settings import DEFAULT_MODEL, Settings

log = logging.getLogger(__name__)

EXAMPLE_PROMPT = "Why is the sky blue? Answer in two sentences."
EXAMPLE_SAMPLING = {"temperature": 0.2, "max_tokens": 256}


def add_prompt_flags(group: argparse._ArgumentGroup) -> None:
    source = group.add_mutually_exclusive_group().add_argument
    source("--prompts", metavar="TEXT", nargs="+", action="extend")
    source("--prompt-file", metavar="FILE", help="JSON, JSON Lines or plain text; - is stdin")
    add = group.add_argument
    add("--chat", action="store_const", const=True, help="apply the chat template to each prompt")


def requests_from(
    args: argparse.Namespace, settings: Settings
) -> tuple[list[Request], dict[str, Any]]:
    """The requests, and the sampling values for whatever a row leaves out."""
    sampling = check_sampling(settings.sampling, "the sampling flags")
    if args.prompt_file is not None:
        requests = read_requests(args.prompt_file, chat=settings.chat)
    elif args.prompts is not None:
        requests = requests_from_texts(args.prompts, chat=settings.chat)
    else:
        log.info("no --prompts or --prompt-file: running an example")
        chat = settings.chat or settings.model == DEFAULT_MODEL
        requests = requests_from_texts([EXAMPLE_PROMPT], chat=chat)
        sampling = EXAMPLE_SAMPLING | sampling
    for request in requests:
        if request.sampling:
            check_sampling(sampling | request.sampling, f"{request.where}, with the sampling flags")
    return requests, sampling
