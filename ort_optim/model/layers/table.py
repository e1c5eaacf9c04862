"""The table of layers, and the last stage: from a layer's node to a kernel or to its body."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import onnx
from onnx import helper

from ort_optim.graph.contract import DOMAIN
from ort_optim.ir import edges, nodes
from ort_optim.recorder import Recorder, Tensor

F = TypeVar("F", bound=Callable[..., Any])


@dataclass(frozen=True)
class Layer:
    """One row of the table.

    Attributes:
        body: From the node's inputs, and its attributes as keywords, to its outputs.
        kernel: Whether our kernel takes that node.
        fallible: The operator in the body that a bad batch can fail. It gets the node's name.
        loops: Whether the body takes `in_blocks`, which lets it save memory with a loop.
    """

    body: Callable[..., Tensor | Sequence[Tensor]]
    kernel: Callable[[onnx.NodeProto], bool] = lambda _: True
    fallible: str = ""
    loops: bool = False


LAYERS: dict[str, Layer] = {}


def layer(*names: str, **options: Any) -> Callable[[F], F]:
    def register(body: F) -> F:
        LAYERS.update(dict.fromkeys(names, Layer(body, **options)))
        return body

    return register


def is_layer(node: onnx.NodeProto) -> bool:
    return node.domain == DOMAIN and node.op_type in LAYERS


def record(
    name: str, x: Tensor, *others: Tensor | None, outputs: int = 1, **attributes: Any
) -> list[Tensor]:
    """Append a layer's node. Its outputs have the type of `x`."""
    results = [x.recorder.fresh(name.lower(), x.dtype) for _ in range(outputs)]
    x.recorder.node(name, [x, *others], results, domain=DOMAIN, **attributes)
    return results


def expanded(
    body: Iterable[onnx.NodeProto],
    recorder: Recorder,
    fused: Container[str] = (),
    in_blocks: bool = False,
) -> list[onnx.NodeProto]:
    """The nodes for a host with the kernels `fused`. `recorder` gives free names."""

    def expand(node: onnx.NodeProto) -> None:
        if edges.subgraphs(node):
            for graph in edges.subgraphs(node := nodes.copy(node)):
                inner = expanded(graph.node, recorder, fused, in_blocks)
                nodes.replace_all(graph, edges.prune(inner, [own.name for own in graph.output]))
                nodes.name_all(graph.node)
                graph.value_info.extend(  # ORT cannot infer what a kernel makes.
                    helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None)
                    for own in graph.node
                    for name in (own.output if own.domain == DOMAIN else ())
                )
        if not is_layer(node):
            return recorder.nodes.append(node)
        own, start = LAYERS[node.op_type], len(recorder.nodes)
        if node.op_type in fused and own.kernel(node):
            return recorder.nodes.append(_without_gaps(node))
        inputs = [recorder.tensor(name, np.float32) if name else None for name in node.input]
        options = nodes.attributes(node) | ({"in_blocks": in_blocks} if own.loops else {})
        results = own.body(*inputs, **options)
        results = [results] if isinstance(results, Tensor) else results
        names = {x.name: name for x, name in zip(results, node.output, strict=False)}
        recorded, recorder.nodes[start:] = recorder.nodes[start:], []
        for new in recorded:
            new.input[:], new.output[:] = (
                [names.get(n, n) for n in x] for x in (new.input, new.output)
            )
            new.name = node.name if new.op_type == own.fallible else ""
            expand(new)

    return recorder.aside(lambda: list(map(expand, body)))[0]


def _without_gaps(node: onnx.NodeProto) -> onnx.NodeProto:
    """A kernel cannot have empty inputs, so the bits of `absent` say where those were."""
    if all(node.input):
        return node
    copy = nodes.copy(node)
    absent = sum(1 << place for place, name in enumerate(copy.input) if not name)
    copy.input[:] = list(filter(None, copy.input))
    copy.attribute.append(helper.make_attribute("absent", absent))
    return copy
