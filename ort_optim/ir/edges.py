"""Which values a node reads, and which nodes a value needs."""

from __future__ import annotations

from collections.abc import Container, Iterable, Sequence

import onnx

_WITH_GRAPHS = frozenset({"If", "Loop", "Scan", "SequenceMap"})


def subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    if not node.domain and node.op_type not in _WITH_GRAPHS:  # Reading attributes is slow.
        return []
    return [item.g for item in node.attribute if item.type == onnx.AttributeProto.GRAPH]


def defined(graph: onnx.GraphProto) -> list[str]:
    """The names that `graph` itself gives a value."""
    names = [value.name for value in graph.input] + [value.name for value in graph.initializer]
    return names + [name for node in graph.node for name in node.output if name]


def reads(node: onnx.NodeProto) -> list[str]:
    """The node's inputs, then whatever its subgraphs capture from outside."""
    names = list(filter(None, node.input))
    for graph in subgraphs(node):
        local = set(defined(graph))
        used = [name for inner in graph.node for name in reads(inner)]
        used += [output.name for output in graph.output]
        names += [name for name in used if name not in local]
    return names


def prune(
    nodes: Sequence[onnx.NodeProto], outputs: Iterable[str], given: Container[str] = ()
) -> list[onnx.NodeProto]:
    """The nodes that `outputs` depend on, in their order, if the values `given` are at hand."""
    needed, kept = set(outputs), []
    for node in reversed(nodes):
        if not needed.isdisjoint(node.output):
            needed.update(name for name in reads(node) if name not in given)
            kept.append(node)
    return kept[::-1]


def computed_from(nodes: Iterable[onnx.NodeProto], sources: Iterable[str]) -> set[str]:
    """The values that depend on the contents of `sources`, and not only on their shapes."""
    found = set(sources)
    for node in nodes:
        if node.op_type not in ("Shape", "Size") and not found.isdisjoint(reads(node)):
            found.update(node.output)
    return found
