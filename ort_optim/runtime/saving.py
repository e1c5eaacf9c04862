"""Save a store, whole or as its changes, and load either all or nothing."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from ort_optim.atomic import FilePath
from ort_optim.checkpoint import files
from ort_optim.checkpoint.contents import Contents, Section, can_save
from ort_optim.checkpoint.format import brief
from ort_optim.checkpoint.matching import Fit, Request, match
from ort_optim.checkpoint.saved import Saved, checked_place
from ort_optim.interrupts import uninterrupted
from ort_optim.notices import warn
from ort_optim.runtime.changes import Since, Sweeps
from ort_optim.runtime.journal import Work
from ort_optim.runtime.pending import NOTHING_PENDING, Pending
from ort_optim.runtime.store import Store

_MALFORMED = (AttributeError, IndexError, KeyError, TypeError, ValueError)


def save(
    store: Store,
    path: FilePath,
    *,
    weights_only: bool = False,
    changes_only: bool = False,
    fit: Section | None = None,
    noted: bool = True,
) -> None:
    """Later changes count from a save that is `noted`."""
    path = checked_place(path)
    with store.lock:
        mid_step = store.is_busy()
        with store.reading():
            base = _base_to_save_on(store, path, weights_only) if changes_only else None
            sections = {} if weights_only else {"pending": store.pending().section(), "fit": fit}
            sections["keys"] = _keys(store, base, weights_only)
            kept = {title: section for title, section in sections.items() if section}
            live = replace(store.contents(), sections=kept, weights_only=weights_only)
            _warn_of_schedules(live)
            metadata: dict[str, Any] = live.metadata()
            tensors: Any = live.tensors()
            if base is not None:
                cut, tensors = files.changed_only(tensors, _changed_rows(store, base))
                metadata["changes"] = {
                    "base": base.checksum, "base_step": base.progress[0], "tensors": cut
                }  # fmt: skip
            checksum = store.layout.write(path, metadata, tensors)
            if noted:
                since = Since(checksum, os.path.realpath(path), store.progress(), base)
                if mid_step and not (store.changes.weights if weights_only else store.changes.run):
                    since.whole.update(store.shapes)  # That step has not noted its rows.
                store.changes.restart(since, weights_only, mid_step)


def _base_to_save_on(store: Store, path: str, weights_only: bool) -> Since:
    base = store.changes.weights if weights_only else store.changes.run
    if base is None:
        raise ValueError("changes_only=True needs a base: save, or load, a whole checkpoint first")
    if os.path.realpath(path) == base.history()[0].path:
        raise ValueError(f"{path!r} is the base of these changes, which are useless without it")
    return base


def _warn_of_schedules(live: Contents) -> None:
    for group, rate in zip(live.groups, live.progress.rates, strict=True):
        if not can_save(rate) and not live.weights_only:
            warn(
                f"the schedule of group {group.pattern!r} is a custom function, which cannot be "
                "saved; give it to the optimizer that loads this checkpoint"
            )


def _changed_rows(store: Store, base: Since) -> dict[str, np.ndarray]:
    """Of each tensor that may not have changed everywhere."""
    steps = None if base.recounted else range(base.progress[0] + 1, store.step_count() + 1)
    swept = {n for group in store.groups if Sweeps(group.rule).within(steps) for n in group.names}
    return {
        name: base.rows(name, buffer.shape[0])
        for name, buffer in (store.tensors.weights | store.others.tensors).items()
        if buffer.shape and name not in swept and name not in base.whole
    }


def _keys(store: Store, base: Since | None, weights_only: bool) -> Section | None:
    """A table's ids go where its weights go."""
    parts = {
        name: keys.section(base, weights_only)
        for name, keys in store.keys.items()
        if name in store.shapes or name in store.others.saved
    }
    arrays = {f"{k}/{name}": a for name, part in parts.items() for k, a in part.arrays.items()}
    return Section({name: part.metadata for name, part in parts.items()}, arrays) if parts else None


