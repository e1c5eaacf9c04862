"""Split an inference model into a graph without weights and the weights, and join them again."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx
from onnx import helper

from ort_optim.autodiff.derivatives import DERIVATIVES, STOPS
from ort_optim.ir import edges
from ort_optim.ir.recorder import make_model
from ort_optim.model import parameters, storage, writing
from ort_optim.model.lowering import lower
from ort_optim.names import select

_LARGEST_CONSTANT = 1024  # In elements. A larger one is passed in, as a frozen weight is.


@dataclass(frozen=True, eq=False)
class Forward:
    """An inference model, ready to differentiate.

    Attributes:
        model: The model at opset 18. Its inputs are `inputs`, then `weights`.
        inputs: The data inputs.
        weights: The parameters, frozen or not, and any large constants, each in its own memory.
        trainable: The weights that get a gradient if the loss depends on them.
        frozen: The initializers that `frozen` matched.
    """

    model: onnx.ModelProto = field(repr=False)
    inputs: tuple[onnx.ValueInfoProto, ...] = field(repr=False)
    weights: dict[str, np.ndarray] = field(repr=False)
    trainable: tuple[str, ...]
    _skeleton: onnx.ModelProto = field(repr=False)
    _constants: dict[str, np.ndarray] = field(repr=False)
    frozen: frozenset[str] = frozenset()

    def save(
        self,
        path: str | os.PathLike[str],
        weights: Mapping[str, writing.Values] | None = None,
        *,
        external_data: bool | None = None,
    ) -> None:
        """Write the model with its original opset and nodes; `weights` replace some of ours.

        By default, the weights go to `<path>.data` only if the model would pass 2 GB.
        """
        for name, array in (weights or {}).items():
            if name not in self.weights:
                raise ValueError(f"the model has no weight {name!r}")
            own = self.weights[name]
            if (array.shape, array.dtype) != (own.shape, own.dtype):
                raise ValueError(
                    f"{name!r} must be {own.dtype} of shape {own.shape}, "
                    f"got {array.dtype} of shape {array.shape}"
                )
        current = {**self.weights, **(weights or {})}
        writing.save(self._skeleton, current, self._constants, path, external_data)


def prepare(
    model: storage.Source, frozen: Sequence[str] = (), *, trainable: Sequence[str] = ()
) -> Forward:
    """Load `model`, which is left as it is.

    Args:
        model: A model or its path.
        frozen: Names or globs of initializers not to train.
        trainable: Names or globs of float initializers to train although they look like
            constants. `frozen` wins over it.
    """
    skeleton, arrays = storage.load(model)
    parameters.warn_of_lost_parameters(skeleton, arrays)
    parameters.untie(skeleton, arrays)
    floats = [name for name, array in arrays.items() if array.dtype in storage.FLOATS]
    learned = parameters.find(skeleton, arrays)
    learned |= select("trainable", trainable, floats, "the float initializers", arrays)
    excluded = select("frozen", frozen, arrays, "the initializers")

    weights = {n: a for n, a in arrays.items() if n in learned or a.size > _LARGEST_CONSTANT}
    constants = {name: array for name, array in arrays.items() if name not in weights}
    graph = skeleton.graph
    stored = {*arrays, *(tensor.name for tensor in graph.initializer)}
    data = tuple(_interface(value) for value in graph.input if value.name not in stored)
    inputs = [*data, *(storage.declare(*item) for item in weights.items())]
    tensors = [*graph.initializer, *(storage.to_proto(*item) for item in constants.items())]

    body = lower(skeleton, inputs, tensors, {*DERIVATIVES, *STOPS})
    body = edges.prune(body, [value.name for value in graph.output])
    opaque = {name for node in body if node.domain for name in node.output}
    lowered = make_model(
        helper.make_graph(
            body,
            graph.name or "forward",
            inputs,
            [_interface(value) for value in graph.output],
            value_info=[_interface(value) for value in graph.value_info if value.name in opaque],
        )
    )
    del lowered.opset_import[1:]
    local = {"", "ai.onnx"} | {function.domain for function in skeleton.functions}
    local -= {node.domain for node in body if node.domain}
    lowered.opset_import.extend(item for item in skeleton.opset_import if item.domain not in local)
    trained = tuple(name for name in weights if name in learned - excluded)
    return Forward(lowered, data, weights, trained, skeleton, constants, frozenset(excluded))


def _interface(value: onnx.ValueInfoProto) -> onnx.ValueInfoProto:
    return helper.make_value_info(value.name, value.type)
