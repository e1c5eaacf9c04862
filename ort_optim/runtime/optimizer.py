"""The optimizer for people who bring their own gradients."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Mapping
from typing import Any

import numpy as np
import onnx

from ort_optim.graph.build import optimizer_graph
from ort_optim.graph.groups import listed
from ort_optim.graph.params import Param
from ort_optim.runtime.gradients import (
    FLOAT32,
    Array,
    IndexedGradient,
    RowsGrad,
    SparseGrad,
    dense_values,
    indexed_gradient,
)
from ort_optim.runtime.stepper import Stepper


class Optimizer(Stepper):
    """Steps arrays in place through ONNX Runtime.

    `params` maps names to float32, float16 or bfloat16 arrays. `rules` is one rule, or a mapping
    from name patterns to rules where the first match wins.

    device: `"cpu"`, `"cuda"` or `"cuda:N"`. On a GPU, NumPy parameters are uploaded once.
    kernels: `"fused"`, `"portable"`, or `"auto"`, which warns if it must take the latter.
    threads: the size of ORT's thread pool; by default, one a core.
    nonfinite: what a NaN or infinite gradient or rate does: `"raise"`, `"skip"` or `"allow"`.
    clip_norm, clip_value: limits on the global norm, and on each element, of the gradients.
    loss_scale: what gradients are divided by; also a property.
    seed: for stochastic rounding.
    cuda_graph: capture the step once for each set of shapes, and replay it.
    state: arrays to use in place of fresh state, as `{"items": {"sum": array}}`.
    """

    def step(self, grads: Mapping[str, Any]) -> bool:
        """Update every parameter that has a gradient: an array or a `SparseGrad`.

        A step is all or nothing: after an error no weight, state or count has changed. Returns
        False if `nonfinite="skip"` left the step out.
        """
        if type(grads) is not dict and not isinstance(grads, Mapping):
            raise TypeError(
                f"step takes a mapping of names to gradients, got {type(grads).__name__}"
            )
        with self._lock:
            dense: dict[str, Array] = {}
            indexed: dict[str, IndexedGradient] = {}
            shapes = self._shapes
            for name, grad in grads.items():
                if (
                    type(grad) is np.ndarray
                    and grad.dtype is FLOAT32
                    and grad.shape == shapes.get(name)
                ):
                    dense[name] = grad
                elif name not in shapes:
                    known = listed(list(shapes))
                    raise ValueError(f"there is no parameter {name!r}; the names are {known}")
                elif isinstance(grad, SparseGrad | RowsGrad):
                    indexed[name] = indexed_gradient(name, grad, self._weights[name], self._device)
                elif grad is not None:
                    dense[name] = dense_values(name, grad, self._weights[name], self._device)

            key: Hashable = frozenset(dense)
            if indexed:
                key = (
                    key,
                    frozenset([(name, g.signature(self._capture)) for name, g in indexed.items()]),
                )
            bound = self._bound(key, lambda fused: self._graph(dense, indexed, fused))
            bound.program.feed(bound.value_inputs, dense)
            for name, gradient in indexed.items():
                bound.program.feed(bound.gradient_inputs[name], gradient.arrays)
            return self._run(bound, indexed)[0]

    def _graph(
        self, dense: Collection[str], indexed: Mapping[str, IndexedGradient], fused: Collection[str]
    ) -> onnx.ModelProto:
        params = {
            name: indexed[name].param if name in indexed else Param(w.shape, dtype=w.dtype)
            for name, w in self._weights.items()
            if name in dense or name in indexed
        }
        for name, param in params.items():
            if self._capture and not fused and param.gradient != "dense":
                raise ValueError(
                    f"cuda_graph=True cannot capture the portable step of {name!r}: its sizes "
                    "depend on the number of distinct rows. Use the fused kernels"
                )
        return optimizer_graph(params, self._groups, self._options, fused)
