"""A Ray Data set as the batches of `fit`. The driver deals out its blocks, and opens none."""

from __future__ import annotations

import sys
from collections.abc import Collection, Generator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from typing import Any

import ray

from ort_optim.names import listed


def is_dataset(source: object) -> bool:
    return "ray.data" in sys.modules and isinstance(source, sys.modules["ray.data"].Dataset)


@dataclass(frozen=True)
class Reading:
    """Turns a Ray dataset's blocks into batches.

    `inputs` are the model's. If it `needs_target`, the one other column is that by default.
    A run with a checkpoint needs each batch to be `fingerprinted`.
    """

    batch_size: int
    target: Any
    sample_weight: Any
    inputs: Collection[str]
    needs_target: bool
    fingerprinted: bool

    def of(self, source: Any, opened: ExitStack) -> Any:
        """What `Trainer.fit` takes for it. A function of the epoch may return a set, too.

        A set that is not read to its end runs until `opened` is closed.
        """

        def of_epoch(epoch: int) -> Any:
            own = source if is_dataset(source) else source(epoch)
            return opened.enter_context(closing(self._batches(own))) if is_dataset(own) else own

        return of_epoch if is_dataset(source) or callable(source) else source

    def _batches(self, dataset: Any) -> Generator[tuple[Span], None, None]:
        # A run resumes within an epoch by skipping batches, so they must come in one order.
        dataset = type(dataset).copy(dataset, _deep_copy=True)
        dataset.context.execution_options.preserve_order = True
        left = Span(self, [])
        for bundle in dataset.iter_internal_ref_bundles():
            for block, facts in zip(bundle.block_refs, bundle.metadata, strict=True):
                left = Span(self, [*left.parts, (block, range(facts.num_rows))])
                while len(left) >= self.batch_size:
                    yield (left[: self.batch_size],)
                    left = left[self.batch_size :]
        if len(left):
            yield (left[:],)

    def target_among(self, columns: Collection[str]) -> Any:
        if self.target is not None or not self.needs_target:
            return self.target
        others = [n for n in columns if n not in self.inputs and n != self.sample_weight]
        if len(others) != 1:
            raise ValueError(f"pass target=, to name one of the columns {listed(columns, 20)}")
        return others[0]


@dataclass(frozen=True)
class Span:
    """Some samples of a set, as references to blocks, each with a range of its rows."""

    reading: Reading
    parts: Sequence[tuple[Any, range]]

    def __len__(self) -> int:
        return sum(len(rows) for _, rows in self.parts)

    def __getitem__(self, span: slice) -> Span:
        (start, stop, _), parts = span.indices(len(self)), []
        for block, rows in self.parts:
            if own := rows[max(start, 0) : max(stop, 0)]:
                parts.append((block, own))
            start, stop = start - len(rows), stop - len(rows)
        return replace(self, parts=parts)

    def fetched(self, opened: dict[Any, Any]) -> tuple[Any, Any, Any]:
        """The arguments of `step`. `opened` keeps the last block, which the next span may share."""
        import pyarrow

        tables = []
        for block, rows in self.parts:
            if block not in opened:
                opened.clear()
                opened[block] = _as_arrow(ray.get(block), pyarrow.Table)
            tables.append(opened[block].slice(rows.start, len(rows)))
        table = pyarrow.concat_tables(tables, promote_options="permissive")
        return table, self.reading.target_among(table.column_names), self.reading.sample_weight


def _as_arrow(block: Any, table: type) -> Any:
    """Ray's own conversion to NumPy would hide some nulls."""
    if isinstance(block, table):
        return block
    from ray.data.block import BlockAccessor  # Slow to import, so only for a block of pandas.

    return BlockAccessor.for_block(block).to_arrow()
