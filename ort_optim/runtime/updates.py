"""Apply gradients that were computed elsewhere to a store."""

from __future__ import annotations

import math
from collections.abc import Collection, Hashable, Mapping
from typing import Any

import numpy as np

from ort_optim.graph.build import optimizer_step
from ort_optim.graph.params import Param
from ort_optim.names import listed
from ort_optim.rules.operators import operator_name
from ort_optim.runtime.gradients import (
    FLOAT32,
    Array,
    IndexedGradient,
    RowsGrad,
    SparseGrad,
    dense_values,
    indexed_gradient,
)
from ort_optim.runtime.sessions import Sessions
from ort_optim.runtime.steps import BoundStep, current_step, open_step
from ort_optim.runtime.store import Store

# In elements: what repays waking other threads, and what repays opening a session again.
_WORTH_THREADS, _WORTH_OPENING = 1 << 16, 1 << 20


def apply_gradients(store: Store, sessions: Sessions, grads: Mapping[str, Any]) -> bool:
    """One step. Returns False if `nonfinite="skip"` left it out."""
    with store.lock, store.writing():
        return apply_now(store, sessions, grads)


def apply_now(
    store: Store, sessions: Sessions, grads: Mapping[str, Any], scaled: bool = True
) -> bool:
    """The same, inside `Store.writing`. Gradients that are not `scaled` take no loss scale."""
    if type(grads) is not dict and not isinstance(grads, Mapping):
        raise TypeError(f"a step takes a mapping of names to gradients, got {type(grads).__name__}")
    dense: dict[str, Array] = {}
    indexed: dict[str, IndexedGradient] = {}
    shapes = store.shapes
    for name, grad in grads.items():
        if type(grad) is np.ndarray and grad.dtype is FLOAT32 and grad.shape == shapes.get(name):
            dense[name] = grad
        elif name not in shapes:
            raise ValueError(f"there is no parameter {name!r}; the names are {listed(shapes)}")
        elif isinstance(grad, SparseGrad | RowsGrad):
            indexed[name] = indexed_gradient(name, grad, store.tensors.weights[name], store.device)
        elif grad is not None:
            dense[name] = dense_values(name, grad, store.tensors.weights[name], store.device)

    key: Hashable = frozenset(dense)
    if indexed:
        capture = sessions.capture
        key = key, frozenset([(name, g.signature(capture)) for name, g in indexed.items()])
    bound = current_step(store, sessions, key) or _open(store, sessions, key, dense, indexed)
    bound.feed(dense, indexed)
    return bound.run(indexed, scaled)[0]


def _open(
    store: Store,
    sessions: Sessions,
    key: Hashable,
    dense: Collection[str],
    indexed: Mapping[str, IndexedGradient],
) -> BoundStep:
    params = {
        name: indexed[name].param if name in indexed else Param(w.shape, dtype=w.dtype)
        for name, w in store.tensors.weights.items()
        if name in dense or name in indexed
    }
    if sessions.capture and not sessions.fused and indexed:
        raise ValueError(
            f"cuda_graph=True cannot capture the portable step of {listed(indexed)}: its sizes "
            "depend on the number of distinct rows. Use the fused kernels"
        )
    return open_step(
        store,
        sessions,
        key,
        lambda options: (
            optimizer_step(params, store.groups, options, sessions.fused, sessions.stack).model
        ),
        pool=_needs_pool(store, sessions, params),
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
