"""Random operators as functions of the seed and the step, so that a resumed run draws the same."""

from __future__ import annotations

import itertools
import math

import numpy as np
import onnx

from ort_optim.graph.rounding import mix, random_key
from ort_optim.ir import edges, nodes
from ort_optim.model import storage
from ort_optim.model.body import Body, View
from ort_optim.recorder import Tensor, count_up_to, size_of

RANDOM = (
    *("RandomUniform", "RandomUniformLike", "RandomNormal", "RandomNormalLike"),
    *("Bernoulli", "Multinomial"),
)

DRAWS = "counter of draws"  # In the name of the node from which a hash of 32 bits starts.
_COLUMNS, _TERMS, _BITS = 256, 8, 10


class Draws:
    """Records seeded random numbers in place of ONNX's random operators.

    `key` is an int64 scalar that must change with each step.
    """

    def __init__(self, key: str) -> None:
        self.key, self._streams = key, itertools.count()

    def _words(self, count: Tensor) -> Tensor:
        """`count` fresh 32-bit numbers, of which the high bits are the best."""
        key = mix(count.recorder.tensor(self.key, np.int64) + next(self._streams))
        counter = key.op("Add", count_up_to(count), name=count.recorder.claim(DRAWS))
        return mix(mix(counter) + key)

    def uniform(self, shape: Tensor) -> Tensor:
        """Strictly between 0 and 1."""
        steps = (self._words(size_of(shape)) // 2**9).cast(np.float32)
        return ((steps + 0.5) * 2.0**-23).op("Reshape", shape, allowzero=1)

    def coarse(self, shape: Tensor) -> Tensor:
        """From 0 up to 1, at a small part of the cost of a hash for each element.

        A draw is the inner product of its row's and its column's random integers, modulo 1,024,
        which float32 holds exactly. Each row adds a random part of the last place.
        """
        recorder, size = shape.recorder, size_of(shape).op("Reshape", [1])
        rows = size // _COLUMNS + 1

        def integers(count: Tensor, sizes: list[int]) -> Tensor:
            return (self._words(count) // 2 ** (32 - _BITS)).cast(np.float32).op("Reshape", sizes)

        left = integers(rows * _TERMS, [-1, _TERMS])
        right = integers(recorder.constant([_TERMS * _COLUMNS], np.int64), [_TERMS, -1])
        products = left.op("MatMul", right * 2.0**-_BITS)
        draws = products - products.op("Floor") + integers(rows, [-1, 1]) * 2.0 ** (-2 * _BITS)
        return draws.op("Reshape", [-1]).op("Slice", [0], size).op("Reshape", shape, allowzero=1)


def step_key(seed: Tensor, step: Tensor) -> Tensor:
    return random_key(seed, seed.recorder.constant(0, np.int64), step, stream=2**16)


def seed_random_operators(body: Body, key: str, attention: set[str]) -> None:
    """`attention` holds the outputs of dropouts that are on although the file does not say so."""
    draws = Draws(key)

    def dropout(node: View) -> list[Tensor] | None:
        ratio = node.constant(1) if node.has(1) else np.array(0.5)
        mode = node.constant(2) if node.has(2) else np.array(node.y.name in attention)
        if (mode is not None and not mode) or (ratio is not None and not ratio):
            return None
        rate = node.input(1).cast(np.float32) if node.has(1) else node.recorder.constant(0.5, "f")
        if mode is None:
            rate = rate * node.input(2).cast(np.float32)
        keep = draws.coarse(node.x.op("Shape")) >= rate
        # ORT 1.19 crashes as it fuses a product with `1 / constant`.
        factor = keep.cast(np.float32) * (1 - rate).op("Max", 1e-30).op("Reciprocal")
        body.dropouts[node.y.name] = node.x.name, factor.name
        return [
            (node.x * factor.cast(node.x.dtype)).op("Reshape", node.x.op("Shape"), allowzero=1),
            keep,
        ]

    def random(node: View) -> Tensor:
        op_type, options = node.proto.op_type, node.attributes
        if op_type == "Multinomial":
            return _sampled_classes(node, draws)
        shape = (
            node.x.op("Shape") if node.has(0) else node.recorder.constant(options["shape"], "i8")
        )
        dtype = storage.DTYPES[options["dtype"]] if "dtype" in options else node.y.dtype
        u = draws.uniform(shape)
        if op_type == "Bernoulli":
            return (u < node.x.cast(np.float32)).cast(dtype)
        if "Uniform" in op_type:
            low, high = options.get("low", 0.0), options.get("high", 1.0)
            return (low + (high - low) * u).cast(dtype)
        normal = (-2 * u.op("Log")).sqrt() * (2 * math.pi * draws.uniform(shape)).op("Cos")
        return (options.get("mean", 0.0) + options.get("scale", 1.0) * normal).cast(dtype)

    def inside(node: View) -> None:
        """A loop's body draws from a key of its own in each round."""
        key = draws.key
        for graph in filter(is_random, edges.subgraphs(node.proto)):
            if node.proto.op_type == "Loop":
                number = body.recorder.tensor(graph.input[0].name, np.int64).op("Reshape", [])
                draws.key = mix(mix(body.recorder.tensor(key, np.int64)) + number).name
                for new in body.recorder.nodes:
                    body.learn(new)
            elif node.proto.op_type != "If":
                raise ValueError(
                    f"{nodes.describe(node.proto)} draws at random, and has no count of its rounds "
                    "to seed that with; draw before it, or export it as a Loop"
                )
            body.recorder.nodes = [*body.recorder.nodes, *graph.node]
            rewrite()
            nodes.replace_all(graph, body.recorder.nodes)
            body.recorder.nodes, draws.key = [], key

    def rewrite() -> None:
        body.rewrite(["Dropout"], dropout)
        body.rewrite(RANDOM, random)
        body.rewrite(["If", "Loop", "Scan", "SequenceMap"], inside)

    def is_random(graph: onnx.GraphProto) -> bool:
        return any(
            node.op_type in RANDOM
            or (node.op_type == "Dropout" and body.replacement(node, dropout) is not None)
            or any(map(is_random, edges.subgraphs(node)))
            for node in graph.node
        )

    rewrite()


def _sampled_classes(node: View, draws: Draws) -> Tensor:
    """Each is the number of classes whose cumulative probability is below a uniform draw."""
    samples = node.x.op("Shape", end=1).op(
        "Concat", [node.attributes.get("sample_size", 1), 1], axis=0
    )
    sums = (
        node.x.cast(np.float32).op("Softmax", axis=1).op("CumSum", np.int64(1)).op("Unsqueeze", [1])
    )
    below = sums < draws.uniform(samples) * sums.op("ReduceMax", [2])
    return below.cast(np.float32).sum(2).cast(node.y.dtype)
