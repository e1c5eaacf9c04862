"""Bring out the weights inside `If` and `Scan`, so that they train as any other."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import onnx

from ort_optim.ir import edges, nodes
from ort_optim.model import storage
from ort_optim.recorder import Recorder


def inner_graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    """The subgraphs that a gradient can reach, each after those inside it."""
    for node in graph.node:
        for own in edges.subgraphs(node) if node.op_type in edges.DIFFERENTIABLE else ():
            yield from inner_graphs(own)
            yield own


def hoist(graph: onnx.GraphProto, arrays: dict[str, np.ndarray]) -> list[str]:
    """Move their float initializers to `arrays`, in place, and return the names of those.

    Two branches may use one name for different values, so each value first gets a name of its own.
    """
    names, moved = Recorder([*arrays, *edges.defined(graph)]), []
    for node in graph.node:
        if node.op_type in edges.DIFFERENTIABLE and not node.domain:
            [copy] = nodes.renamed([node], names, {name: name for name in node.output})
            del node.attribute[:]
            node.attribute.extend(copy.attribute)
    for own in inner_graphs(graph):
        for tensor in [t for t in own.initializer if t.data_type in storage.FLOAT_TYPES]:
            moved.append(tensor.name)
            arrays[tensor.name] = storage.read(tensor)
            own.initializer.remove(tensor)
        keep_own_outputs(own, names)
    return moved


def keep_own_outputs(graph: onnx.GraphProto, names: Recorder) -> None:
    """A subgraph may not give out a value from outside as it is."""
    local = set(edges.defined(graph))
    for value in (value for value in graph.output if value.name not in local):
        outer, value.name = value.name, names.claim(f"{value.name}/given")
        graph.node.add(op_type="Identity", input=[outer], output=[value.name], name=value.name)
