"""Makes a part's files say just what holds for the input as it is now."""

import stat
from collections.abc import Callable
from contextlib import closing
from typing import TYPE_CHECKING

from p2p.data.results.jsonl_store import JsonlStore
from p2p.data.results.layout import Layout
from p2p.data.results.ledger import Ledger, Share
from p2p.data.results.responses import Fate, Result

if TYPE_CHECKING:
    from p2p.data.results.parquet_store import ParquetStore


class Review:
    """An answer whose row has changed or gone is set aside, and comes back if the row does.

    It is written to its new place before it leaves the old one, so a kill loses nothing.
    """

    def __init__(self, layout: Layout, ledger: Ledger, share: Share) -> None:
        self._ledger, self._marks = ledger, share.marks
        self._aside = JsonlStore(layout.superseded, layout.own("draft"), _mode(layout))
        self.set_aside = self.brought_back = 0

    def is_current(self, result: Result) -> bool:
        return self._ledger.restate(result) and self._marks[result.index] == 1

    def run(
        self, store: "JsonlStore | ParquetStore", take: Callable[[Result], bool], drop_errors: bool
    ) -> None:
        """Offers each current result to `take`, which says whether its row had none yet."""

        def judge(result: Result) -> Fate:
            index, id = result.index, result.id
            if not self.is_current(result):
                return Fate.DROP if result.error else Fate.SET_ASIDE
            if (drop_errors and result.error) or not take(result):
                return Fate.DROP
            return Fate.KEEP if index == result.index and id == result.id else Fate.RESTATE

        def bring_back(result: Result) -> Fate:
            if not self.is_current(result):
                return Fate.KEEP
            if take(result):
                store.add(result)
                self.brought_back += 1
            return Fate.DROP

        def put_aside(result: Result) -> None:
            self._aside.add(result)
            self.set_aside += 1

        self._aside.recover(lambda _: Fate.KEEP)  # A kill may have torn its last line.
        with closing(self._aside):
            store.recover(judge, self._ledger.restate, put_aside, self._aside.checkpoint)
        with closing(store):
            self._aside.recover(bring_back, before_change=store.close)


def _mode(layout: Layout) -> int:
    """An answer is no more widely readable for being set aside."""
    files = [path for path in (layout.results, *layout.tables()) if path.exists()]
    return stat.S_IMODE(files[0].stat().st_mode) | stat.S_IWUSR if files else 0o666
