"""What a rule is: its options, its state, and its update of one tensor as arithmetic."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any, ClassVar, Literal, TypeAlias

from ort_optim import arguments
from ort_optim.ir.recorder import Tensor

Rate: TypeAlias = float | Callable[[int], float]
State: TypeAlias = dict[str, Tensor]

# Below this a float32 square underflows, so a smaller `eps` would let an update divide by zero.
SMALLEST_EPS = 1e-19


@dataclass(frozen=True)
class Slot:
    """One state tensor: shaped like its parameter, or with one value a row."""

    name: str
    per_row: bool = False
    dtype: str = "float32"
    initial: float | Literal["weights"] = 0.0


@dataclass(frozen=True)
class Step:
    """What an update sees besides its tensors.

    `t` is the int64 number of this step, from 1. `row_squares(x, mean)` sums or averages
    `x * x` over each row, keeping the rank. `stored(slot, x)` is `x` as it will read back from
    that slot, which differs for a slot narrower than float32.
    """

    lr: Tensor
    momentum: Tensor
    t: Tensor
    row_squares: Callable[[Tensor, bool], Tensor]
    stored: Callable[[str, Tensor], Tensor]


def checked_rate(rate: Any, name: str = "lr") -> Rate:
    return rate if callable(rate) else arguments.number(name, rate)


@dataclass(frozen=True, kw_only=True)
class Rule(ABC):
    """An optimizer's update, for one parameter.

    `lr` is a number, a schedule, or any function of the count of steps taken. `rounding`
    applies where a float32 result is stored as float16 or bfloat16: `"stochastic"` keeps small
    updates in expectation, `"nearest"` loses those under half a unit in the last place.
    """

    lr: Rate = 0.01
    rounding: Literal["stochastic", "nearest"] = "stochastic"

    rowwise: ClassVar[bool] = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "lr", checked_rate(self.lr))
        self._check("rounding", arguments.choice, allowed=("stochastic", "nearest"))

    def _check(self, name: str, check: Callable[..., Any], **limits: Any) -> None:
        object.__setattr__(self, name, check(name, getattr(self, name), **limits))

    @abstractmethod
    def slots(self) -> tuple[Slot, ...]:
        """The state kept for each parameter."""

    @abstractmethod
    def update(self, w: Tensor, g: Tensor, state: State, step: Step) -> tuple[Tensor, State]:
        """New weights and state of the touched rows. Per-row state broadcasts against `w`.

        Each result must depend on every use of the value that it replaces: that is all that
        orders a write in place after the reads.
        """

    def sweep_due(self, t: Tensor) -> Tensor | None:
        """Whether step `t` begins with `sweep`; None for a rule that never sweeps."""
        return None

    def sweep(self, w: Tensor, state: State, step: Step) -> tuple[Tensor, State]:
        """New weights, and the state that changes, in a pass over every row.

        On a step when no sweep is due, it must give back the values that it got.
        """
        return w, {}

    def initial_momentum(self) -> float | None:
        """The value of the `momentum` input unless a schedule cycles it; None if there is none."""
        return None

    def options(self) -> dict[str, Any]:
        """Every option but the rate, as JSON values."""
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        del values["lr"]
        return {k: list(v) if isinstance(v, tuple) else v for k, v in values.items()}

    def attributes(self) -> dict[str, Any]:
        """The options as the attributes of the rule's operator."""
        return self.options()
