"""The flags that stand for settings. Values stay text: p2p.settings checks them."""

import argparse
import json
from typing import Any

from p2p.settings import Settings, declared, load_settings


def add_flag(group: argparse._ActionsContainer, name: str) -> None:
    field, shown = Settings.model_fields[name], declared.shown(name)
    if shown.value is None:
        return
    notes = [f"default: {field.default}"] * bool(field.default) + [shown.variable]
    note = "; ".join(filter(None, notes))
    options: dict[str, Any] = {"help": f"{field.description}{f' ({note})' * bool(note)}"}
    if not shown.value:
        options["action"] = argparse.BooleanOptionalAction
    elif shown.value.endswith("...") and "," not in shown.value:
        options |= {"metavar": shown.value.removesuffix("..."), "nargs": "+", "action": "extend"}
    else:
        options["metavar"] = shown.value
    short = ["-tp"] * (name == "tensor_parallel_size")
    group.add_argument("--" + name.replace("_", "-"), *short, **options)


def add_group(parser: argparse.ArgumentParser, settings: declared.Group) -> argparse._ArgumentGroup:
    group = parser.add_argument_group(settings.title, settings.about)
    for name in settings.names:
        add_flag(group, name)
    return group


def add_model_flags(parser: argparse.ArgumentParser) -> None:
    add_group(parser, declared.MODEL)
    add_other_settings(add_group(parser, declared.ENGINE))


def add_other_settings(group: argparse._ArgumentGroup) -> None:
    group.add_argument(
        "--engine-arg",
        metavar="NAME=VALUE",
        type=_engine_arg,
        action="append",
        help="any other vLLM engine argument; VALUE is JSON or plain text; may be repeated",
    )
    group.add_argument("--config", metavar="FILE", help="a YAML or JSON file of settings")


def add_ring_flags(parser: argparse.ArgumentParser) -> None:
    for settings in (declared.PIPELINE, declared.RECOVERY, declared.SPECULATION):
        add_group(parser, settings)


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
