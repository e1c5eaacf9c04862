"""The 1cycle policy."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass

from ort_optim.arguments import flag, integer, number
from ort_optim.schedules.arithmetic import Number, at_least, between, fraction, where
from ort_optim.schedules.base import Schedule


@dataclass(frozen=True)
class OneCycle(Schedule):
    """One rise and fall of the rate, mirrored by momentum, then a decay. As in DeepSpeed.

    With `x` going from 0 to 1 and back, and `k` the decay steps since the cycle's end::

        lr       = (min_lr  + (max_lr  - min_lr)  * x) / (1 + decay_lr_rate  * k)
        momentum = (max_mom - (max_mom - min_mom) * x) * (1 + decay_mom_rate * k)

    Smith, "A disciplined approach to neural network hyper-parameters", arXiv:1803.09820.

    Args:
        cycle_min_lr: the rate at both ends of the cycle.
        cycle_max_lr: the rate at its peak.
        decay_lr_rate: how fast the rate falls after the cycle.
        cycle_first_step_size: steps of the rise, above 0.
        cycle_second_step_size: steps of the fall; None for as many as the rise.
        cycle_first_stair_count: equal jumps in the rise; 0 for a straight line.
        cycle_second_stair_count: equal jumps in the fall; None for as many as the rise.
        decay_step_size: steps per unit of `k`; 0 for no decay.
        cycle_momentum: whether there is a momentum curve.
        cycle_min_mom: the momentum at the peak.
        cycle_max_mom: the momentum at both ends of the cycle, below 1.
        decay_mom_rate: how fast momentum grows after the cycle. Above 0, it passes 1 in time.
    """

    cycle_min_lr: float
    cycle_max_lr: float
    _: KW_ONLY
    decay_lr_rate: float = 0.0
    cycle_first_step_size: int = 2000
    cycle_second_step_size: int | None = None
    cycle_first_stair_count: int = 0
    cycle_second_stair_count: int | None = None
    decay_step_size: int = 0
    cycle_momentum: bool = True
    cycle_min_mom: float = 0.8
    cycle_max_mom: float = 0.9
    decay_mom_rate: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_range("cycle_min_lr", "cycle_max_lr")
        self._check("cycle_first_step_size", integer, at_least=1)
        self._check("cycle_first_stair_count", integer)
        for name in ("cycle_second_step_size", "cycle_second_stair_count"):
            if getattr(self, name) is not None:
                self._check(name, integer)
        self._check("decay_step_size", integer)
        self._check("decay_lr_rate", number)
        self._check("decay_mom_rate", number)
        self._check("cycle_momentum", flag)
        self._ignore_idle_options()
        self._check_range("cycle_min_mom", "cycle_max_mom", below=1)

    def _ignore_idle_options(self) -> None:
        if not self.cycle_momentum:
            for name in ("cycle_min_mom", "cycle_max_mom", "decay_mom_rate"):
                self._ignore(name, "with cycle_momentum=False")
        if self.cycle_second_step_size == 0 and self.cycle_second_stair_count:
            self._ignore("cycle_second_stair_count", "with cycle_second_step_size=0")
        if self.decay_step_size == 0:
            self._ignore("decay_lr_rate", "with decay_step_size=0")
            self._ignore("decay_mom_rate", "with decay_step_size=0")
        elif self.decay_lr_rate == self.decay_mom_rate == 0:
            self._ignore("decay_step_size", "without decay_lr_rate or decay_mom_rate")

    def _rate(self, p: Number) -> Number:
        lr = between(self.cycle_min_lr, self.cycle_max_lr, self._height(p))
        return lr / self._decay(p, self.decay_lr_rate) if self.decay_lr_rate else lr

    def _momentum(self, p: Number) -> Number | None:
        if not self.cycle_momentum:
            return None
        momentum = between(self.cycle_max_mom, self.cycle_min_mom, self._height(p))
        return momentum * self._decay(p, self.decay_mom_rate) if self.decay_mom_rate else momentum

    def _height(self, p: Number) -> Number:
        """`x`: 0 at the start, 1 at the peak, and 0 from the cycle's end on."""
        up, down = self._phase_lengths()
        up_stairs, down_stairs = self.cycle_first_stair_count, self.cycle_second_stair_count
        rising = fraction(p, up, up_stairs)
        falling = fraction(up + down - p, down, up_stairs if down_stairs is None else down_stairs)
        return where(p < up, rising, falling)

    def _decay(self, p: Number, rate: float) -> Number:
        k = at_least(p - sum(self._phase_lengths()), 0.0) / self.decay_step_size
        return 1 + rate * k

    def _phase_lengths(self) -> tuple[int, int]:
        up, down = self.cycle_first_step_size, self.cycle_second_step_size
        return up, up if down is None else down
