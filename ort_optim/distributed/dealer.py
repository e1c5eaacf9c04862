"""Decide how a batch is shared among the workers, and have them read their pieces."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from ort_optim.distributed.datasets import Span
from ort_optim.distributed.mixing import why_not_in_parts
from ort_optim.distributed.reader import OtherFormsError, Reader, Tables
from ort_optim.distributed.splitting import Piece, Splitter
from ort_optim.distributed.worker_pool import Deal, WorkerPool
from ort_optim.notices import FirstOnly
from ort_optim.runtime.store import Store
from ort_optim.tables.outside import ExternalTables
from ort_optim.trainer.fingerprints import MODULUS
from ort_optim.trainer.plans import Batch, Plan, Plans


class Dealt(Batch):
    """A batch of a data set, which the workers have read in that `deal`."""

    span: Span
    deal: Deal


class Dealer:
    """Cuts batches where that leaves their results as they are."""

    def __init__(
        self, pool: WorkerPool, plans: Plans, outside: ExternalTables, store: Store, shards: int
    ) -> None:
        self._pool, self._plans, self._outside, self._store = pool, plans, outside, store
        self._splitter, self._shards = Splitter(outside.sites, len(pool.workers)), shards
        self._exact: dict[Hashable, bool] = {}
        self._ranked: set[Hashable] = set()
        self._was_cut, self._warn = True, FirstOnly()

    def batch(self, span: Span, conform: Callable[[Any, Any, Any], Batch]) -> Batch:
        """Have the workers check it, on the guess that it is like the batch before.

        If only a run of the model can tell its plan, this process reads it, with `conform`.
        """
        plans, batch = self._plans, None
        try:
            batch = self._checked(span, plans.latest) if plans.latest else None
        except ValueError:
            if plans.usual:  # Else the guess may be to blame.
                raise
        if batch is None or (plans.usual is None and _outline(batch) not in self._ranked):
            batch = conform(*span.fetched({}))
            self._ranked.add(_outline(batch))
        plans.latest = batch.plan
        return batch

    def _checked(self, span: Span, plan: Plan) -> Batch:
        whole = [Piece(span, len(span))]
        pieces = self._splitter.even(span) if self._was_cut else whole
        try:
            deal = self._pool.persistently(partial(self._read, plan, pieces, whole))
        except OtherFormsError as other:
            usual = self._plans.usual_for(plan)
            return self._checked(span, self._plans.for_forms(usual, other.args[0]))
        shapes = _joined_shapes(deal) or {}
        feeds: Any = {name: np.broadcast_to(False, shape) for name, shape in shapes.items()}
        batch = Dealt(plan, feeds, fingerprint=sum(r.fingerprint for r in deal.reports) % MODULUS)
        batch.span, batch.deal = span, deal
        return batch

    def pieces(self, batch: Batch, forced: bool) -> list[Piece]:
        """Unless they are `forced`, several only if they train as the whole batch does."""
        pieces, cut = self._splitter.pieces(batch, batch.span if isinstance(batch, Dealt) else None)
        if len(pieces) > 1 and not forced and not self._is_exact(batch, cut):
            pieces = self.whole(batch)
        self._was_cut = len(pieces) > 1 or batch.samples() < 4
        return pieces

    def whole(self, batch: Batch) -> list[Piece]:
        return [Piece(batch.span if isinstance(batch, Dealt) else batch.feeds, batch.samples())]

    def deal(self, batch: Batch, pieces: Sequence[Piece]) -> Deal:
        """Have the workers read these, unless they have."""
        deal = batch.deal if isinstance(batch, Dealt) else None
        if deal and len(deal.pieces) == len(pieces) and self._pool.holds(deal):
            return deal
        return self._read(batch.plan, pieces, self.whole(batch))

    def _read(self, plan: Plan, pieces: Sequence[Piece], whole: Sequence[Piece]) -> Deal:
        """If a piece is refused, the whole batch is read, for its own error and numbers of rows."""
        outside, store = self._outside, self._store
        sites = outside.sites_of(outside.names, plan.data.rows)
        sizes = {site.table: store.tensor(site.table).shape[0] for site in sites}
        kinds = {name: keys.known.dtype for name, keys in outside.keys.items() if name in sizes}
        tables = Tables(self._shards if sites else 0, sizes, kinds)
        read = partial(self._pool.read, plan.key, lambda _: Reader.of(self._plans, plan, outside))
        deal = read(pieces, tables)
        if len(pieces) > 1 and (deal.error or _joined_shapes(deal) is None):
            deal = read(whole, tables)
        if deal.error:
            raise deal.error
        return deal

    def _is_exact(self, batch: Batch, cut: tuple[str, ...]) -> bool:
        """Whether the pieces train as the batch does. An axis of size 1 may decide that."""
        if (key := (cut, _outline(batch))) not in self._exact:
            outside, plan = self._outside, batch.plan
            shapes = {name: tuple(array.shape) for name, array in batch.feeds.items()}
            objective = replace(plan.objective, forward=outside.sites.forward)
            admitted = {
                site: outside.keys[site.table].min_count > 1
                for site in outside.sites_of(outside.keys, plan.data.rows)
                if site.table in self._store.shapes
            }
            self._exact[key] = not (reason := why_not_in_parts(objective, shapes, cut, admitted))
            if reason:
                self._warn(
                    f"each batch goes to one worker, since {reason}. With split='always', each "
                    "worker trains on its part as if that were a batch"
                )
        return self._exact[key]


def _outline(batch: Batch) -> Hashable:
    """Its plan, and which of its sizes are 1."""
    return batch.plan.key, *(tuple(size == 1 for size in a.shape) for a in batch.feeds.values())


def _joined_shapes(deal: Deal) -> Mapping[str, tuple[int, ...]] | None:
    """Those of the whole batch's feeds, or None if its pieces do not make one."""
    samples, shapes = [piece.samples for piece in deal.pieces], {}
    for name, first in deal.reports[0].shapes.items():
        own = [report.shapes[name] for report in deal.reports]
        if own == [(count, *first[1:]) for count in samples]:
            shapes[name] = (sum(samples), *first[1:])
        elif len(set(own)) == 1 and first[:1] != (sum(samples),):
            shapes[name] = first
        else:
            return None
    return shapes
