"""A product with a matrix as it is stored: in 16 bits, or in codes of a few."""

from __future__ import annotations

import numpy as np
from onnx import TensorProto

from ort_optim.ir import loops
from ort_optim.ir.loops import Block
from ort_optim.model.layers.table import layer
from ort_optim.recorder import Tensor

_TILE = 1 << 20  # So many of a matrix's elements are float32 at a time.

# What the codes of bitsandbytes stand for, by `quant_type`: FP4, and NF4 (Dettmers et al., 2023).
_FP4 = np.array([0, 1 / 16, 8, 12, 4, 6, 2, 3], np.float32) / 12
LEVELS = (
    np.r_[_FP4, -_FP4],
    np.array([
        -1, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0,
        0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1,
    ], np.float32),
)  # fmt: skip


def unpacked(packed: Tensor, bits: int, levels: Tensor | None = None) -> Tensor:
    """The codes in each byte as floats, on a new last axis: low bits first, or else `levels`."""
    codes = np.arange(256)[:, None] >> np.arange(0, 8, bits) & 2**bits - 1
    table = codes.astype(np.float32) if levels is None else levels.op("Gather", codes[:, ::-1])
    return packed.recorder.op("Gather", table, packed.cast(np.int32))


@layer("MatrixProduct")
def _matrix_product(a: Tensor, b: Tensor, transA: int) -> Tensor:
    """The gradient of a matrix. Other uses of this kernel are made only where a host has it."""
    return a.op("Flatten", axis=-1).op("Gemm", b.op("Flatten", axis=-1), transA=transA)


@layer("NarrowProduct", loops=True)
def _narrow_product(
    a: Tensor,
    matrix: Tensor,
    bias: Tensor | None = None,
    scales: Tensor | None = None,
    zeros: Tensor | None = None,
    levels: Tensor | None = None,
    *,
    transB: int,
    rows: int,
    columns: int,
    bits: int = 0,
    block: int = 0,
    in_blocks: bool,
) -> Tensor:
    """a @ matrix + bias, or with its transpose. It has so many `rows` and `columns` as stored.

    With `bits` it holds codes, and each `block` of them stands for (code - zero) * scale. A row
    starts a block, and a missing zero is the middle code. With `levels`, codes stand for level *
    scale, and blocks run on from row to row.
    """
    step = columns if levels is not None or not bits else -(-columns // block) * block
    is_ragged = bool(bits and step % block)

    def tile(part: Block) -> Tensor:
        # Else a runtime would expand a constant once, and keep it.
        after = loops.viewed_after if in_blocks else loops.copied_after
        stored = after(matrix, a) if part.start is None else matrix
        if scales is None:
            return part.of(stored, 0).op("Cast", to=TensorProto.FLOAT)

        def cut(x: Tensor) -> Tensor:
            return x if is_ragged else part.of(x.op("Reshape", [rows, -1]), 0)

        codes = unpacked(cut(stored), bits, levels)
        if is_ragged:
            codes = codes.op("Reshape", [-1]).op("Pad", [0, -(rows * step + 1 & ~1) % block])
        codes = codes.op("Reshape", [-1, block])
        if levels is None:
            codes -= 2.0 ** (bits - 1) if zeros is None else cut(zeros).op("Reshape", [-1, 1])
        values = codes * cut(scales).op("Reshape", [-1, 1])
        if is_ragged:
            values = values.op("Reshape", [-1]).op("Slice", [0], [rows * step])
        values = values.op("Reshape", [-1, step])
        return values if step == columns else values.op("Slice", [0], [columns], [1])

    def work(part: Block) -> tuple[list[Tensor], list[Tensor]]:
        if transB:
            return [a.op("MatMul", tile(part).op("Transpose", perm=[1, 0]))], []
        return [], [part.of(a, -1).op("MatMul", tile(part))]

    if bits and transB and zeros is None and levels is None:
        sizes = {"K": columns, "N": rows, "bits": bits, "block_size": block}
        y = a.op("MatMulNBits", matrix, scales, domain="com.microsoft", **sizes)
    else:
        is_large = in_blocks and rows * columns > _TILE and not is_ragged
        count, size = a.recorder.constant([rows], np.int64), max(_TILE // columns, 1)
        joined, summed = loops.in_blocks(count, size if is_large else None, -1, work)
        [y] = (*joined, *summed)
    return y if bias is None else y + bias
