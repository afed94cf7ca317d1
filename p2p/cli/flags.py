"""The flags that stand for settings. Values stay text: p2p.settings checks them."""

import argparse
import json
from typing import Any

from p2p.settings import DEFAULT_MODEL, Settings, load_settings

_SWITCH = argparse.BooleanOptionalAction


def add_model_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("model")
    add = group.add_argument
    add(
        "--model",
        help="a shard, a folder of shards or a whole model, as a folder or a Hub name "
        f"(default: {DEFAULT_MODEL})",
    )
    add("--revision", help="a branch, tag or commit on the Hub")
    add("--layers", metavar="A,B,...", help="each stage's layer count, for a whole model")
    add("--download-dir", metavar="DIR", help="where models are cached (CACHE_DIR)")

    group = parser.add_argument_group("engine", "The first four are rank 0's to decide for all.")
    add = group.add_argument
    add("--dtype", help="auto, bfloat16, float16 or float32")
    add("--max-model-len", metavar="N", help="longest prompt plus answer, or auto for what fits")
    add("--max-num-seqs", metavar="N", help="most requests running at once")
    add("--max-num-batched-tokens", metavar="N", help="most tokens in a step")
    add("--gpu-memory-utilization", metavar="SHARE", help="of the GPU's memory, 0 to 1")
    add("--trust-remote-code", action=_SWITCH, help="run the model's own code")
    add("--enforce-eager", action=_SWITCH, help="no compiling, no CUDA graphs")
    add("--tensor-parallel-size", "-tp", metavar="N", help="this stage's GPUs, or auto for all")
    add(
        "--engine-arg",
        metavar="NAME=VALUE",
        type=_engine_arg,
        action="append",
        help="any other vLLM engine argument; VALUE is JSON or plain text; may be repeated",
    )
    add("--log-level", help="debug, info, warning or error, for vLLM too")
    add("--config", metavar="FILE", help="a YAML or JSON file of settings")


def add_ring_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("pipeline").add_argument
    add("--stages", metavar="N", help="run a whole pipeline of N stages on this machine")
    add("--rank", metavar="N", help="this stage, from 0 (RANK)")
    add("--world-size", metavar="N", help="the number of stages (WORLD_SIZE)")
    add("--local-rank", metavar="N", help="which of the visible GPUs (LOCAL_RANK)")
    add("--iroh-peer-id", metavar="PEER", help="the next stage's ticket or id (IROH_PEER_ID)")
    add("--iroh-seed", metavar="N", help="derive the key from a number (IROH_SEED)")
    add("--iroh-port", metavar="PORT", help="the UDP port to bind (IROH_PORT)")
    add("--iroh-relay", metavar="RELAY", help="default, off or a URL (IROH_RELAY)")
    add("--relay-ca", metavar="FILE", help="a private CA that signed the relay (P2P_RELAY_CA)")
    add("--relay-address", metavar="HOST:PORT", help="a port that is forwarded to the relay")
    add("--key-file", metavar="FILE", help="where the key is kept (P2P_KEY_FILE)")
    add("--rendezvous", metavar="DIR", help="a folder that all stages see (P2P_RENDEZVOUS)")
    add("--roster", metavar="FILE", help="every stage's id, from `p2p roster init` (P2P_ROSTER)")
    add("--keys", metavar="DIR", help="this site's keys (default: keys/ beside the roster)")
    add("--first-rank", metavar="N", help="where this site starts on the roster; RANK is added")
    add("--interface", metavar="NAME", help="link through this network interface alone")
    add("--join-timeout", metavar="SECONDS", help="how long to wait for the others (default: 7200)")
    add("--steps-in-flight", metavar="N", help="1 is lockstep (default: as the ring needs)")
    add("--activations", metavar="KIND", help="exact (the default), or int8 for half the bytes")

    add = parser.add_argument_group("recovery", "All in seconds.").add_argument
    for flag, meaning in (
        ("--rejoin-timeout", "how long to wait for a lost stage; 0 ends the run at once"),
        ("--silence-timeout", "after which a silent stage counts as lost"),
        ("--step-timeout", "after which a step counts as frozen"),
        ("--load-timeout", "the same for loading or compiling"),
        ("--drain-timeout", "how long running requests get after Ctrl-C or SIGTERM"),
    ):
        default = Settings.model_fields[flag[2:].replace("-", "_")].default
        add(flag, metavar="SECONDS", help=f"{meaning} (default: {default})")

    about = "Guess several tokens and check them in one trip. Rank 0 decides; output is unchanged."
    add = parser.add_argument_group("speculation", about).add_argument
    add("--speculate", metavar="HOW", help="ngram guesses from the request's own text; or off")
    add("--draft-model", metavar="MODEL", help="a small model that guesses, on the last stage")
    add("--draft-tokens", metavar="N", help="the most guesses in a trip; fewer go where that pays")


def add_sampling_flags(parser: argparse.ArgumentParser) -> None:
    about = "A row's own value comes first, then these, then the model's generation config."
    add = parser.add_argument_group("sampling", about).add_argument
    add("--n", metavar="N", help="completions for each prompt")
    add("--temperature", metavar="X", help="0 is greedy")
    for name in ("top-p", "min-p", "presence-penalty", "frequency-penalty", "repetition-penalty"):
        add(f"--{name}", metavar="X")
    add("--top-k", metavar="N")
    add("--max-tokens", metavar="N", help="default: until the answer ends or the context is full")
    add("--min-tokens", metavar="N")
    add("--seed", metavar="N")
    add("--stop", metavar="TEXT", nargs="+", action="extend", help="end an answer at any of these")
    add("--logprobs", metavar="N", help="report each token's logprob and the N likeliest")


def settings_from(args: argparse.Namespace, gpus: int | None = None) -> Settings:
    engine_args = args.engine_arg and dict(args.engine_arg)
    return load_settings(vars(args) | {"engine_args": engine_args}, args.config, gpus)


def _engine_arg(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    name = name.strip().lstrip("-").replace("-", "_")
    if not equals:
        return name, True
    try:
        return name, json.loads(value.lower() if value in ("True", "False") else value)
    except (ValueError, RecursionError):
        if value.lstrip().startswith(("{", "[")):
            raise argparse.ArgumentTypeError(f"the value of {name} is not valid JSON") from None
        return name, value
