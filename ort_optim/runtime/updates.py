"""Apply gradients that were computed elsewhere to a store."""

from __future__ import annotations

import math
from collections.abc import Collection, Container, Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from ort_optim.graph.build import optimizer_step
from ort_optim.graph.contract import Cause
from ort_optim.graph.params import Param, with_any_rows
from ort_optim.names import listed
from ort_optim.program import accumulation
from ort_optim.program.graphs import keyed_step
from ort_optim.rules.operators import operator_name
from ort_optim.runtime import faults
from ort_optim.runtime.gradients import (
    FLOAT32,
    Array,
    IndexedGradient,
    RowsGrad,
    SparseGrad,
    as_it_stands,
    dense_values,
    indexed_gradient,
)
from ort_optim.runtime.sessions import Sessions
from ort_optim.runtime.steps import StepRunner, current_step, open_step
from ort_optim.runtime.store import Store, Table

# In elements: what repays waking other threads, and what repays opening a session again.
_WORTH_THREADS, _WORTH_OPENING = 1 << 16, 1 << 20


def apply_gradients(store: Store, sessions: Sessions, grads: Mapping[str, Any]) -> bool:
    """One step. Returns False if `nonfinite="skip"` left it out."""
    with store.lock, store.writing():
        dense, indexed = conformed(store, grads)
        if store.changes.snapshots:
            stamp_changes(store, dense, indexed)
        return run_update(store, sessions, dense, indexed, True)


def conformed(
    store: Store, grads: Mapping[str, Any], sparse: Collection[str] = ()
) -> tuple[dict[str, Array], dict[str, IndexedGradient]]:
    """The gradients as a graph takes them. Those of the tables in `sparse` must be so."""
    if type(grads) is not dict and not isinstance(grads, Mapping):
        raise TypeError(f"a step takes a mapping of names to gradients, got {type(grads).__name__}")
    dense: dict[str, Array] = {}
    indexed: dict[str, IndexedGradient] = {}
    shapes, weights = store.shapes, store.tensors.weights
    for name in sparse:
        if not isinstance(grads.get(name), SparseGrad | None):
            raise TypeError(
                f"{name!r} lives outside the graph, so its gradient must be a SparseGrad"
            )
    for name, grad in grads.items():
        if type(grad) is np.ndarray and grad.dtype is FLOAT32 and grad.shape == shapes.get(name):
            dense[name] = grad
        elif type(grad) is SparseGrad and (own := as_it_stands(grad, weights.get(name))):
            indexed[name] = own
        elif name not in shapes:
            raise ValueError(f"there is no parameter {name!r}; the names are {listed(shapes)}")
        elif isinstance(grad, SparseGrad | RowsGrad):
            indexed[name] = indexed_gradient(name, grad, store.tensors.weights[name], store.device)
        elif grad is not None:
            dense[name] = dense_values(name, grad, store.tensors.weights[name], store.device)
    return dense, indexed


def checked_rows(store: Store, name: str, gradient: IndexedGradient) -> np.ndarray:
    """Its indices on the host, with -1 for padding."""
    given, size = gradient.arrays["indices"], store.shapes[name][0]
    rows = given if isinstance(given, np.ndarray) else given.read()
    padding = gradient.param.padding_idx
    padded = np.zeros(rows.shape, bool) if padding is None else rows == padding
    if (((rows < 0) | (rows >= size)) & ~padded).any():
        raise faults.index_fault(Cause.INDEX, name, size, gradient)
    return np.where(padded, -1, rows)


def stamp_changes(
    store: Store, dense: Collection[str], indexed: Mapping[str, IndexedGradient]
) -> None:
    """Stamp what a step on these gradients will write."""
    store.changes.stamp(dense)
    for name, gradient in indexed.items():
        store.changes.stamp_rows(name, gradient.arrays["indices"], store.shapes[name][0])


def run_update(
    store: Store,
    sessions: Sessions,
    dense: Mapping[str, Array],
    indexed: Mapping[str, IndexedGradient],
    scaled: bool,
    tables: Mapping[str, Table] | None = None,
) -> bool:
    """Inside `Store.writing`. `tables` stand in for elastic ones.

    Gradients that are not `scaled` take no loss scale.
    """
    key: Hashable = frozenset(dense)
    if elastic := store.tensors.elastic:
        indexed = {
            name: g._replace(param=with_any_rows(name, g.param)) if name in elastic else g
            for name, g in indexed.items()
        }
    if indexed:
        capture = sessions.capture
        key = key, frozenset([(n, g.signature(capture)) for n, g in indexed.items()])
    bound = current_step(store, sessions, key) or _open(store, sessions, key, dense, indexed)
    if elastic:
        bound.place(tables or {})
    bound.feed_gradients(dense, indexed)
    return bound.run(indexed, scaled)[0]


