"""The learning-rate range test."""

from __future__ import annotations

from dataclasses import dataclass

from ort_optim.arguments import flag, integer, number
from ort_optim.schedules.arithmetic import Number, floor
from ort_optim.schedules.base import Schedule


@dataclass(frozen=True, kw_only=True)
class LRRangeTest(Schedule):
    """A rate that keeps growing, to find where training diverges. As in DeepSpeed.

    `lr = min_lr * (1 + step_rate * p / step_size)`; a staircase rounds `p / step_size` down.
    """

    lr_range_test_min_lr: float = 1e-3
    lr_range_test_step_size: int = 2000
    lr_range_test_step_rate: float = 1.0
    lr_range_test_staircase: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check("lr_range_test_min_lr", number)
        self._check("lr_range_test_step_size", integer, at_least=1)
        self._check("lr_range_test_step_rate", number)
        self._check("lr_range_test_staircase", flag)
        if self.lr_range_test_step_rate == 0:
            self._ignore("lr_range_test_step_size", "with lr_range_test_step_rate=0")
            self._ignore("lr_range_test_staircase", "with lr_range_test_step_rate=0")

    def _rate(self, p: Number) -> Number:
        intervals = p / self.lr_range_test_step_size
        if self.lr_range_test_staircase:
            intervals = floor(intervals)
        return self.lr_range_test_min_lr * (1 + self.lr_range_test_step_rate * intervals)
