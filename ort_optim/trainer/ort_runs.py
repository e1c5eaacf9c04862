"""Go on with a run of ONNX Runtime's training package, from its checkpoint."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import TypeAlias

import numpy as np

from ort_optim.checkpoint import ort_training
from ort_optim.checkpoint.matching import LoadOptions
from ort_optim.interrupts import uninterrupted
from ort_optim.model.recovery import Forward
from ort_optim.names import listed
from ort_optim.notices import warn
from ort_optim.runtime.pending import NOTHING_PENDING
from ort_optim.runtime.store import Store

_Values: TypeAlias = dict[tuple[str, str | None], np.ndarray]  # By name, and slot or None.


def load(
    store: Store, forward: Forward, sparse: Collection[str], path: str, options: LoadOptions
) -> None:
    """All or nothing. The rates stay, since the file has only the one that its run began with.

    `sparse` are the tables whose untouched rows stay as they are.
    """
    with store.lock, store.writing():
        store.require_ready()
        try:
            if options.grow or options.partial:
                raise ValueError("it loads only whole; load it into its own model, and save that")
            saved = ort_training.read(path)
            values = _matched(saved, store, forward, options.weights_only)
        except ValueError as error:
            raise ValueError(f"{path!r}, a checkpoint of ORT's, cannot be used: {error}") from None
        if not options.weights_only and (idle := [n for n in sparse if store.slots(n)]):
            warn(f"ORT's AdamW moved every row of {listed(idle)}; to go on doing so, pass dense=")

        def take() -> None:
            store.counter.damage = f"the load of {path!r} did not finish"
            store.tensors.mark_written(store.shapes)
            for (name, slot), array in values.items():
                with store.editing(name):
                    store.tensor(name, slot).assign(array.astype(store.tensor(name, slot).dtype))
            for name, slot in store.copies_of_weights():
                store.tensor(name, slot).convert_from(store.tensor(name))
            store.set_pending(NOTHING_PENDING)
            if not options.weights_only:
                store.changes.recounted = store.changes.time
                store.counter.settled = saved.step_count or 0
            store.counter.damage = None

        uninterrupted(take)


def _matched(
    saved: ort_training.OrtCheckpoint, store: Store, forward: Forward, weights_only: bool
) -> _Values:
    """A tensor that an exporter had merged gives its values to each of its parts."""
    roles, stored = forward.roles, saved.frozen | saved.trained
    live = store.untrained.tensors | store.tensors.weights
    sources = {name: roles.separated.get(name, name) for name in live}
    if store.keys:
        raise ValueError(f"it has no raw ids for {listed(store.keys)}")
    if missing := [n for n in store.shapes if sources[n] not in stored and n not in roles.added]:
        raise ValueError(f"it lacks the parameters {listed(missing)}")
    if extra := [name for name in saved.trained if name not in sources.values()]:
        advice = "; pass them as untie=" if roles.tied.keys() & extra else ""
        raise ValueError(f"this trainer lacks the parameters {listed(extra)}{advice}")

    values: _Values = {(name, None): stored[own] for name, own in sources.items() if own in stored}
    if not weights_only:
        values |= _state(saved, store, sources)
    for (name, slot), array in values.items():
        if array.shape != (shape := store.tensor(name, slot).shape):
            raise ValueError(f"{name!r} has the shape {array.shape} in it, and {shape} here")
    # A frozen tensor that is the model's own stays out of later checkpoints.
    return {
        (name, slot): array
        for (name, slot), array in values.items()
        if name in store.shapes or not np.array_equal(array.reshape(-1), live[name].read())
    }


def _state(saved: ort_training.OrtCheckpoint, store: Store, sources: Mapping[str, str]) -> _Values:
    if saved.step_count is None:
        raise ValueError("it holds weights alone, and no state; pass weights_only=True")
    values: _Values = {}
    for name in store.shapes:
        if sources[name] in saved.frozen:
            raise ValueError(
                f"{name!r} was frozen in it; pass frozen= for it, or weights_only=True"
            )
        moments, slots = (
            saved.moments.get(sources[name], {}),
            {own.name for own in store.slots(name)},
        )
        if not slots and not any(map(np.any, moments.values())):  # ORT's SGD keeps them at zero.
            continue
        if sources[name] in saved.trained and slots != moments.keys():
            rule = "OrtAdamW" if any(map(np.any, moments.values())) else "SGD without momentum"
            raise ValueError(f"its state of {name!r} needs the rule {rule}, or weights_only=True")
        values |= {(name, slot): array for slot, array in moments.items()}
    return values
