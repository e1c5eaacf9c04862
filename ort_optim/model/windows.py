"""The attributes that convolutions and pools share."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ort_optim.recorder import Tensor


class Window:
    """The geometry of a convolution or a pooling.

    Each array has an entry for each spatial axis; `pads` has the starts, then the ends.
    """

    def __init__(self, attributes: Mapping[str, Any], kernel: Sequence[int]) -> None:
        self.kernel, self.rank = np.array(kernel, np.int64), len(kernel)
        self.auto_pad: str = attributes.get("auto_pad", "NOTSET")
        self.strides, self.dilations = (
            np.array(attributes.get(name) or [1] * self.rank, np.int64)
            for name in ("strides", "dilations")
        )
        pads = attributes.get("pads") if self.auto_pad == "NOTSET" else None
        self.pads = np.array(pads or [0] * 2 * self.rank, np.int64)
        self.extent = (self.kernel - 1) * self.dilations + 1

    @property
    def may_skip_a_start(self) -> bool:
        """Automatic padding can come out below -1, which some runtimes take as a later start."""
        return self.auto_pad.startswith("SAME") and bool((self.strides > self.extent + 1).any())

    def covered(self, positions: Tensor) -> Tensor:
        """The extent of that many windows."""
        return (positions - 1) * self.strides + self.extent

    def automatic_start(self, excess: Tensor) -> Tensor:
        """The share of the automatic padding at the start of each axis."""
        excess = excess.op("Max", 0)
        return excess // 2 if self.auto_pad == "SAME_UPPER" else excess - excess // 2

    def start(self, excess: Tensor) -> Tensor:
        """The padding at the start of each axis, where the windows cover `excess` beyond it."""
        if self.auto_pad.startswith("SAME"):
            return self.automatic_start(excess)
        return excess.recorder.constant(self.pads[: self.rank])

    def unfolded(self, x: Tensor, axis: int) -> Tensor:
        """What each tap sees of `x`, which the windows just cover, along an `axis` of size 1."""
        for own in range(-1, -1 - self.rank, -1):
            size, stride, dilation = (
                int(a[own]) for a in (self.kernel, self.strides, self.dilations)
            )
            ends = [(tap * dilation, (tap + 1 - size) * dilation or 2**62) for tap in range(size)]
            if size * stride > 1:
                parts = [x.op("Slice", [start], [end], [own], [stride]) for start, end in ends]
                x = x.recorder.op("Concat", *parts, axis=axis) if size > 1 else parts[0]
        return x

    @property
    def steps(self) -> dict[str, list[int]]:
        return {"strides": self.strides.tolist(), "dilations": self.dilations.tolist()}


def placed(x: Tensor, start: Tensor, size: Tensor) -> Tensor:
    """`x` at `start`, which may be negative, among zeros of that spatial size."""
    end = size - start - x.op("Shape", start=2)
    return x.op("Pad", x.recorder.op("Concat", [0, 0], start, [0, 0], end, axis=0))
