"""Tables of 8 or 4 bits, with a scale and an offset for each row, as FBGEMM quantizes them."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from ort_optim.recorder import Tensor

BITS = {"int8": 8, "int4": 4}
PARTS = ("codes", "scales", "offsets")


def parts_of(shape: Sequence[int], bits: int) -> list[tuple[tuple[int, ...], np.dtype]]:
    """The shape and the type of each of a table's `PARTS`."""
    codes = (shape[0], -(-math.prod(shape[1:]) * bits // 8)), np.dtype(np.uint8)
    return [codes, *[((shape[0], 1), np.dtype(np.float32 if bits == 8 else np.float16))] * 2]


def is_smaller(table: np.ndarray, bits: int) -> bool:
    parts = parts_of(table.shape, bits)
    return sum(math.prod(shape) * dtype.itemsize for shape, dtype in parts) < table.nbytes


def quantized(name: str, rows: np.ndarray, bits: int) -> list[np.ndarray]:
    """The `PARTS` of some rows of the table `name`."""
    x, most = rows.reshape(len(rows), -1).astype(np.float32), np.float32(2**bits - 1)
    with np.errstate(all="ignore"):
        offsets = x.min(1, keepdims=True).astype(parts_of(x.shape, bits)[1][1])
        span = x.max(1, keepdims=True) - offsets
        scales = (span / most).astype(offsets.dtype)
        if not (np.isfinite(scales) & np.isfinite(offsets)).all():
            raise ValueError(f"{name!r} has values that {bits} bits with a scale cannot hold")
    if bits == 8:
        inverse = most / (span + np.float32(1e-8))
    else:
        scales[scales == 0] = 1
        inverse = 1 / scales.astype(np.float32)
    codes = np.rint((x - offsets) * inverse).clip(0, most).astype(np.uint8)
    if bits == 4:
        # A byte holds codes from half a row apart. ORT parts neighbours three times as slowly.
        low, high = np.hsplit(np.pad(codes, [(0, 0), (0, x.shape[1] % 2)]), 2)
        codes = low | high << 4
    return [codes, scales, offsets]


def look_up(
    parts: Sequence[Tensor], rows: Tensor, table: np.ndarray, bits: int, name: str
) -> Tensor:
    """Record those rows of `table`. The node that fails on a bad one gets `name`."""
    width, codes = (
        math.prod(table.shape[1:]),
        parts[0].op("Gather", rows, name=name).cast(np.float32),
    )
    scales, offsets = (part.op("Gather", rows).cast(np.float32) for part in parts[1:])
    if bits == 4:
        high = (codes * (1 / 16)).op("Floor")
        codes = (codes - high * 16).op("Concat", high, axis=-1)
        codes = codes.op("Slice", [0], [width], [-1]) if width % 2 else codes
    values = codes * scales + offsets
    if table.ndim != 2:
        shape = rows.op("Shape").op("Concat", table.shape[1:], axis=0)
        values = values.op("Reshape", shape, allowzero=1)
    return values.cast(table.dtype)
