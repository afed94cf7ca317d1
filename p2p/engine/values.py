"""Encodes the arguments and answers of start-up calls, KV cache descriptions among them.

Those hold classes and instances. A peer can only name one from a closed registry of vLLM's KV
cache types; nothing is imported or called on its word.
"""

import dataclasses
import enum
from collections.abc import Iterator
from contextlib import suppress
from fractions import Fraction
from typing import Any

import msgspec
import torch
from vllm.model_executor.model_loader.utils import get_model_architecture
from vllm.v1 import kv_cache_interface
from vllm.v1.attention.backend import MultipleOf
from vllm.v1.attention.backends.registry import MambaAttentionBackendEnum
from vllm.v1.core.single_type_kv_cache_manager import SingleTypeKVCacheManager
from vllm.v1.worker.worker_base import CompilationTimes

from p2p.engine import arrays
from p2p.protocol.messages import ProtocolError


def pack(value: Any) -> bytes:
    return msgspec.msgpack.encode(_flatten(value))


def unpack(data: bytes, model_config: Any = None) -> Any:
    """A process that has not loaded the model gives its config, as it may define such classes."""
    try:
        tree = msgspec.msgpack.decode(data)
        if model_config is not None:
            with suppress(KeyError):
                return _build(tree, _registry())
            get_model_architecture(model_config)
        return _build(tree, _registry())
    except (ValueError, TypeError, KeyError, ArithmeticError, RecursionError) as error:
        raise ProtocolError(
            f"a peer sent a start-up value that is not allowed: {error!r}"
        ) from None


def _name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def _family(cls: Any) -> Iterator[type]:
    yield cls
    for child in cls.__subclasses__():
        yield from _family(child)


def _registry() -> dict[str, type]:
    """Built for each use, because loading a model can define its own specs and managers."""
    managers: list[Any] = list(_family(SingleTypeKVCacheManager))
    classes = [
        *(
            value
            for value in vars(kv_cache_interface).values()
            if isinstance(value, type) and value.__module__ == kv_cache_interface.__name__
        ),
        *_family(kv_cache_interface.KVCacheSpec),
        *managers,
        *(manager.Params for manager in managers),
        MambaAttentionBackendEnum,
        MultipleOf,
    ]
    return {_name(cls): cls for cls in classes}


def _flatten(value: Any) -> Any:
    match value:
        case enum.Enum():
            return ["enum", _name(type(value)), value.name]
        case None | bool() | int() | float() | str() | bytes():
            return value
        case torch.dtype():
            return ["dtype", arrays.dtype_name(value)]
        case Fraction():
            return ["fraction", value.numerator, value.denominator]
        case type():
            return ["class", _name(value)]
        case CompilationTimes():
            return ["times", *value]
        case list():
            return ["list", *map(_flatten, value)]
        case tuple():
            return ["tuple", *map(_flatten, value)]
        case frozenset():
            return ["set", *sorted(value)]
        case dict():
            return {key: _flatten(item) for key, item in value.items()}
    fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return ["record", _name(type(value)), _flatten(fields)]


def _build(tree: Any, registry: dict[str, Any]) -> Any:
    match tree:
        case None | bool() | int() | float() | str() | bytes():
            return tree
        case dict():
            return {key: _build(item, registry) for key, item in tree.items()}
        case ["list", *items]:
            return [_build(item, registry) for item in items]
        case ["tuple", *items]:
            return tuple(_build(item, registry) for item in items)
        case ["set", *items]:
            return frozenset(items)
        case ["dtype", name]:
            return arrays.DTYPES[name]
        case ["fraction", int(numerator), int(denominator)]:
            return Fraction(numerator, denominator)
        case ["times", *times]:
            return msgspec.convert(times, CompilationTimes)
        case ["class", name]:
            return registry[name]
        case ["enum", name, member] if issubclass(registry[name], enum.Enum):
            return registry[name].__members__[member]
        case ["record", name, dict(fields)]:
            # Field by field, since a constructor would derive again what rank 0 has since set.
            record = object.__new__(registry[name])
            for field in dataclasses.fields(record):
                object.__setattr__(record, field.name, _build(fields[field.name], registry))
            return record
    raise ValueError("unknown form")
