"""Cut a batch into parts, one for each worker."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from ort_optim.distributed.datasets import Span
from ort_optim.model.lists import bag_inputs
from ort_optim.model.sites import Sites
from ort_optim.tables.ids import picked
from ort_optim.trainer.plans import Batch


class Piece(NamedTuple):
    """The samples of a batch that one worker gets: a graph's feeds, or rows of a data set."""

    data: Mapping[str, Any] | Span
    samples: int


class Splitter:
    """Cuts a batch into a piece for each worker.

    It guesses which inputs have a row for each sample, which the graph must bear out.
    """

    def __init__(self, sites: Sites, workers: int) -> None:
        self._workers, self._bags = workers, bag_inputs(sites.forward)

    def even(self, span: Span) -> list[Piece]:
        return [Piece(span[start:stop], stop - start) for start, stop in self._ranges(len(span))]

    def _ranges(self, samples: int) -> list[tuple[int, int]]:
        """Each has two samples or more, unless there is only one."""
        count = max(min(self._workers, samples // 2), 1)
        return list(pairwise(samples * i // count for i in range(count + 1)))

    def pieces(self, batch: Batch, span: Span | None) -> tuple[list[Piece], tuple[str, ...]]:
        """Also returns the names of the inputs that are cut. With a `span`, it is of that."""
        feeds: Mapping[str, Any] = batch.feeds
        bags = {
            offsets: [name for name in feeds if name in entries]
            for offsets, (entries, form) in self._bags.items()
            if offsets in feeds and form != "lengths"
        }
        ragged = {name for offsets, entries in bags.items() for name in (offsets, *entries)}
        samples = self._samples(batch, ragged, bags)
        whole = [Piece(span or feeds, samples)], ()
        if len(ranges := self._ranges(samples)) < 2 or (span and bags):
            return whole
        if not all(_are_offsets(feeds[n], samples, [feeds[e] for e in bags[n]]) for n in bags):
            ragged, bags = set(), {}

        declared = batch.plan.data.declared
        cut = [
            name
            for name, array in feeds.items()
            if name not in ragged
            and array.shape[:1] == (samples,)
            and not (name in declared and (declared[name][1] or [None])[0])
        ]
        if span:  # All of its columns are cut alike.
            columns = [name for name, array in feeds.items() if array.shape[:1] == (len(span),)]
            return (self.even(span), tuple(cut)) if cut == columns else whole
        pieces = []
        for start, stop in ranges:
            own = {**feeds, **{name: picked(feeds[name], slice(start, stop)) for name in cut}}
            for name, entries in bags.items():
                offsets = feeds[name]
                ends = slice(offsets[start], offsets[stop] if stop < len(offsets) else None)
                own[name] = offsets[start : stop + len(offsets) - samples] - offsets[start]
                own |= {entry: picked(feeds[entry], ends) for entry in entries}
            pieces.append(Piece(own, stop - start))
        return pieces, (*cut, *sorted(ragged))

    @staticmethod
    def _samples(batch: Batch, ragged: set[str], bags: Mapping[str, list[str]]) -> int:
        """The entries of bags are no samples."""
        if not bags or any(target is not None for target in batch.targets()):
            return batch.samples()
        sizes = [a.shape[0] for name, a in batch.feeds.items() if name not in ragged and a.shape]
        return sizes[0] if sizes else batch.feeds[next(iter(bags))].size


def _are_offsets(offsets: np.ndarray, bags: int, entries: list[np.ndarray]) -> bool:
    """With or without the end of the last bag."""
    return (
        offsets.shape in ((bags,), (bags + 1,))
        and offsets[0] == 0
        and bool((offsets[1:] >= offsets[:-1]).all())
        and all(array.ndim == 1 and len(array) >= offsets[-1] for array in entries)
    )
