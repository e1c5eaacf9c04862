"""Have a kernel do the work of the node after it, so that no value is copied on its way."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import permutations
from typing import Any

import numpy as np
import onnx
from onnx import helper

from ort_optim.autodiff.native import BAGS, LOOKUP, PRODUCTS
from ort_optim.autodiff.rows import Rows
from ort_optim.autodiff.tape import Tape
from ort_optim.graph.contract import DOMAIN
from ort_optim.ir import edges, nodes
from ort_optim.model.body import View
from ort_optim.model.lookups import reads_rows
from ort_optim.model.shapes import Dims, fixed_sizes
from ort_optim.recorder import Tensor

_VIEWS = ("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze")


class _Kernels:
    def __init__(self, tape: Tape, body: Sequence[onnx.NodeProto], kept: Collection[str]) -> None:
        self._tape, self._writers = tape, {node.output[0]: node for node in body}
        self._readers = Counter([*kept, *(name for node in body for name in edges.reads(node))])

    def _dims(self, name: str) -> Dims:
        like = self._tape.like.get(name, name)
        return (self._tape.shapes.dims(like) or ()) if isinstance(like, str) else like

    def _writer(self, name: str, *op_types: str, past: Sequence[str] = ()) -> onnx.NodeProto | None:
        """A node of one of those operators, if it makes `name` for a single reader."""
        while (node := self._writers.get(name)) is not None and self._readers[name] == 1:
            if node.op_type not in past:
                return node if node.op_type in op_types else None
            name = node.input[0]
        return None

    def latest(self, node: onnx.NodeProto) -> onnx.NodeProto:
        """A product may have gained an output since it was passed."""
        return self._writers[node.output[0]] if node.op_type in PRODUCTS else node

    def _product(self, name: str, is_shared: bool = False) -> onnx.NodeProto | None:
        """The product that makes `name`, if it does nothing else yet."""
        node = self._writers.get(name) if is_shared else self._writer(name, *PRODUCTS)
        is_kernel = node and node.op_type in PRODUCTS and node.op_type in self._tape.fused
        is_plain = node and len(node.output) == 1 and "activation" not in nodes.attributes(node)
        return node if is_kernel and is_plain else None

    def _extended(
        self, product: onnx.NodeProto, y: str, inputs: Sequence[str], **attributes: Any
    ) -> list[onnx.NodeProto]:
        """A copy that writes `y`, which is like its own result."""
        copy = self._writers[y] = nodes.copy(product)
        copy.input[:], copy.output[0] = inputs, y
        copy.attribute.extend(map(helper.make_attribute, attributes, attributes.values()))
        self._tape.like[y] = self._tape.like.get(product.output[0], product.output[0])
        return [copy]

    def product_with_addend(self, add: onnx.NodeProto) -> list[onnx.NodeProto]:
        """An adapter's change, a residual, or another part of a gradient."""
        for y, other in permutations(add.input):
            product = self._product(y)
            is_whole = add.output[0] in self._tape.sums or self._dims(y) == self._dims(other)
            if product and not any(product.input[2:3]) and is_whole and len(self._dims(y)) > 1:
                inputs = [*product.input[:2], other, *product.input[3:]]
                return self._extended(product, add.output[0], inputs)
        return [add]

    def product_with_activation(self, node: onnx.NodeProto) -> list[onnx.NodeProto]:
        x, y, kind = node.input[0], node.output[0], _activation(node)
        if product := self._product(x):
            return self._extended(product, y, product.input, activation=kind)
        if not (product := self._product(x, is_shared=True)):
            return [node]
        [both] = self._extended(product, y, product.input, activation=kind, apart=1)
        both.output[:] = x, y  # The gradient reads the first.
        self._writers[x] = both
        return []

    def product_with_slope(self, node: onnx.NodeProto) -> list[onnx.NodeProto]:
        x, g = node.input
        if not (product := self._product(g)):
            return [node]
        inputs = [*product.input, *[""] * 6][:6]  # An empty one stands for what is left out.
        return self._extended(
            product, node.output[0], [*inputs, x], activation=_activation(node), back=1
        )

    def lookups_side_by_side(self, concat: onnx.NodeProto) -> list[onnx.NodeProto]:
        tape, y, dims = self._tape, concat.output[0], self._dims(concat.output[0])
        is_by_sample = len(dims) > 1 and nodes.attributes(concat)["axis"] % len(dims) == 1
        if not is_by_sample or None in fixed_sizes(dims[1:]) or tape.shapes.dtype(y) != np.float32:
            return [concat]
        parts = [self._lookup(name) or [name] for name in concat.input]
        if all(len(part) == 1 for part in parts):
            return [concat]
        flat, sizes = tape.recorder.claim("lookups"), [0, *map(int, dims[1:])]
        tape.like[flat] = dims[0], math.prod(sizes[1:])
        counts = {"parts": len(parts)} | {f"part{i}.inputs": len(p) for i, p in enumerate(parts)}
        inputs = [name for part in parts for name in part]
        joined = helper.make_node(BAGS, inputs, [flat], concat.name, domain=DOMAIN)
        joined.attribute.extend(map(helper.make_attribute, counts, counts.values()))
        shaped, _ = tape.recorder.aside(
            lambda: tape.recorder.node("Reshape", [tape.tensor(flat), sizes], [tape.tensor(y)])
        )
        return [joined, *shaped]

    def _lookup(self, name: str) -> Sequence[str]:
        """The inputs of the lookup of which `name` has a row a sample, if its ids are checked."""
        tape, dims = self._tape, self._dims(name)
        node = self._writer(name, LOOKUP, BAGS, *["Gather"] * tape.on_gpu, past=_VIEWS)
        if node is None or None in fixed_sizes(dims[1:]) or not dims:
            return ()
        if node.op_type == "Gather":
            is_long = tape.shapes.dtype(node.input[1]) == np.int64
            if not (is_long and node.input[0] in tape.tables and reads_rows(View(tape, node))):
                return ()
        is_checked = self._writers.get(node.input[1], node).op_type == "Rows"
        is_checked |= tape.on_gpu or node.input[0] in tape.outside
        row = math.prod(map(int, self._dims(node.input[0])[1:]))
        return node.input if is_checked and row == math.prod(map(int, dims[1:])) else ()


