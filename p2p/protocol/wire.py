"""What every message is built from."""

from typing import Annotated

import msgspec

MAX_NAME_CHARS = 100

Count = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]
Seconds = Annotated[float, msgspec.Meta(ge=0, le=1e6)]
Epoch = Annotated[int, msgspec.Meta(ge=0, lt=2**62)]
Name = Annotated[str, msgspec.Meta(max_length=MAX_NAME_CHARS)]


class Wire(msgspec.Struct, array_like=True, forbid_unknown_fields=True):
    pass


class Value(msgspec.Struct, array_like=True, forbid_unknown_fields=True, frozen=True):
    """One that can be a key."""
