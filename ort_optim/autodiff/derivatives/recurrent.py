"""RNN, GRU and LSTM, differentiated through their definitions as a `Scan`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from ort_optim.autodiff.derivatives.control import declare_ranks
from ort_optim.autodiff.derivatives.registry import derivative
from ort_optim.autodiff.tape import Node, Unsupported
from ort_optim.graph.coalesce import filled
from ort_optim.model.body import View
from ort_optim.recorder import Tensor, count_up_to, split

Activation = Callable[[Tensor], Tensor]

_DEFAULTS = {"RNN": ["Tanh"], "GRU": ["Sigmoid", "Tanh"], "LSTM": ["Sigmoid", "Tanh", "Tanh"]}
# Each activation's operator, and the defaults of the constants that it takes in turn.
_ACTIVATIONS: dict[str, tuple[str, dict[str, float]]] = {
    **{name.lower(): (name, {}) for name in ("Relu", "Tanh", "Sigmoid", "Softplus")},
    "hardsigmoid": ("HardSigmoid", {"alpha": 0.2, "beta": 0.5}),
    "leakyrelu": ("LeakyRelu", {"alpha": 0.01}),
    "elu": ("Elu", {"alpha": 1.0}),
    "affine": ("", {"alpha": 1.0, "beta": 0.0}),
    "scaledtanh": ("", {"alpha": 1.0, "beta": 1.0}),
    "thresholdedrelu": ("", {"alpha": 1.0}),
    "softsign": ("", {}),
}


def _activate(name: str, constants: Mapping[str, float], x: Tensor) -> Tensor:
    match name:
        case "affine":
            return constants["alpha"] * x + constants["beta"]
        case "scaledtanh":
            return constants["alpha"] * (constants["beta"] * x).op("Tanh")
        case "thresholdedrelu":
            return x * (x > constants["alpha"]).cast(np.float32)
        case "softsign":
            return x / (1 + abs(x))
    return x.recorder.op(_ACTIVATIONS[name][0], x, **dict[str, Any](constants))


def _activations(node: View, directions: int) -> list[Activation]:
    given = node.attributes.get("activations")
    names = (
        [name.decode() for name in given] if given else _DEFAULTS[node.proto.op_type] * directions
    )
    supplied = {
        key: iter(node.attributes.get(f"activation_{key}", ())) for key in ("alpha", "beta")
    }
    activations: list[Activation] = []
    for name in map(str.lower, names):
        if name not in _ACTIVATIONS:
            raise Unsupported(f"its activation {name!r} is unknown")
        constants = {
            key: next(supplied[key], value) for key, value in _ACTIVATIONS[name][1].items()
        }
        activations.append(partial(_activate, name, constants))
    return activations


class _Cell:
    """One direction. `r` is transposed, and `bias` belongs to its product."""

    def __init__(
        self,
        node: View,
        activations: Sequence[Activation],
        r: Tensor,
        bias: Tensor,
        peepholes: Tensor | None,
    ) -> None:
        self.options, self.activations = node.attributes, activations
        if node.proto.op_type == "GRU":
            self.r, self.biases = split(r, 3), split(bias, 3)
        else:
            self.r, self.biases = [r], [bias]
        self.peepholes = None if peepholes is None else split(peepholes, 3)

    def _gate(self, kind: int, x: Tensor) -> Tensor:
        limit = self.options.get("clip")
        return self.activations[kind](x if limit is None else x.op("Clip", -limit, limit))

    def _recurrent(self, h: Tensor, part: int = 0) -> Tensor:
        return h.op("MatMul", self.r[part]) + self.biases[part]

    def RNN(self, x: Tensor, h: Tensor) -> list[Tensor]:
        return [self._gate(0, x + self._recurrent(h))]

    def GRU(self, x: Tensor, h: Tensor) -> list[Tensor]:
        parts = split(x, 3)
        z, r = (self._gate(0, parts[i] + self._recurrent(h, i)) for i in (0, 1))
        linear_first = self.options.get("linear_before_reset")
        reset = r * self._recurrent(h, 2) if linear_first else self._recurrent(r * h, 2)
        return [(1 - z) * self._gate(1, parts[2] + reset) + z * h]

    def LSTM(self, x: Tensor, h: Tensor, c: Tensor) -> list[Tensor]:
        i, o, f, candidate = split(x + self._recurrent(h), 4)
        if self.peepholes:
            i, f = i + self.peepholes[0] * c, f + self.peepholes[2] * c
        i = self._gate(0, i)
        f = 1 - i if self.options.get("input_forget") else self._gate(0, f)
        c = f * c + i * self._gate(1, candidate)
        o = self._gate(0, o + self.peepholes[1] * c if self.peepholes else o)
        return [o * self.activations[2](c), c]


@derivative("RNN", "GRU", "LSTM", every_output=True)
def recurrent(node: Node, *upstream: Tensor | None) -> list[Tensor | None]:
    if node.attributes.get("layout"):
        raise Unsupported("ONNX Runtime has no layout=1; put the time on the first axis")
    time, batch, _ = node.dims()  # The rank of the sequence must be known.

    def scanned(y: Tensor, *states: Tensor) -> None:
        node.tape.adopt([y.name])
        node.tape.shapes.assume(y.name, (time, batch, node.dims(2)[2]))
        for state in states:
            node.tape.shapes.assume(state.name, (batch, node.dims(2)[2]))

    return node.through(partial(as_scans, node, scanned=scanned), upstream)


def as_scans(
    node: View, *given: Tensor | None, scanned: Callable[..., None] = lambda *_: None
) -> list[Tensor]:
    """The node's outputs for those inputs. `scanned` is told of the results of each `Scan`."""
    inputs = [*given, *[None] * (8 - len(given))]
    op_type, recorder = node.proto.op_type, node.recorder
    direction = node.attributes.get("direction", "forward")
    reversals = {"forward": [0], "reverse": [1], "bidirectional": [0, 1]}[direction]
    activations, each = _activations(node, len(reversals)), len(_DEFAULTS[op_type])

    def one_direction(index: int) -> list[Tensor]:
        x, lengths = inputs[0], inputs[4]
        w, r, b, _, *starts, peepholes = (
            None if t is None or t is lengths else t.op("Gather", np.int64(index))
            for t in inputs[1:]
        )
        assert x is not None and w is not None and r is not None
        biases = [filled(w.op("Shape", end=1), 0.0)] * 2 if b is None else split(b, 2)
        cell = _Cell(node, activations[each * index :], r.op("Transpose"), biases[1], peepholes)
        zeros = filled(
            x.op("Shape", start=1, end=2).op("Concat", r.op("Shape", start=1), axis=0), 0.0
        )
        states = [zeros if s is None else s for s in starts[: 1 + (op_type == "LSTM")]]
        series = [x.op("MatMul", w.op("Transpose")) + biases[0]]
        if lengths is not None:
            times = count_up_to(x.op("Shape", end=1)).op("Unsqueeze", [1, 2])
            series.append(times < lengths.cast(np.int64).op("Unsqueeze", [1]))
        formals = [recorder.fresh("cell", tensor.dtype) for tensor in (*states, *series)]

        def turn() -> list[Tensor]:
            old, (projected, *within) = formals[: len(states)], formals[len(states) :]
            new = getattr(cell, op_type)(projected, *old)
            if not within:
                return [*new, new[0]]
            return [*map(within[0].where, new, old), within[0].where(new[0], 0.0)]

        body, results = recorder.subgraph("cell", turn, formals)
        declare_ranks(body, [2] * len(results))
        *last, y = outputs = [recorder.fresh("scan", np.float32) for _ in results]
        recorder.node(
            "Scan", [*states, *series], outputs, body=body, num_scan_inputs=len(series),
            scan_input_directions=[reversals[index]] * len(series),
            scan_output_directions=[reversals[index]],
        )  # fmt: skip
        scanned(y, *last)
        return [y.op("Unsqueeze", [1]), *(state.op("Unsqueeze", [0]) for state in last)]

    sides = zip(*map(one_direction, range(len(reversals))), strict=True)
    return [node.op("Concat", *parts, axis=int(i == 0)) for i, parts in enumerate(sides)]