def _open(
    store: Store,
    sessions: Sessions,
    key: Hashable,
    dense: Collection[str],
    indexed: Mapping[str, IndexedGradient],
) -> StepRunner:
    params = {
        name: indexed[name].param if name in indexed else Param(w.shape, dtype=w.dtype)
        for name, w in store.tensors.weights.items()
        if name in dense or name in indexed
    }
    params |= {n: with_any_rows(n, params[n]) for n in store.tensors.elastic if n in dense}
    _require_capturable(sessions, indexed)
    model = optimizer_step(params, store.groups, store.options, sessions.fused, sessions.stack)
    given = {f"gradient/{r}/{n}": a for n, g in indexed.items() for r, a in g.arrays.items()}
    pool = _needs_pool(store, sessions, params)
    return open_step(store, sessions, key, keyed_step(model), given, pool=pool)


def stamp_pending(store: Store, sums: Mapping[str, Array]) -> None:
    """Stamp what a step on these pending gradients will write."""
    for key, total in sums.items() if store.changes.snapshots else ():
        match accumulation.parse_key(key):
            case _, "dense", name:
                store.changes.stamp([name])
            case _, "indices", name:
                store.changes.stamp_rows(name, total, store.shapes[name][0])


def apply_runner(
    store: Store,
    sessions: Sessions,
    sums: Mapping[str, Array],
    tables: Mapping[str, Table],
    elsewhere: Sequence[str] = (),
    reports: Sequence[Array] = (),
) -> StepRunner:
    """The step on pending gradients, ready to run. `tables` stand in for elastic ones.

    The last two are as for `accumulation.apply`.
    """
    shapes = [array.shape for array in sums.values()] if sessions.capture else ()
    key = "apply", len(reports), *elsewhere, *sums, *shapes
    if (runner := current_step(store, sessions, key)) is None:
        kinds = {name: kind for _, kind, name in map(accumulation.parse_key, sums)}
        params = {n: p for n, p in declared_params(store).items() if n in kinds}
        sparse = [name for name in params if kinds[name] != "dense"]
        _require_capturable(sessions, sparse)
        graph = accumulation.apply(
            sums, params, store.groups, store.options, sessions.fused, sessions.stack, elsewhere,
            len(reports),
        )  # fmt: skip
        dense = {n: p for n, p in params.items() if n not in sparse}
        pool = sum(math.prod(store.shapes[name]) for name in dense) >= _WORTH_THREADS
        runner = open_step(
            store, sessions, key, graph, sums, pool=pool or _needs_pool(store, sessions, params)
        )
    runner.place(tables)
    runner.feed({**sums, **{f"report/{i}": report for i, report in enumerate(reports)}})
    return runner


def declared_params(store: Store, elastic: Container[str] | None = None) -> dict[str, Param]:
    """The store's parameters as a graph takes them, in which `elastic` ones have any length."""
    elastic = store.tensors.elastic if elastic is None else elastic
    params = {name: Param(w.shape, dtype=w.dtype) for name, w in store.tensors.weights.items()}
    return {n: with_any_rows(n, p) if n in elastic else p for n, p in params.items()}


def _require_capturable(sessions: Sessions, sparse: Collection[str]) -> None:
    if sessions.capture and not sessions.fused and sparse:
        raise ValueError(
            f"cuda_graph=True cannot capture the portable step of {listed(sparse)}: its sizes "
            "depend on the number of distinct rows. Use the fused kernels"
        )


def _needs_pool(store: Store, sessions: Sessions, params: Mapping[str, Param]) -> bool:
    """Whether standard operators have enough to do for one of ORT's few thread pools.

    Rounding can depend on the threads, so this depends on the step alone, and not on earlier ones.
    """
    sizes = {
        name: math.prod(store.shapes[name])
        for group in store.groups
        if operator_name(group.rule) not in sessions.fused
        for name in group.names
        if name in params
    }
    if store.device.kind != "cpu" or sum(sizes.values()) < _WORTH_THREADS:
        return False
    dense = sum(size for name, size in sizes.items() if params[name].gradient == "dense")
    return len(params) == len(store.shapes) or dense >= len(sizes) * _WORTH_OPENING
