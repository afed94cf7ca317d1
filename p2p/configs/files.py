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

from p2p.configs.values import Unquoted, for_field, resolved
from p2p.errors import P2PError

MAX_BYTES = 256 * 1024
MAX_DEPTH = 32

M = TypeVar("M", bound=pydantic.BaseModel)


class _Loader(yaml.SafeLoader):
    """Leaves unquoted scalars as they were typed. See p2p.configs.values."""

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        tag = super().resolve(kind, value, implicit)
        is_unquoted = kind is yaml.ScalarNode and implicit[0]
        return "!unquoted" if is_unquoted and not tag.endswith((":null", ":merge")) else tag

    def construct_scalar(self, node: Any) -> str:
        """JSON escapes an emoji as two surrogates, which PyYAML leaves apart."""
        return (
            str(super().construct_scalar(node)).encode("utf-16", "surrogatepass").decode("utf-16")
        )

    def compose_mapping_node(self, anchor: Any) -> Any:
        """YAML would let the last of two lines win in silence."""
        node, seen = super().compose_mapping_node(anchor), set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(
                        problem=f"{key.value} is given twice", problem_mark=key.start_mark
                    )
                seen.add(key.value)
        return node


class _Yaml11Loader(_Loader):
    """YAML 1.1's types, except that 24:00:00 is a time and no number in base 60."""

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        tag = yaml.SafeLoader.resolve(self, kind, value, implicit)
        return self.DEFAULT_SCALAR_TAG if tag.endswith((":int", ":float")) and ":" in value else tag


_Loader.add_constructor("!unquoted", lambda _, node: Unquoted(node.value))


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
    """With YAML 1.2's types."""
    return dict(resolved(read_as_typed(path)))


def read_as_typed(path: str, yaml_1_1: bool = False) -> dict[Any, Any]:
    """For `parse_model`, where each field decides what its value means."""
    text = _read(path)
    # JSON may be indented with tabs, which YAML refuses; inside a JSON string a tab is escaped.
    if text.lstrip().startswith("{"):
        text = text.replace("\t", " ")
    try:
        _check_shape(text, path)
        config = yaml.load(text, _Yaml11Loader if yaml_1_1 else _Loader) or {}
    except yaml.MarkedYAMLError as error:
        line = f" line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = " It has no-break spaces, which YAML takes for letters." * ("\xa0" in text)
        raise P2PError(f"{path}{line}: not YAML or JSON ({error.problem}).{hint}") from None
    except (yaml.YAMLError, ValueError, LookupError, AttributeError) as error:  # as in !!bool x
        raise P2PError(f"{path}: not YAML or JSON ({str(error).splitlines()[0]}).") from None
    if not isinstance(config, dict):
        raise P2PError(f"{path} must hold settings as `name: value` lines.")
    return config


def read_model(path: str | Path, model: type[M]) -> M:
    return parse_model(read_as_typed(str(path)), model, path)


def parse_model(config: Mapping[Any, Any], model: type[M], path: str | Path) -> M:
    """A key may be spelt with dashes, and one with an empty value is not set."""
    values = {}
    for key, value in config.items():
        name = spelling(key)
        if name not in model.model_fields:
            hint = suggestion(name, model.model_fields)
            raise P2PError(f"{path}: {key} is not a key of this config. {hint}".strip())
        if value not in (None, ""):
            if name in values:
                raise P2PError(f"{path}: {name} is given twice. Keep one.")
            values[name] = for_field(value, model.model_fields[name].annotation)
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
    """The limits hold with every alias written out, or a short file could grow without end."""
    size = 0
    opened: list[tuple[str | None, int]] = []  # each open collection's anchor and start
    heights = [0]  # of what each holds so far
    anchors: dict[str | None, tuple[int, int]] = {}  # the size and height of each
    for event in yaml.parse(text):
        height = 0
        if isinstance(event, yaml.ScalarEvent):
            anchors[event.anchor] = max(1, len(event.value)), 0
            size += max(1, len(event.value))
        elif isinstance(event, yaml.AliasEvent):
            if any(anchor == event.anchor for anchor, _ in opened):
                raise P2PError(f"{path}: the alias *{event.anchor} lies in its own anchor.")
            length, height = anchors.get(event.anchor, (0, 0))
            size += length
        elif isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, size))
            heights.append(0)
            size += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            (anchor, start), height = opened.pop(), heights.pop() + 1
            anchors[anchor] = size - start, height
        heights[-1] = max(heights[-1], height)
        if len(opened) + height > MAX_DEPTH:
            raise P2PError(f"{path} is nested more than {MAX_DEPTH} deep.")
        if size > MAX_BYTES:
            raise P2PError(f"{path} is over {MAX_BYTES >> 10} KiB with its aliases written out.")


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
