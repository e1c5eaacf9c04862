"""Random operators as functions of the seed and the step, so that a resumed run draws the same."""

from __future__ import annotations

import itertools
import math

import numpy as np

from ort_optim.graph.rounding import mix, random_key
from ort_optim.ir.recorder import Tensor, count_up_to, size_of
from ort_optim.model import storage
from ort_optim.model.body import Body, View

RANDOM = ("RandomUniform", "RandomUniformLike", "RandomNormal", "RandomNormalLike", "Bernoulli")

_COLUMNS, _TERMS, _BITS = 256, 8, 10


class Draws:
    """`key` is an int64 scalar that must change with each step."""

    def __init__(self, key: str) -> None:
        self._key, self._streams = key, itertools.count()

    def _words(self, count: Tensor) -> Tensor:
        """That many fresh 32-bit numbers, of which the high bits are the best."""
        key = mix(count.recorder.tensor(self._key, np.int64) + next(self._streams))
        return mix(mix(key + count_up_to(count)) + key)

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
        return [
            (node.x * factor.cast(node.x.dtype)).op("Reshape", node.x.op("Shape"), allowzero=1),
            keep,
        ]

    def random(node: View) -> Tensor:
        op_type, options = node.proto.op_type, node.attributes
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

    body.rewrite(["Dropout"], dropout)
    body.rewrite(RANDOM, random)
