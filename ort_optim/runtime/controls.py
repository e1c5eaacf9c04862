"""The calls that `Optimizer` and `Trainer` have in common. Each goes straight to their store."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import fields
from types import MappingProxyType
from typing import Any, ClassVar

from ort_optim import arguments
from ort_optim.atomic import FilePath
from ort_optim.checkpoint.matching import LoadOptions
from ort_optim.rules import Rate
from ort_optim.runtime import loading, saving
from ort_optim.runtime.arrays import Arrays
from ort_optim.runtime.sessions import Sessions
from ort_optim.runtime.store import Store


def _step_option(name: str, doc: str) -> property:
    return property(
        lambda self: getattr(self._store.options, name),
        lambda self, value: self._store.set_options(**{name: value}),
        doc=f"{doc} Assignable; the next step then opens a new session.",
    )


class Controls:
    """The calls that `Optimizer` and `Trainer` share: rates, state, `save` and `load`.

    For a class that holds a `Store` and its `Sessions`.
    """

    _store: Store
    _sessions: Sessions
    _FIXED: ClassVar[tuple[str, ...]] = ("rules", "device", "kernels", "threads", "cuda_graph")

    nonfinite = _step_option("nonfinite", 'What NaN and infinity do: "raise", "skip" or "allow".')
    clip_norm = _step_option("clip_norm", "The limit on the gradients' global norm, or None.")
    clip_value = _step_option("clip_value", "The limit on each element of a gradient, or None.")

    @property
    def params(self) -> Arrays:
        """The weights by name. Assigning to a name copies into the array that is there."""
        return Arrays("params", self._store.tensors.weights, self._store)

    @property
    def state(self) -> Mapping[str, Arrays]:
        """Each parameter's state by name, as in `state["items"]["sum"]`; assignable likewise."""
        state = self._store.tensors.state
        return MappingProxyType(
            {
                name: Arrays(f"state[{name!r}]", slots, self._store, name)
                for name, slots in state.items()
            }
        )

    @property
    def step_count(self) -> int:
        """The number of steps applied."""
        return self._store.step_count()

    @step_count.setter
    def step_count(self, count: int) -> None:
        self._store.set_step_count(count)

    @property
    def skipped_steps(self) -> int:
        """The number of steps that `nonfinite="skip"` has left out."""
        return self._store.skipped_steps

    @property
    def loss_scale(self) -> float:
        """What gradients are divided by before they are checked, clipped and applied."""
        return self._store.loss_scale

    @loss_scale.setter
    def loss_scale(self, scale: float) -> None:
        self._store.set_loss_scale(scale)

    @property
    def seed(self) -> int:
        """What stochastic rounding draws from."""
        return self._store.seed

    @seed.setter
    def seed(self, seed: int) -> None:
        self._store.set_seed(seed)

    @property
    def kernels(self) -> str:
        """`"fused"` or `"portable"`: what runs the steps."""
        return "portable" if self._sessions.library is None else "fused"

    @property
    def device(self) -> str:
        return str(self._store.device)

    def get_learning_rate(self, group: str | None = None) -> float:
        """The rate of the next step: of the group with that pattern, or that all groups share."""
        with self._store.lock:
            return self._store.rates.get(self._store.step_count(), group)

    def set_learning_rate(self, learning_rate: Rate, group: str | None = None) -> None:
        """Replace the rate or schedule of one group, or of all, from the next step on."""
        with self._store.lock:
            self._store.rates.set(learning_rate, group)

    def save(
        self,
        path: FilePath,
        *,
        weights_only: bool = False,
        changes_only: bool = False,
        since: FilePath | None = None,
    ) -> None:
        """Write the whole run to one safetensors file. A crash leaves the old file or the new.

        weights_only: leave out the state, so that the file cannot resume the run.
        changes_only: write just the rows that have changed since the last save or load.
        since: count those changes from this earlier save or load of the run instead.
        """
        saving.save(
            self._store,
            path,
            weights_only=arguments.flag("weights_only", weights_only),
            changes_only=arguments.flag("changes_only", changes_only),
            since=since,
        )

    def load(
        self,
        path: FilePath,
        *,
        grow: bool = False,
        partial: bool = False,
        weights_only: bool = False,
        other_base: bool = False,
    ) -> dict[str, str]:
        """Resume a saved run in place. A file that is damaged or does not fit changes nothing.

        A file of changes fits only a run that is at the checkpoint before it.

        grow: a table may have more rows than were saved, and an output layer as many more columns.
        partial: load the parameters that fit. Returns the others, each with the reason.
        weights_only: keep this optimizer's own state, rates and step count.
        other_base: take what was trained beside other frozen weights, as adapters are.
        """
        return self._load(path, LoadOptions(grow, partial, weights_only, other_base))

    def _load(self, path: FilePath, options: LoadOptions) -> dict[str, str]:
        return loading.load(self._store, path, options)

    def __setattr__(self, name: str, value: Any) -> None:
        """Refuse an option that an assignment would not change."""
        if "_store" not in vars(self):  # A subclass is noting its arguments.
            vars(self)[name] = value
            return
        defined = getattr(type(self), name, None)
        settable = defined is not None and getattr(defined, "fset", True) is not None
        if not settable and (advice := self._instead(name)):
            raise AttributeError(f"{name} cannot be assigned: {advice}")
        super().__setattr__(name, value)

    def _instead(self, name: str) -> str | None:
        kind = type(self).__name__
        if name in ("lr", "learning_rate"):
            return "call set_learning_rate(rate)"
        if name in ("params", "state"):
            return f"assign to one array, as in {name}[name]{'[slot]' * (name == 'state')} = values"
        if name in self._FIXED:
            return f"pass {name}= to a new {kind}"
        if any(f.name == name for group in self._store.groups for f in fields(group.rule)):
            return f"give {name}= to the rule of a new {kind}, and pass state= to keep the state"
        return None
