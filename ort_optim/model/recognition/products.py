"""Find the products whose matrix is stored in fewer than 32 bits."""

from __future__ import annotations

from typing import Any

import numpy as np

from ort_optim.model import layers, storage
from ort_optim.model.body import View
from ort_optim.model.layers.products import LEVELS, unpacked
from ort_optim.model.recognition.algebra import Formula
from ort_optim.recorder import Tensor


def half(node: View) -> Tensor | None:
    formula, options = Formula(node), node.attributes
    matrix, turned = formula.origin(node.proto.input[1]), options.get("transB", 0)
    while (own := formula.made_by(matrix, "Transpose")) and len(own.known_dims() or ()) == 2:
        matrix, turned = formula.origin(own.x.name), 1 - turned
    shapes = node.body.shapes
    is_plain = [options.get(n, 1) for n in ("alpha", "beta")] == [1, 1] and not options.get(
        "transA"
    )
    if matrix not in node.body.parameters or shapes.dtype(matrix) not in storage.FLOATS[1:3]:
        return None
    match shapes.dims(matrix):
        case int(rows), int(columns) if rows and columns and is_plain and node.known_dims():
            weights = node.body.tensor(matrix)
            y = _product(node, weights, [], transB=turned, rows=rows, columns=columns)
            return y + node.input(2).cast(np.float32) if node.has(2) else y
    return None


def n_bits(node: View) -> Tensor | None:
    """Unless it has group indices, or codes that straddle bytes."""
    columns, rows, block = (node.attributes[name] for name in ("K", "N", "block_size"))
    bits, zeros = node.attributes.get("bits", 4), node.optional(3)
    if node.has(4) or 8 % bits or node.attributes.get("weight_prepacked"):
        return None
    if zeros is not None and zeros.dtype == np.uint8:
        zeros = unpacked(zeros, bits).op("Reshape", [rows, -1])
        zeros = zeros.op("Slice", [0], [-(-columns // block)], [1])
    others = [node.optional(5), node.input(2), zeros]
    sizes = {"rows": rows, "columns": columns, "bits": bits, "block": block}
    return _product(node, node.input(1), others, transB=1, **sizes)


def bitsandbytes(node: View) -> Tensor:
    options = node.attributes
    others = [None, node.input(2), None, node.recorder.constant(LEVELS[options["quant_type"]])]
    sizes = {"rows": options["N"], "columns": options["K"], "block": options["block_size"]}
    return _product(node, node.input(1), others, transB=options.get("transB", 1), bits=4, **sizes)


def _product(node: View, matrix: Tensor, others: list[Tensor | None], **options: Any) -> Tensor:
    x, *rest = (None if own is None else own.cast(np.float32) for own in (node.x, *others))
    assert x is not None
    return layers.record("NarrowProduct", x, matrix, *rest, **options)[0]
