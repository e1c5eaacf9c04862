"""Divide a graph between WebGPU and the host, so that few copies pass between the two.

WebGPU has no 64-bit integers. So ids, sizes, counts and the status stay exact on the host, and all
that crosses in one direction at one stage of the graph does so as a single vector of floats.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate, pairwise
from typing import TypeAlias

import numpy as np
import onnx

from ort_optim.ir import edges, nodes
from ort_optim.model.body import Body, View
from ort_optim.model.lookups import out_of_range
from ort_optim.model.shapes import fixed_sizes
from ort_optim.recorder import Tensor

_STORED = ("float32", "float16", "uint8", "int8")  # Inputs of other types start on the host.
_TYPES = (*_STORED, "int32", "uint32", "bool")  # That WebGPU has.
_INTEGERS = ("int64", "int32", "uint32")
_FEW = 16  # Up to so many elements are better computed on the host.
_HALF_WORD = 1 << 16

_GATHERS = ("Gather", "GatherElements", "GatherND", "GatherBlockQuantized")
_INDEXED = (*_GATHERS, "ScatterElements", "ScatterND")  # Their second input may be int64.
_SHAPED = """Reshape Expand Tile Squeeze Unsqueeze Slice Pad Split CumSum TopK Trilu Resize Clip"""


# Values that cross, each with the inputs of the nodes that read it on the other side.
_Readers: TypeAlias = dict[str, list[tuple[onnx.NodeProto, int]]]


def _data(node: onnx.NodeProto) -> list[str]:
    """The inputs that a kernel on the device reads there. The host gives it the others."""
    if node.op_type in ("Shape", "Range"):
        return []
    is_shaped = node.op_type in _SHAPED.split() or node.op_type.startswith("Reduce")
    return node.input[:1] if is_shaped else [name for name in node.input if name]


def with_sound_indices(body: Body, inputs: Collection[str]) -> None:
    """Have the host refuse a bad index, and the device spread indices out where that is needed."""
    data = (name for name in inputs if body.tensor(name).dtype.name not in _STORED[2:])
    from_batch = edges.computed_from(body.recorder.nodes, data)

    def narrowed(name: str, node: View) -> Tensor:
        is_gather = node.proto.op_type in _GATHERS
        spreading = ("Expand",) if is_gather else ("Expand", "Reshape", "Add")
        if spread := body.writer(name, *spreading):
            first, second = spread.proto.input
            other = narrowed(second, node) if spread.proto.op_type == "Add" else spread.input(1)
            return narrowed(first, node).op(spread.proto.op_type, other, **spread.attributes)
        if (cast := body.writer(name, "Cast")) and cast.x.dtype == np.int32 and not is_gather:
            return cast.x
        indices = body.tensor(name)
        if is_gather and name in from_batch:
            indices = indices.cast(np.int64)
            # The CPU's Gather fails on just those, and says which.
            faults = out_of_range(node, indices).where(indices, 0)
            indices += node.op("Gather", np.zeros(1, np.int64), faults, name=node.proto.name)
        return indices if node.proto.op_type.endswith("ND") else indices.cast(np.int32)

    def rule(node: View) -> Tensor | None:
        name = node.proto.input[1]
        source = cast.x.dtype if (cast := node.source(1, "Cast")) else None
        rows = (node.known_dims() or ())[:1]
        is_code = source == np.bool_ or (source == np.uint8 and rows == (256,))
        is_ours = node.input(1).dtype == np.int32 and (is_code or name not in from_batch)
        if is_ours or node.x.dtype == np.int64 or body.shapes.constant(name) is not None:
            return None
        copy, result = nodes.copy(node.proto), node.recorder.fresh("indexed", node.y.dtype)
        copy.input[1], copy.output[0], copy.name = narrowed(name, node).name, result.name, ""
        node.recorder.nodes.append(copy)
        return result

    body.rewrite([*_INDEXED, "com.microsoft.GatherBlockQuantized"], rule)


class Crossings:
    """Says where each node of `body` runs, and records the copies.

    Attributes:
        on_host: The nodes that the provider could run, and must leave to the CPU.
        on_data: The names of the nodes that read tensors on the device, wherever they run.
    """

    def __init__(self, body: Body, inputs: Sequence[str], outputs: Sequence[str]) -> None:
        self._body, self._recorder, self._outputs = body, body.recorder, outputs
        self._nodes = edges.prune(body.recorder.nodes, outputs)
        stored = (name for name in inputs if body.tensor(name).dtype.name in _STORED)
        self._device = {name for name in stored if self._rank(name) != 0}
        self._fixed: set[str] = set()  # A session copies those once.
        self._stages: dict[str, int] = defaultdict(int)  # The most crossings that lead to each.
        self.on_host, self.on_data = list[onnx.NodeProto](), set[str]()

    def _fits(self, name: str) -> bool:
        dtype = self._body.shapes.dtype(name)
        return dtype is None or dtype.name in _TYPES

    def _rank(self, name: str) -> int | None:
        return self._body.shapes.rank(name)

    def _is_small(self, node: onnx.NodeProto) -> bool:
        sizes = fixed_sizes(self._body.shapes.dims(node.output[0]) or ())
        known = self._rank(node.output[0]) is not None and None not in sizes
        return known and math.prod(filter(None, sizes)) <= _FEW and node.op_type != "Range"

    def _needs_the_host(self, node: onnx.NodeProto) -> bool:
        if edges.subgraphs(node):
            return False
        data = _data(node)
        if node.op_type in _INDEXED:
            del data[1]
        return not all(map(self._fits, (*data, *filter(None, node.output))))

    def _wanted_on_host(self) -> set[str]:
        able = (node for node in self._nodes if not self._needs_the_host(node))
        from_device = edges.computed_from(able, self._device)
        wanted = {name for name in self._outputs if self._rank(name) == 0}
        for node in reversed(self._nodes):
            if node.op_type == "Shape":
                continue
            if node.output[0] not in from_device and self._is_small(node):
                wanted.update(node.output)
            is_pulled = not wanted.isdisjoint(node.output) and node.output[0] not in from_device
            stays = is_pulled or self._needs_the_host(node)
            wanted.update(set(node.input).difference(() if stays else _data(node)))
        return wanted

    def record(self) -> list[onnx.NodeProto]:
        wanted, stages = self._wanted_on_host(), self._stages
        # By their stage, and whether they go to the device.
        crossing = defaultdict[tuple[int, bool], _Readers](dict)
        for node in self._nodes:
            reads, data = edges.reads(node), _data(node)
            if self._fixed.issuperset(reads) and not node.op_type.startswith("Random"):
                self._fixed.update(node.output)
                continue
            on_data = [name for name in data if name in self._device]
            if on_data and node.op_type in ("ArgMax", "ArgMin"):  # ORT fetches its small result.
                stages[node.output[0]] = stages[reads[0]] + 1
                continue
            on_device = bool(on_data) or wanted.isdisjoint(node.output)
            on_device &= not self._needs_the_host(node)
            stage = max(stages[name] for name in reads)
            for index, name in enumerate(node.input) if node.op_type != "Shape" else ():
                there = on_device and name in data
                if name and name not in self._fixed and there != (name in self._device):
                    crossing[stages[name] + 1, there].setdefault(name, []).append((node, index))
                    stage = max(stage, stages[name] + 1)
            stages.update(dict.fromkeys(node.output, stage))
            if on_device:
                self._device.update(node.output)
            elif node.op_type == "Shape":
                self.on_host += [node] * (reads[0] not in self._device and self._fits(reads[0]))
            elif not self._needs_the_host(node) or node.op_type == "Cast":
                self.on_host.append(node)
            if on_data and (on_device or max(self._rank(n) or 0 for n in on_data) > 1):
                self.on_data.add(node.name)

        self._recorder.nodes = self._nodes
        for name in (
            name for name in self._outputs if name in self._device and self._rank(name) == 0
        ):
            self._give_out(name, crossing)
        for (_, there), readers in crossing.items():
            self._cross(readers, there)
        return edges.in_order(self._recorder.nodes)

    def _give_out(self, name: str, crossing: dict[tuple[int, bool], _Readers]) -> None:
        """A scalar joins the last copy to the host."""
        body, inner = self._body, self._recorder.claim(name)
        for node in (node for node in self._nodes if name in (*node.input, *node.output)):
            node.input[:], node.output[:] = (
                [inner if own == name else own for own in side]
                for side in (node.input, node.output)
            )
        body.shapes.types[inner] = body.shapes.types[name]
        for readers in (readers for readers in crossing.values() if name in readers):
            readers[inner] = readers.pop(name)
        last = self._recorder.node("Identity", [body.tensor(inner)], [body.tensor(name)])
        self.on_host.append(last)
        stage = max(self._stages[name] + 1, *(own for own, there in crossing if not there), 0)
        crossing[stage, False].setdefault(inner, []).append((last, 0))

    def _cross(self, readers: _Readers, there: bool) -> None:
        """Join those values on their own side, and part them again on the other."""
        recorder, values = self._recorder, [self._body.tensor(name) for name in readers]
        with self._recording(on_host=there):
            parts = [part for x in values for part in _as_floats(x, there)]
            joined = recorder.op("Concat", *parts, axis=0)
            shapes, sizes = ([x.op("Shape") for x in own] for own in (values, parts))
        if there:  # ORT would keep a node on the host if all that it reads is there, or is small.
            joined = joined.op("Concat", np.zeros(256, np.float32), axis=0)
        spans = pairwise([*accumulate(sizes, initial=recorder.constant([0], np.int64))])
        with self._recording(on_host=not there):
            for x, shape in zip(values, shapes, strict=True):
                value, *high = (
                    joined.op("Slice", *next(spans)).op("Reshape", shape, allowzero=1)
                    for _ in range(1 + (x.dtype.name in _INTEGERS))
                )
                whole = np.uint32 if there else np.int64
                value = high[0].cast(whole) * _HALF_WORD + value.cast(whole) if high else value
                value = value.cast(np.int32 if x.dtype == np.int64 else x.dtype)
                for node, index in readers[x.name]:
                    is_long = x.dtype == np.int64 and (not there or node.op_type.endswith("ND"))
                    node.input[index] = (value.cast(np.int64) if is_long else value).name

    @contextmanager
    def _recording(self, on_host: bool) -> Iterator[None]:
        start = len(self._recorder.nodes)
        yield
        if on_host:
            new = self._recorder.nodes[start:]
            self.on_host += [n for n in new if n.op_type not in ("Constant", "Mod", "Mul", "Div")]


def _as_floats(x: Tensor, on_host: bool) -> list[Tensor]:
    """An integer becomes the two halves of its low 32 bits."""
    halves = [x]
    if x.dtype.name in _INTEGERS:
        word = x.cast(np.int64) % _HALF_WORD**2 if on_host else x.cast(np.uint32)
        halves = [word - word // _HALF_WORD * _HALF_WORD, word // _HALF_WORD]
    return [half.cast(np.float32).op("Reshape", [-1]) for half in halves]
