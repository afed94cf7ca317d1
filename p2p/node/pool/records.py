"""The activations that lately came to a node, or left the leader's, kept for audits.

They are in two files with no name, which go with the process. Once the newer holds all that the
leader may ask for, the older makes way for a new one.
"""

import os
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

import msgspec

from p2p.errors import P2PError
from p2p.protocol import evidence
from p2p.protocol.audit_messages import Excerpt, Receipt, Rows, Run, WantRows
from p2p.protocol.messages import Plan, Step

_MAX_ANSWER_BYTES = 64 * 2**20


@dataclass
class _File:
    file: IO[bytes]
    tokens: float = 0
    # By epoch, stage and step: where its receipt and its arrays begin, and its number of rows.
    places: dict[tuple[int, int, int], tuple[int, int, int]] = field(default_factory=dict)


class Records:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._files: list[_File] = []  # the newer first

    def keep(self, plan: Plan, stage: int, step: Step, receipt: Receipt) -> None:
        links = evidence.keepers(plan).count(evidence.keeper(plan, stage))
        try:
            if not self._files or self._files[0].tokens >= plan.kept_tokens:
                for old in self._files[1:]:
                    old.file.close()
                self._folder.mkdir(parents=True, exist_ok=True)
                self._files = [_File(tempfile.TemporaryFile(dir=self._folder)), *self._files[:1]]  # noqa: SIM115
            newer = self._files[0]
            newer.tokens += evidence.weight(step) / links
            start = newer.file.tell()
            place = start, start + newer.file.write(msgspec.msgpack.encode(receipt))
            newer.file.writelines(array.data for array in step.activations.values())
            newer.file.flush()
        except OSError as error:
            raise P2PError(
                f"cannot keep records for the pool's audits in {self._folder}: {error.strerror}. "
                "Free some of its disk, or set CACHE_DIR to another."
            ) from None
        newer.places[plan.epoch, stage, step.number] = *place, sum(step.num_tokens.values())

    def rows(self, want: WantRows) -> Rows:
        excerpts, room = [], _MAX_ANSWER_BYTES
        for run in want.runs:
            if room < 0 or (excerpt := self._excerpt(want, run)) is None:
                return Rows(want.number, [])
            excerpts.append(excerpt)
            room -= sum(map(len, excerpt.data))
        return Rows(want.number, excerpts)

    def _excerpt(self, want: WantRows, run: Run) -> Excerpt | None:
        for each in self._files:
            start, at, rows = each.places.get((want.epoch, want.stage, run.step), (0, 0, -1))
            if run.row + run.rows <= rows:
                number, data = each.file.fileno(), []
                receipt = msgspec.msgpack.decode(os.pread(number, at - start, start), type=Receipt)
                for size in (form.row_bytes for form in receipt.forms):
                    data.append(os.pread(number, run.rows * size, at + run.row * size))
                    at += rows * size
                return Excerpt(receipt, data)
        return None
