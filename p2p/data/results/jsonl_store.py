"""Results as one file of lines, in the order in which they came."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path

from p2p.data.results import disk, responses
from p2p.data.results.layout import Layout
from p2p.data.results.responses import Fate, Result, Seen


def read(layout: Layout) -> Iterator[Result]:
    if layout.results.exists():
        with layout.results.open("rb") as file:
            yield from (result for _, result in responses.from_lines(file) if result)


class JsonlStore:
    def __init__(self, path: Path, draft: Path, mode: int = 0o666) -> None:
        self._path, self._draft, self._mode = path, draft, mode
        self._file: disk.Appender | None = None

    def recover(
        self,
        judge: Callable[[Result], Fate],
        restate: Callable[[Result], object] = lambda _: None,
        put_aside: Callable[[Result], object] = lambda _: None,
        before_change: Callable[[], object] = lambda: None,
    ) -> None:
        """Leaves only whole lines, of the results that `judge` keeps."""
        if not self._path.exists():
            return
        dropped, moved, size = Seen(), Seen(), 0
        is_prefix, any_dropped, any_moved = True, False, False
        with self._path.open("rb") as file:
            for number, (line, result) in enumerate(responses.from_lines(file)):
                fate = judge(result) if result else Fate.DROP
                if fate is Fate.KEEP:
                    is_prefix = not any_dropped and line.endswith(b"\n")
                    size += len(line)
                elif fate is Fate.RESTATE:
                    any_moved = moved.add(number)
                else:
                    any_dropped = dropped.add(number)
                    if result and fate is Fate.SET_ASIDE:
                        put_aside(result)
        before_change()
        if any_moved or not is_prefix:
            with self._path.open("rb") as old, disk.replacing(self._path, self._draft) as new:
                for number, line in enumerate(old):
                    if number in moved:
                        restate(result := responses.from_line(disk.bare(line)))
                        new.write(responses.to_line(result))
                    elif number not in dropped:
                        new.write(line.rstrip(b"\r\n") + b"\n")
        elif any_dropped:  # This needs no free space.
            os.truncate(self._path, size)

    def add(self, result: Result) -> None:
        if self._file is None:
            self._file = disk.Appender(self._path, self._mode)
        self._file.add(responses.to_line(result))

    def checkpoint(self) -> None:
        """Another thread may call this while results are added."""
        if self._file:
            self._file.sync()

    def close(self) -> None:
        if file := self._file:
            self._file = None
            file.close()
