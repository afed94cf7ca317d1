"""Reads the files that hold settings: `.env` in the working folder, and `--config`."""

import difflib
import io
import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import pydantic
import yaml
from dotenv import dotenv_values

from p2p.errors import P2PError

MAX_BYTES = 256 * 1024
MAX_DEPTH = 32

M = TypeVar("M", bound=pydantic.BaseModel)


class _Loader(yaml.SafeLoader):
    """YAML 1.1 reads 24:00:00 as a number in base 60. Here it stays the time that was meant."""

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        if node.tag.endswith((":int", ":float")) and ":" in node.value:
            return node.value
        return super().construct_object(node, deep)

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        """YAML would let the last of two lines win in silence."""
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(
                        problem=f"{key.value} is given twice", problem_mark=key.start_mark
                    )
                seen.add(key.value)
        return super().construct_mapping(node, deep)


def read_dotenv() -> dict[str, str]:
    if not Path(".env").is_file():
        return {}
    values = dotenv_values(stream=io.StringIO(_read(".env")))
    return {name: value for name, value in values.items() if value}


def load_hub_variables() -> None:
    """huggingface_hub reads the environment alone, and only when it is first imported."""
    for name, value in read_dotenv().items():
        if name.startswith("HF_") or name == "CACHE_DIR":
            os.environ.setdefault(name, value)


def read_config(path: str) -> dict[Any, Any]:
    text = _read(path)
    # JSON may be indented with tabs, which YAML refuses; inside a JSON string a tab is escaped.
    if text.lstrip().startswith("{"):
        text = text.replace("\t", " ")
    try:
        _check_shape(text, path)
        config = yaml.load(text, _Loader) or {}
    except yaml.MarkedYAMLError as error:
        line = f" line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise P2PError(f"{path}{line}: not YAML or JSON ({error.problem}).") from None
    except (yaml.YAMLError, ValueError) as error:
        raise P2PError(f"{path}: not YAML or JSON ({str(error).splitlines()[0]}).") from None
    if not isinstance(config, dict):
        raise P2PError(f"{path} must hold settings as `name: value` lines.")
    return config


def read_model(path: str | Path, model: type[M]) -> M:
    return parse_model(read_config(str(path)), model, path)


def parse_model(config: Mapping[Any, Any], model: type[M], path: str | Path) -> M:
    """A key may be spelt with dashes, and one with an empty value is not set."""
    values = {}
    for key, value in config.items():
        name = spelling(key)
        if name not in model.model_fields:
            hint = suggestion(name, model.model_fields)
            raise P2PError(f"{path}: {key} is not a key of this config. {hint}".strip())
        if value not in (None, ""):
            values[name] = value
    try:
        return model.model_validate(values)
    except pydantic.ValidationError as error:
        problem = error.errors()[0]
        key, *inner = problem["loc"] or ("",)
        cause = problem["msg"].removeprefix("Value error, ").rstrip(".")
        if not key:
            raise P2PError(f"{path}: {cause}.") from None
        if problem["type"] == "missing" and not inner:
            raise P2PError(f"{path}: {key} is not set, and is needed.") from None
        value = values.get(str(key))
        # A map or a list may hold a secret.
        shown = "not valid" if isinstance(value, dict | list) else repr(value)[:80]
        place = f"{key}.{inner[0]}" if inner and isinstance(value, dict) else key
        raise P2PError(f"{path}: {place} is {shown}: {cause}.") from None


def spelling(key: object) -> str:
    return str(key).strip().lower().replace("-", "_")


def suggestion(name: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(name, list(known), 1)
    return f"Did you mean {close[0]}?" if close else ""


def _check_shape(text: str, path: str) -> None:
    depth = 0
    for event in yaml.parse(text):
        # Aliases could make a short file expand without limit.
        if isinstance(event, yaml.AliasEvent):
            raise P2PError(f"{path} uses a YAML alias (*name). Write the value out.")
        depth += isinstance(event, yaml.CollectionStartEvent)
        depth -= isinstance(event, yaml.CollectionEndEvent)
        if depth > MAX_DEPTH:
            raise P2PError(f"{path} is nested more than {MAX_DEPTH} deep.")


def _read(path: str) -> str:
    try:
        with Path(path).expanduser().open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise P2PError(f"cannot read {path}: {error.strerror}.") from None
    if len(data) > MAX_BYTES:
        raise P2PError(f"{path} is longer than a file of settings may be ({MAX_BYTES >> 10} KiB).")
    try:
        return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
    except UnicodeError:
        raise P2PError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