def load(
    store: Store,
    path: FilePath,
    request: Request,
    read_fit: Callable[[Section], None] | None = None,
) -> dict[str, str]:
    """Returns what was left out. `read_fit` sees that section first, and may refuse it."""
    with store.lock, store.writing():
        store.tensors.ready()
        with files.sound(path, live := store.contents(), store.layout) as saved:
            try:
                base = _base_to_load_on(store, saved, request) if saved.base else None
                fit = match(saved.metadata, saved.tensors, live, request)
                take_keys = _keys_to_take(store, saved, fit)
            except ValueError as error:
                raise saved.refusal(f"does not fit: {error}") from None
            for difference in fit.differences:  # Before any write: a warning may be set to raise.
                warn(difference)
            pending = NOTHING_PENDING
            if not fit.progress or fit.left_out or base:
                store.counter.require_whole()
            if fit.progress and not fit.left_out:
                pending = _pending(store, saved, fit.progress.step_count)
            if read_fit and (section := saved.section("fit")):
                read_fit(section)

            def take() -> None:
                store.counter.damage = f"the load of {str(path)!r} did not finish"
                store.changes.weights = store.changes.run = None
                store.loads += 1
                _take_tensors(store, saved, fit)
                for work in take_keys:
                    work()
                store.set_pending(pending)
                if fit.progress:
                    store.resume(fit.progress)
                if _is_all_of(store, saved, fit):
                    since = Since(saved.checksum, os.path.realpath(path), store.progress(), base)
                    store.changes.restart(since, request.weights_only)
                store.counter.damage = None

            uninterrupted(take)
            return fit.left_out


def _base_to_load_on(store: Store, saved: Saved, request: Request) -> Since:
    if request.partial or request.grow:
        raise ValueError("it holds only changes, which load neither in part nor with grow=True")
    base = store.changes.weights if request.weights_only else store.changes.run
    step = saved.metadata["changes"]["base_step"]
    wanted = f"it holds the changes since its base, checkpoint {saved.base!s:.12} of step {step}"
    if base is None:
        raise ValueError(f"{wanted}; load that first")
    if base.checksum != saved.base:
        raise ValueError(
            f"{wanted}, and this run is at {base.checksum:.12} of step {base.progress[0]}; load a "
            "whole checkpoint, and then each file of changes in order"
        )
    if base.edited or base.progress != store.progress():
        raise ValueError(f"{wanted}, and this run has changed since that; load the base again")
    return base


def _is_all_of(store: Store, saved: Saved, fit: Fit) -> bool:
    """Whether the run now has just the checkpoint's values, so that changes can count from it."""
    loaded = {name: key for key, (name, slot) in fit.targets.items() if slot is None}
    keyed = saved.metadata.get("sections", {}).get("keys", {})
    return not fit.left_out and all(
        name in loaded
        and saved.tensors[loaded[name]].shape == store.tensor(name).shape
        and (name in keyed) == (name in store.keys)
        for name in (*store.shapes, *store.others.saved)
    )


def _keys_to_take(store: Store, saved: Saved, fit: Fit) -> list[Work]:
    sections, work = saved.keys(), []
    for key, (name, slot) in fit.targets.items():
        if slot is None and name in sections:
            try:
                work.append(store.keys[name].loading(sections[name], saved.tensors[key].shape[0]))
            except _MALFORMED as error:
                reason = error if type(error) is ValueError else brief(error)
                raise ValueError(f"the ids of {name!r} cannot be used: {reason}") from None
    return work


def _take_tensors(store: Store, saved: Saved, fit: Fit) -> None:
    store.tensors.mark_written(store.shapes)
    for name, rows in fit.sizes.items():
        store.resize(name, rows)
    store.layout.read(saved, {key: store.tensor(*place) for key, place in fit.targets.items()})
    keyed = saved.metadata.get("sections", {}).get("keys", {})
    sources = {name: key for key, (name, slot) in fit.targets.items() if slot is None}
    for name in fit.stateless:
        # State belongs to the id that a row had, so it cannot stay where rows get other ids.
        slots = [s for s in store.slots(name) if s.initial == "weights" or name in keyed]
        store.restart_state(name, slots, saved.changed_rows(sources[name]))
    store.others.saved.update(fit.others)


def _pending(store: Store, saved: Saved, step_count: int) -> Pending:
    if (section := saved.section("pending")) is None:
        return NOTHING_PENDING
    try:
        pending = Pending.from_section(section, step_count, store.shapes)
    except _MALFORMED as error:
        raise saved.refusal(
            f"does not fit: its accumulated gradients cannot be used ({error})"
        ) from None
    if not store.in_a_trainer:
        warn(f"the checkpoint's {pending.batches} micro-batches are dropped: this is no Trainer")
    return pending if store.in_a_trainer else NOTHING_PENDING
