"""What every message is built from."""

from typing import Annotated

import msgspec

Count = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]
Seconds = Annotated[float, msgspec.Meta(ge=0, le=1e6)]


class Wire(msgspec.Struct, array_like=True, forbid_unknown_fields=True):
    pass
