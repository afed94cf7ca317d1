"""The columns that an export adds to its input's."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from p2p.batch.export import choices, stored
from p2p.batch.export.choices import Shape
from p2p.batch.export.json_text import json_text
from p2p.batch.export.sorting import Sorted
from p2p.data.results import columns
from p2p.data.results.layout import Layout
from p2p.data.results.ledger import Ledger

_IF_ANY = ("prompt_token_ids", "function_output", "turns")


@dataclass
class Counts:
    """Of input rows. With --replicate, each worker's count."""

    succeeded: int = 0
    failed: int = 0
    unfinished: int = 0
    stale: int = 0  # results of rows that have since changed, or are gone


class Answers:
    """Each current result once. `spool` takes about their size."""

    def __init__(
        self, ledger: Ledger, layouts: Sequence[Layout], replicate: bool, spool: IO[bytes]
    ) -> None:
        self._ledger, self._replicate, self.counts = ledger, replicate, Counts()
        self._positions = ledger.rows.positions
        self._filled: set[str] = set()  # the columns that have a value somewhere
        self._widths: set[int] = set()  # of embeddings
        nothing = columns.schema(str).append(pa.field("text", pa.string())).empty_table()
        self._sorted = Sorted(spool, self._typed(nothing, np.empty(0, np.int64), 0).schema)
        is_seen = np.zeros(ledger.rows.total, bool)
        for layout in layouts:
            if replicate:
                is_seen[:] = False
            for table in stored.read(layout):
                self._add(table, layout.part, is_seen)
        expected = ledger.rows.total * (len(layouts) if replicate else 1)
        self.counts.unfinished = expected - self.counts.succeeded - self.counts.failed

    def _add(self, table: pa.Table, rank: int, is_seen: np.ndarray) -> None:
        now = self._ledger.indexes(table["key"].fill_null(0).to_numpy(), table["index"].to_numpy())
        self.counts.stale += int(np.count_nonzero(now < 0))
        indexes, firsts = np.unique(now, return_index=True)
        firsts = firsts[indexes >= 0]
        kept = np.sort(firsts[~is_seen[now[firsts]]])
        is_seen[now[kept]] = True
        typed = self._typed(table if len(kept) == len(now) else table.take(kept), now[kept], rank)
        self.counts.succeeded += (succeeded := typed["error"].null_count)
        self.counts.failed += len(kept) - succeeded
        self._filled |= {name for name in typed.column_names if typed[name].null_count < len(kept)}
        widths = pc.list_value_length(pc.list_flatten(typed["embeddings"]))
        self._widths.update(widths.drop_null().unique().to_pylist())
        self._sorted.add(typed)

    def _typed(self, table: pa.Table, indexes: np.ndarray, rank: int) -> pa.Table:
        """A row for each result."""
        response = table["response"].combine_chunks()
        ids, names = table["id"].cast(pa.string()), self._ledger.rows.names[indexes]
        is_position = pc.and_(pa.array(names < 0), ids.is_valid())
        counts, is_answered = table["counts"], response.is_valid()
        tokens = {
            name: pc.if_else(is_answered, pc.struct_field(counts, name).fill_null(0), None)
            for name in ("prompt_tokens", "completion_tokens")
        }
        return pa.table(
            {
                "index": indexes,
                "worker_rank": np.full_like(indexes, rank),
                "row_id": pc.if_else(is_position, pa.array(-1 - names).cast(pa.string()), ids),
                "choices": choices.of_text(response),
                "embeddings": choices.of_embeddings(response),
                "prompt_token_ids": choices.prompt_token_ids(response),
                **tokens,
                "function_output": table["output"],
                "turns": table["turns"],
                "response": table["text"],
                "error": json_text(table["error"].combine_chunks()),
            }
        )

    def tables(self, shape: Shape) -> Iterator[tuple[list[int], pa.Table]]:
        """In the input's order, each with the indexes of its rows. There is one at least."""
        is_empty = not (self.counts.succeeded or self.counts.failed)
        for table in [self._sorted.schema.empty_table()] if is_empty else self._sorted:
            yield self._shaped(table, shape)

    def _shaped(self, table: pa.Table, shape: Shape) -> tuple[list[int], pa.Table]:
        texts, vectors = (table[name].combine_chunks() for name in ("choices", "embeddings"))
        if len(self._widths) == 1:
            vectors = vectors.cast(pa.list_(pa.list_(pa.float32(), *self._widths)))
        counts = np.maximum(choices.counts(texts), choices.counts(vectors))
        parents, numbers = choices.spread(counts, shape)
        table = table.drop_columns(["choices", "embeddings"])
        if len(parents) > table.num_rows:
            table = _repeated(table, parents, numbers > 0)
        indexes = table["index"].to_numpy()

        made = {"row_id": table["row_id"], "row_index": self._positions_of(indexes)}
        if self._replicate:
            made["worker_rank"] = table["worker_rank"]
        if shape != "lists":
            made["choice_index"] = pa.array(numbers, mask=numbers < 0)
        has_text = "choices" in self._filled or not self._widths
        if has_text and shape == "lists":
            made |= {name: choices.listed(texts, name) for name in choices.TEXT}
        elif has_text:
            made |= zip(
                choices.TEXT, choices.picked(texts, parents, numbers).flatten(), strict=True
            )
        if self._widths:
            is_one = shape != "lists"
            made["embedding"] = choices.picked(vectors, parents, numbers) if is_one else vectors
        made |= {name: table[name] for name in _IF_ANY if name in self._filled}
        made["prompt_tokens"] = table["prompt_tokens"]
        if has_text:
            made |= {name: table[name] for name in ("completion_tokens", "response")}
        made["error"] = table["error"]
        if has_text and len(counts) < len(parents):
            made["completion_tokens"] = _own_tokens(made, has_others=counts[parents] > 1)
        return indexes.tolist(), pa.table(made)

    def _positions_of(self, indexes: np.ndarray) -> np.ndarray:
        is_sample = not isinstance(self._positions, range)
        return np.asarray(self._positions)[indexes] if is_sample else indexes


def _repeated(table: pa.Table, parents: np.ndarray, is_later: np.ndarray) -> pa.Table:
    """A whole response holds all n choices, so it stands only beside the first."""
    once = pa.array(parents, mask=is_later)
    return pa.table(
        {
            name: table[name].take(once if name in ("response", "turns") else parents)
            for name in table.column_names
        }
    )


def _own_tokens(made: dict[str, pa.Array], has_others: np.ndarray) -> pa.Array:
    """A server counts the tokens of all choices together, which would be summed n times."""
    own = (pc.list_value_length(made[name]) for name in ("response_token_ids", "response_logprobs"))
    return pc.if_else(has_others, pc.coalesce(*own).cast(pa.int64()), made["completion_tokens"])