def fused(tape: Tape, body: list[onnx.NodeProto], kept: Collection[str]) -> list[onnx.NodeProto]:
    """The nodes behind `kept`, some of which are left unread."""
    if BAGS not in tape.fused:
        return body
    kernels = _Kernels(tape, body, kept)
    rules = {
        "Add": kernels.product_with_addend,
        "Concat": kernels.lookups_side_by_side,
        **dict.fromkeys(("Relu", "Gelu"), kernels.product_with_activation),
        **dict.fromkeys(("ReluGradient", "GeluGradient"), kernels.product_with_slope),
    }
    body = [new for n in body for new in (rules[n.op_type](n) if n.op_type in rules else [n])]
    return [kernels.latest(node) for node in body]


def _activation(node: onnx.NodeProto) -> str:
    if node.op_type.startswith("Relu"):
        return "relu"
    return "tanh gelu" if nodes.attributes(node).get("approximate") in (1, "tanh") else "gelu"


def located(tape: Tape, gradients: dict[str, Tensor | Rows]) -> dict[str, Tensor | Rows]:
    """The gradients, with where those of tables lie in that of a concatenation."""
    if BAGS not in tape.fused or not tape.slices:
        return gradients
    views = {n.output[0]: n.input[0] for n in tape.recorder.nodes if n.op_type in _VIEWS}

    def locate(table: str, g: Rows) -> Rows:
        name = (g.pooled.values if g.pooled else g.values).name
        while name in views:
            name = views[name]
        whole, columns = tape.slices.get(name, (g.values, range(0)))
        row = math.prod(map(int, (tape.shapes.dims(table) or ())[1:]))
        return replace(g, within=(whole, columns.start)) if len(columns) == row else g

    return {n: locate(n, g) if isinstance(g, Rows) else g for n, g in gradients.items()}
