"""The optimizer for people who bring their own gradients."""

from __future__ import annotations

import mmap
from collections.abc import Mapping
from typing import Any

import numpy as np

from ort_optim import arguments
from ort_optim.devices.base import Device
from ort_optim.devices.buffers import Buffer
from ort_optim.devices.conversion import converted
from ort_optim.devices.foreign import owner_of
from ort_optim.graph.checks import StepOptions
from ort_optim.graph.groups import Rules
from ort_optim.interrupts import uninterrupted
from ort_optim.names import listed
from ort_optim.runtime.controls import Controls
from ort_optim.runtime.gradients import INT64
from ort_optim.runtime.selection import choose_library, open_device
from ort_optim.runtime.sessions import Sessions
from ort_optim.runtime.store import Store
from ort_optim.runtime.updates import apply_gradients


class Optimizer(Controls):
    """Steps arrays in place through ONNX Runtime.

    `params` maps names to float32, float16 or bfloat16 arrays. `rules` is one rule, or a mapping
    from name patterns to rules where the first match wins.

    device: `"cpu"`, `"cuda"`, `"cuda:N"` or `"webgpu"`. A GPU gets a copy of NumPy parameters.
    kernels: `"fused"`, `"portable"`, or `"auto"`, which warns if it must take the latter.
    threads: how many work on a step; by default, one a core.
    nonfinite: what a NaN or infinite gradient or rate does: `"raise"`, `"skip"` or `"allow"`.
    clip_norm, clip_value: limits on the global norm, and on each element, of the gradients.
    loss_scale: what gradients are divided by.
    seed: for stochastic rounding.
    cuda_graph: capture the step once for each set of shapes, and replay it.
    state: arrays to use in place of fresh state, as `{"items": {"sum": array}}`.
    """

    def __init__(
        self,
        params: Mapping[str, Any],
        rules: Rules,
        *,
        device: str | Device = "cpu",
        kernels: str = "auto",
        threads: int | None = None,
        nonfinite: str = "raise",
        clip_norm: float | None = None,
        clip_value: float | None = None,
        loss_scale: float | None = None,
        seed: int = 0,
        cuda_graph: bool = False,
        state: Mapping[str, Mapping[str, Any]] | None = None,
    ) -> None:
        options, opened = StepOptions(nonfinite, clip_norm, clip_value), open_device(device)
        store = Store(params, rules, opened, options, seed=seed, loss_scale=loss_scale, state=state)
        library = choose_library(kernels, opened, store.groups)
        self._store, self._sessions = store, Sessions(opened, library, threads, cuda_graph)

    def step(self, grads: Mapping[str, Any]) -> bool:
        """Update every parameter that has a gradient: an array or a `SparseGrad`.

        A step is all or nothing: after an error no weight, state or count has changed. Returns
        False if `nonfinite="skip"` left the step out.
        """
        return apply_gradients(self._store, self._sessions, grads)

    def reset_rows(self, name: str, rows: Any, values: Any = None) -> None:
        """Give these rows of a parameter fresh state, as for new ids, and any `values` as weights.

        `values` is a number, one row for all, or one for each. Without it the weights stay.
        """
        store = self._store
        with store.lock, store.writing():
            weights = self._table(name)
            rows = converted(f"the rows of {name!r}", rows, INT64).reshape(-1)
            if (bad := (rows < 0) | (rows >= weights.shape[0])).any():
                raise IndexError(
                    f"row {rows[bad.argmax()]} is out of range for the {weights.shape[0]} rows "
                    f"of {name!r}"
                )
            new = weights.take(rows) if values is None else _rows(name, values, len(rows), weights)
            store.changes.edits += 1
            uninterrupted(lambda: store.renew(name, rows, new))

    def grow(self, name: str, rows: int, values: Any = 0) -> Any:
        """Lengthen a parameter to so many `rows`, and return it. The run goes on as it was.

        The new rows get fresh state, and `values`: a number, one row for all, or one for each.
        The parameter moves to memory of the optimizer's own, with room to grow further, so use
        the array that this returns, or `params[name]`, in place of any earlier one.
        """
        store = self._store
        with store.lock, store.writing():
            weights = self._table(name)
            rows = arguments.integer("rows", rows, at_least=weights.shape[0])
            added = np.arange(weights.shape[0], rows)
            new = _rows(name, values, len(added), weights)
            if any(isinstance(owner_of(b.exposed), mmap.mmap) for b in store.table(name).values()):
                raise ValueError(
                    f"{name!r} or its state lies in a memory map, which would be left behind; "
                    "map longer files, and load a checkpoint with grow=True"
                )

            def work() -> None:
                store.resize(name, rows)
                store.renew(name, added, new)

            if len(added):
                store.changes.edits += 1
                uninterrupted(work)
            return store.tensor(name).exposed

    def _table(self, name: str) -> Buffer:
        store = self._store
        store.require_ready()
        if not store.shapes.get(name):
            tables = [name for name, shape in store.shapes.items() if shape]
            raise ValueError(
                f"there is no parameter {name!r} with rows; there are {listed(tables)}"
            )
        return store.tensor(name)


def _rows(name: str, values: Any, count: int, weights: Buffer) -> np.ndarray:
    what, shape = f"the new rows of {name!r}", (count, *weights.shape[1:])
    array = converted(what, values, weights.dtype)
    if array.shape not in ((), shape[1:], shape):
        raise ValueError(f"{what} must have shape {shape} or {shape[1:]}, got {array.shape}")
    if not np.isfinite(array).all():
        raise ValueError(f"{what} are not all finite in {weights.dtype}")
    return np.broadcast_to(array.copy(), shape)
