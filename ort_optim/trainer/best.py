"""Keep the weights of the best epoch, to go back to them."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from tempfile import TemporaryDirectory

import numpy as np

from ort_optim.checkpoint import saved
from ort_optim.checkpoint.matching import Request
from ort_optim.devices.buffers import Buffer
from ort_optim.interrupts import uninterrupted
from ort_optim.runtime import saving
from ort_optim.runtime.store import Store
from ort_optim.tables.placement import Placement


class Best:
    """In `arrays`, which go into the checkpoint of `fit`."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self.arrays: Mapping[str, np.ndarray] = {}

    def keep(self) -> None:
        with self._store.lock, self._store.reading():
            self.arrays = {k: b.read().reshape(b.shape).copy() for k, b in self._buffers().items()}

    def restore(self) -> bool:
        """Returns whether there was anything to go back to."""
        store = self._store

        def work() -> None:
            for key, array in self.arrays.items():
                buffers[key].assign(array)

        buffers = self._buffers()
        needed = buffers.keys() - {f"best/{name}" for name in store.others.saved}
        if not self.arrays or not needed <= self.arrays.keys() <= buffers.keys():
            return False
        with store.lock, store.writing():
            store.changes.note_edit([*store.shapes, *store.others.saved])
            uninterrupted(work)
        return True

    def _buffers(self) -> dict[str, Buffer]:
        """All that a prediction may read and a step may move."""
        store = self._store
        moving = {name: store.tensor(name) for name in sorted(store.others.saved)}
        slow = {f"{slot}/{n}": store.tensor(n, slot) for n, slot in store.copies_of_weights()}
        return {f"best/{name}": b for name, b in (store.tensors.weights | moving | slow).items()}


class BestOnDisk(Best):
    """For tables that may not fit in memory, or whose rows change hands with their state."""

    def __init__(self, store: Store, path: str) -> None:
        super().__init__(store)
        self._path = path

    def keep(self) -> None:
        saving.save(self._store, self._path, noted=False)

    def restore(self) -> bool:
        if not saved.exists(self._path):
            return False
        store, changes = self._store, self._store.changes
        with store.lock:
            changes.note_edit([*store.shapes, *store.others.saved], recounted=True)
            saves = changes.weights, changes.run
            try:
                saving.load(store, self._path, Request())
            finally:
                changes.weights, changes.run = saves
        return True


@contextmanager
def best_of(store: Store, placement: Placement | None, checkpoint: str | None) -> Iterator[Best]:
    if placement is None or not (placement.outside or placement.filed):
        yield Best(store)
    elif checkpoint is not None:
        yield BestOnDisk(store, f"{checkpoint}.best")
    else:
        with TemporaryDirectory(prefix="ort-optim-", dir=placement.folder) as folder:
            yield BestOnDisk(store, os.path.join(folder, "best"))
