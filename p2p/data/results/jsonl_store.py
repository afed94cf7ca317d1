"""Results as one file of lines, in the order in which they came."""

import os
from collections.abc import Callable, Iterator

from p2p.data.results import disk, responses
from p2p.data.results.layout import Layout
from p2p.data.results.responses import Result, Seen


def read(layout: Layout) -> Iterator[Result]:
    if layout.results.exists():
        with layout.results.open("rb") as file:
            yield from (result for _, result in responses.from_lines(file) if result)


class JsonlStore:
    def __init__(self, layout: Layout) -> None:
        self._layout, self._path = layout, layout.results
        self._file: disk.Appender | None = None

    def recover(self, take: Callable[[Result], bool], drop_errors: bool) -> None:
        """Offers each result to `take`, and leaves only whole lines of those that it took."""
        if not self._path.exists():
            return
        dropped, size, is_prefix, any_dropped = Seen(), 0, True, False
        with self._path.open("rb") as file:
            for number, (line, result) in enumerate(responses.from_lines(file)):
                if result and not (drop_errors and result.error) and take(result):
                    is_prefix = not any_dropped and line.endswith(b"\n")
                    size += len(line)
                else:
                    any_dropped = dropped.add(number)
        if not is_prefix:
            self._rewrite(dropped)
        elif any_dropped:  # This needs no free space.
            os.truncate(self._path, size)

    def _rewrite(self, dropped: Seen) -> None:
        draft = self._layout.own("draft")
        with self._path.open("rb") as old, disk.replacing(self._path, draft) as new:
            for number, line in enumerate(old):
                if number not in dropped:
                    new.write(line.rstrip(b"\r\n") + b"\n")

    def add(self, result: Result) -> None:
        if self._file is None:
            self._file = disk.Appender(self._path)
        self._file.add(responses.to_line(result))

    def checkpoint(self) -> None:
        """Another thread may call this while results are added."""
        if self._file:
            self._file.sync()

    def close(self) -> None:
        if file := self._file:
            self._file = None
            file.close()
