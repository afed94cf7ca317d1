"""What results were made from. Every resume checks it, so that no file mixes two kinds."""

import json
import logging
import re
from collections.abc import Mapping
from typing import Any

import msgspec
from blake3 import blake3

from p2p.errors import P2PError

log = logging.getLogger(__name__)

ABSENT = "none"
BEGUN_IN_VERSION_1 = "format#first"  # a fact of results that began in version 1 of their format
FINGERPRINT_PREFIX = "p2p-"  # before an origin's id, in a server's `system_fingerprint`
_DIGEST = re.compile(r"[0-9a-f]{16}|[0-9a-f]{32}")


class Origin(msgspec.Struct, frozen=True):
    """Values, or digests of them, under the names that a user knows.

    A fact counts where both sides know it. One with `#` in its name is known only for some ways of
    keeping the same model, such as whole or cut. A setting that is left out has its default.
    """

    facts: dict[str, str] = {}
    settings: dict[str, str] | None = None  # None: version 1 of the formats recorded none

    def knowing(self, facts: Mapping[str, str]) -> "Origin":
        return Origin({**self.facts, **facts}, self.settings)

    @property
    def id(self) -> str:
        """The same wherever the model lies, and however it is cut."""
        facts = {k: v for k, v in self.facts.items() if "#" not in k and v != ABSENT}
        return digest([facts, self.settings])

    def resumed_by(
        self, now: "Origin", place: object, otherwise: str, in_version_1: Mapping[str, str] = {}
    ) -> "Origin":
        """The record to keep from here on. Refuses a `now` that differs from this one.

        `in_version_1` has the facts that only version 1 kept, or that it wrote in another way.
        """
        facts = now.facts | (dict(in_version_1) if self.settings is None else {})
        pairs = {
            f"the {name.partition('#')[0]}": (then, facts[name])
            for name, then in self.facts.items()
            if facts.get(name, then) != then
        }
        if self.settings is not None and now.settings is not None:
            for name in sorted(self.settings.keys() | now.settings.keys()):
                pairs[name] = (
                    self.settings.get(name, "the default"),
                    now.settings.get(name, "the default"),
                )
        if changes := [_change(name, *pair) for name, pair in pairs.items() if pair[0] != pair[1]]:
            raise P2PError(
                f"{' and '.join(changes)} changed since the results in {place} were begun, and "
                f"they must belong together. Undo that to resume, or {otherwise.rstrip('. ')}."
            )
        if self.settings is None:
            return now.knowing({BEGUN_IN_VERSION_1: "1"})
        return self.knowing(now.facts)


def digest(value: Any) -> str:
    return blake3(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest(8)


def warn_unrecorded(place: object) -> None:
    log.warning(
        "%s is from a release that did not record the whole model and its settings. Those of now "
        "are taken to be the same, and recorded.",
        place,
    )


def _change(name: str, then: str, now: str) -> str:
    is_opaque = _DIGEST.fullmatch(then) or _DIGEST.fullmatch(now)
    return name if is_opaque else f"{name} (from {then} to {now})"
