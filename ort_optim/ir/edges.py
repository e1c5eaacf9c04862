"""Which values a node reads, and which nodes a value needs."""

from __future__ import annotations

import heapq
from collections.abc import Container, Iterable, Iterator, Sequence

import onnx

_WITH_GRAPHS = frozenset({"If", "Loop", "Scan", "SequenceMap"})
DIFFERENTIABLE = ("If", "Scan")


def subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    if not node.domain and node.op_type not in _WITH_GRAPHS:  # Reading attributes is slow.
        return []
    return [item.g for item in node.attribute if item.type == onnx.AttributeProto.GRAPH]


def walk(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """The nodes, each after those of its subgraphs."""
    for node in nodes:
        for graph in subgraphs(node):
            yield from walk(graph.node)
        yield node


def graphs(graph: onnx.GraphProto) -> list[onnx.GraphProto]:
    """The graph, after all of those inside it."""
    return [*(own for node in walk(graph.node) for own in subgraphs(node)), graph]


def flattened(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """To follow values through `If` and `Scan`: their subgraphs' nodes, joined by `Identity`."""

    def joined(sources: Iterable[str], results: Iterable[str]) -> Iterator[onnx.NodeProto]:
        for source, result in zip(sources, results, strict=False):
            yield onnx.NodeProto(op_type="Identity", input=[source], output=[result])

    for node in nodes:
        if node.op_type not in DIFFERENTIABLE or node.domain:
            yield node
            continue
        for graph in subgraphs(node):
            yield from joined(node.input, (value.name for value in graph.input))
            yield from flattened(graph.node)
            yield from joined((value.name for value in graph.output), node.output)


def defined(graph: onnx.GraphProto) -> list[str]:
    """The names that `graph` itself gives a value."""
    names = [value.name for value in graph.input] + [value.name for value in graph.initializer]
    return names + [name for node in graph.node for name in node.output if name]


def reads(node: onnx.NodeProto) -> list[str]:
    """The node's inputs, then whatever its subgraphs capture from outside."""
    names = node.input[:]  # A slice is much faster to read than the field itself.
    if node.op_type in _WITH_GRAPHS or node.domain:
        names += captured(node)
    return [*filter(None, names)] if "" in names else names


def captured(node: onnx.NodeProto) -> list[str]:
    """What the node's subgraphs read from outside."""
    names = []
    for graph in subgraphs(node):
        local = set(defined(graph))
        used = [name for inner in graph.node for name in reads(inner)]
        used += [output.name for output in graph.output]
        names += [name for name in used if name not in local]
    return names


def in_order(nodes: Sequence[onnx.NodeProto]) -> list[onnx.NodeProto]:
    """The nodes, each after those that it reads, and otherwise as they were.

    Any that read one another in a circle come last.
    """
    writers = {name: place for place, node in enumerate(nodes) for name in node.output if name}
    needs = [{writers[name] for name in reads(node) if name in writers} for node in nodes]
    readers: list[list[int]] = [[] for _ in nodes]
    for place, sources in enumerate(needs):
        for source in sources:
            readers[source].append(place)
    ready, order = [place for place, sources in enumerate(needs) if not sources], []
    while ready:
        order.append(done := heapq.heappop(ready))
        for place in readers[done]:
            needs[place].remove(done)
            if not needs[place]:
                heapq.heappush(ready, place)
    return [nodes[place] for place in (*order, *(p for p, left in enumerate(needs) if left))]


def prune(
    nodes: Sequence[onnx.NodeProto], outputs: Iterable[str], given: Container[str] = ()
) -> list[onnx.NodeProto]:
    """The nodes that `outputs` depend on, in their order, if the values `given` are at hand."""
    needed, kept = set(outputs), []
    for node in reversed(nodes):
        if not needed.isdisjoint(node.output[:]):
            needed.update([name for name in reads(node) if name not in given])
            kept.append(node)
    return kept[::-1]


def computed_from(nodes: Iterable[onnx.NodeProto], sources: Iterable[str]) -> set[str]:
    """The values that depend on the contents of `sources`, and not only on their shapes."""
    found = set(sources)
    for node in nodes:
        if node.op_type not in ("Shape", "Size") and not found.isdisjoint(reads(node)):
            found.update(node.output)
    return found


def contents_behind(nodes: Sequence[onnx.NodeProto], results: Iterable[str]) -> set[str]:
    """The reverse of `computed_from`: the values on whose contents `results` depend."""
    found = set(results)
    for node in reversed(nodes):
        if node.op_type not in ("Shape", "Size") and not found.isdisjoint(node.output):
            found.update(reads(node))
    return found
