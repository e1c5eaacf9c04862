"""The attributes that convolutions and pools share."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np


class Window:
    """Each array has an entry for each spatial axis; `pads` has the starts, then the ends."""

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
    def steps(self) -> dict[str, list[int]]:
        return {"strides": self.strides.tolist(), "dilations": self.dilations.tolist()}
