"""Decide whether a checkpoint fits an optimizer, and what the optimizer takes from it.

Nothing here changes the optimizer. A misfit is a `ValueError` that names it.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import partial
from typing import Any

from ort_optim import arguments
from ort_optim.checkpoint.contents import (
    Contents,
    Progress,
    buffer_key,
    can_save,
    decode_rate,
    owner,
    state_key,
    weights_key,
)
from ort_optim.checkpoint.format import TensorInfo
from ort_optim.devices.buffers import Buffer
from ort_optim.graph.groups import Group
from ort_optim.names import listed
from ort_optim.rules import Rate

# These only fill fresh state, which a load overwrites.
_INITIAL_OPTIONS = {"initial_accumulator_value"}


@dataclass(frozen=True)
class LoadOptions:
    """The options of `load`."""

    grow: bool = False
    partial: bool = False
    weights_only: bool = False
    other_base: bool = False

    def __post_init__(self) -> None:
        for option in fields(self):
            arguments.flag(option.name, getattr(self, option.name))


@dataclass(frozen=True)
class LoadPlan:
    """What a load does, and each way in which the run will differ from the saved one."""

    targets: Mapping[str, tuple[str, str | None]]  # For each tensor of the file, name and slot.
    sizes: Mapping[str, int]  # The tables that take the file's number of rows.
    untrained: Collection[str]  # The names of those that no rule updates.
    stateless: Collection[str]  # The parameters that get weights and no state.
    left_out: dict[str, str]  # In a partial load, what does not fit, and why.
    progress: Progress | None  # None if no state is loaded.
    differences: Sequence[str]


def match(
    metadata: Mapping[str, Any],
    tensors: Mapping[str, TensorInfo],
    live: Contents,
    options: LoadOptions,
    reverted: Collection[str] = (),
) -> LoadPlan:
    """The frozen tensors in `reverted` are not missed, since they will be the model's again."""
    if metadata.get("weights_only") and not options.weights_only:
        raise ValueError("it holds weights alone, and no state; pass weights_only=True")
    saved_groups = {name: group for group in metadata["groups"] for name in group["parameters"]}
    untrained, left_out = live.untrained, dict[str, str]()

    def fits(name: str, check: Callable[[], None], lost: str = "") -> bool:
        try:
            check()
        except ValueError as error:
            if not options.partial:
                raise
            left_out[name] = f"{error}{lost}"
            return False
        return True

    # Where no state is at stake, a saved parameter may be frozen now, or the reverse.
    loose = options.weights_only or options.partial
    sources = {owner(key): key for key in tensors if key.startswith(buffer_key(""))}
    sources |= {name: weights_key(name) for name in saved_groups}
    retired = [name for name in saved_groups if name in untrained.once_trained]
    known = sources if loose else saved_groups
    absent = [name for name in live.weights if name in untrained.added and name not in known]
    movable = [n for n in sources if n in untrained.tensors and (loose or n not in saved_groups)]
    if options.partial:
        absent = []
        left_out |= {n: "the checkpoint lacks it" for n in live.weights if n not in sources}
        left_out |= {
            n: "this optimizer lacks it"
            for n in sources
            if n not in live.weights and n not in movable
        }
    else:
        saved = [name for name in known if name not in movable or name in retired]
        _check_names("parameters", [*saved, *absent], [*live.weights, *retired])
    absent += sorted(untrained.saved.difference(sources, reverted))

    targets: dict[str, tuple[str, str | None]] = {}
    keyed, sizes = metadata.get("sections", {}).get("keys", {}), dict[str, int]()

    growth = None
    if options.grow:
        pairs = ((tensors.get(weights_key(n)), buffer) for n, buffer in live.weights.items())
        growth = {(*saved.shape[:1], *buffer.shape[:1]) for saved, buffer in pairs if saved}

    def take_weights(name: str, buffer: Buffer) -> None:
        if name in keyed and name not in live.keyed:
            raise ValueError(
                f"the rows of {name!r} belong to raw ids; give the Trainer keys= for it"
            )
        if name not in keyed and not live.keyed.get(name, True):
            raise ValueError(
                f"it has no raw ids for {name!r}; name its rows with Keys(ids=...) in a new "
                "Trainer, or leave the table out with partial=True"
            )
        _check_names("tensors", tensors.keys() & {sources[name]}, [sources[name]])
        saved = tensors[sources[name]]
        rows = saved.shape[:1] if name in keyed or "changes" in metadata else ()
        _check_tensor(saved, buffer, growth, rows)
        check_lora_scale(name, metadata, untrained.lora_scales)
        targets[saved.name] = name, None
        if rows and rows != buffer.shape[:1]:
            sizes[name] = rows[0]

    def take_state(name: str, group: Group) -> None:
        if name not in saved_groups:
            raise ValueError("it was frozen in the checkpoint")
        _check_rule(name, saved_groups[name], group)
        slots = {state_key(name, slot): slot for slot in live.state[name]}
        _check_names("tensors", [key for key in slots if key in tensors], slots)
        rows = (sizes[name],) if name in sizes else ()
        for key, slot in slots.items():
            _check_tensor(tensors[key], live.state[name][slot], growth, rows)
        targets.update({key: (name, slot) for key, slot in slots.items()})

    stateless, resumed = [], set()
    for group in live.groups:
        for name in group.names:
            if name not in known or not fits(name, partial(take_weights, name, live.weights[name])):
                continue
            lost = "; its weights were loaded, and not its state"
            if not options.weights_only and fits(name, partial(take_state, name, group), lost):
                resumed.add(name)
            else:
                stateless.append(name)
    taken = [
        name
        for name in dict.fromkeys([*retired, *movable])
        if fits(name, partial(take_weights, name, untrained.tensors[name]))
    ]
    if not loose:
        sections = tuple(f"{title}/" for title in metadata.get("sections", ()))
        unused = {key for key in tensors if key.startswith("state/") and owner(key) in retired}
        _check_names(
            "tensors",
            [k for k in tensors if k not in unused and not k.startswith(sections)],
            targets,
        )
    if not targets:
        raise ValueError(f"none of its tensors can be loaded: {_reasons(left_out)}")
    has_adapters = any(name in untrained.lora_scales for name, _ in targets.values())
    if untrained.tensors and not options.other_base and (has_adapters or not options.partial):
        check_base(metadata, untrained.base, {*live.weights, *untrained.saved.difference(reverted)})

    differences = [f"the load leaves out {_reasons(left_out)}"] if left_out else []
    if absent:
        differences.append(
            f"the checkpoint lacks {listed(absent)}, which keep the values they have"
        )
    if retired:
        differences.append(f"{listed(retired)} no longer train, and take the checkpoint's values")
    progress = None
    if resumed or not loose:
        differences += _step_differences(metadata, live)
        progress = _progress(metadata, {n: saved_groups[n] for n in resumed}, live)
    return LoadPlan(targets, sizes, taken, stateless, left_out, progress, differences)


def check_base(metadata: Mapping[str, Any], base: Mapping[str, str], own: Collection[str]) -> None:
    """What was trained beside other frozen weights makes another model.

    `base` has the fingerprints of this model's, and those in `own` have been given other values.
    """
    saved = metadata.get("base", {})
    if other := [name for name in saved if name not in own and saved[name] != base.get(name)]:
        raise ValueError(
            f"it was trained on another base model, whose frozen {listed(other, 3)} are not this "
            "one's; if that is meant, as for a quantized copy, load it with other_base=True"
        )


def check_lora_scale(name: str, metadata: Mapping[str, Any], scales: Mapping[str, float]) -> None:
    """Under another scale, an adapter's weights make another model. Either side may not know it."""
    saved = metadata.get("lora_scales", {}).get(name)
    if saved is not None and saved != scales.get(name, saved):
        raise ValueError(
            f"the adapter {name!r} has alpha / rank = {saved} in the checkpoint, and "
            f"{scales[name]} in the model; use the LoRA that saved it"
        )


def _reasons(left_out: Mapping[str, str]) -> str:
    return listed(left_out, 6, lambda name: f"{name!r} ({left_out[name]})")


def _progress(
    metadata: Mapping[str, Any], saved_groups: Mapping[str, Any], live: Contents
) -> Progress:
    rates = []
    for group, attached in zip(live.groups, live.progress.rates, strict=True):
        # A group without parameters can only be known by its pattern.
        sources = [saved_groups[name] for name in group.names if name in saved_groups] or [
            saved for saved in metadata["groups"] if saved["pattern"] == group.pattern
        ]
        rate = _shared_rate(group, sources) if sources else attached
        if rate is None and can_save(attached):
            rate = partial(_missing_schedule, group.pattern)
        rates.append(attached if rate is None else rate)
    return Progress(
        step_count=metadata["step_count"],
        skipped_steps=metadata["skipped_steps"],
        seed=metadata["seed"],
        loss_scale=metadata["loss_scale"],
        rates=rates,
        streak=metadata.get("loss_scale_streak", 0),
    )


def _missing_schedule(pattern: str, step: int) -> float:
    raise ValueError(
        f"group {pattern!r} was saved under a schedule of your own, which a checkpoint cannot "
        "hold; give that to the rule, or call set_learning_rate with it or with another rate"
    )


def _misfit(what: str, saved: object, live: object, advice: str = "") -> ValueError:
    return ValueError(f"{what} {saved} in the checkpoint, and {live} in this optimizer{advice}")


def _check_names(kind: str, saved: Collection[str], live: Collection[str]) -> None:
    faults, saved, live = [], dict.fromkeys(saved), dict.fromkeys(live)
    if missing := [name for name in live if name not in saved]:
        faults.append(f"the checkpoint lacks the {kind} {listed(missing)}")
    if extra := [name for name in saved if name not in live]:
        faults.append(f"this optimizer lacks the {kind} {listed(extra)}")
    if faults:
        raise ValueError(", and ".join(faults))


def _check_rule(name: str, saved: Mapping[str, Any], group: Group) -> None:
    rule, options = type(group.rule).__name__, group.rule.options()
    if saved["rule"] != rule:
        raise _misfit(f"parameter {name!r} has the rule", saved["rule"], rule)
    # The checkpoint may be older than an option.
    defaults = group.rule.default_options()
    stored = {key: defaults[key] for key in options if key in defaults} | saved["options"]
    changed = [
        key
        for key in options | stored
        if key not in _INITIAL_OPTIONS and stored.get(key) != options.get(key)
    ]
    if changed:
        before, now = (
            ", ".join(f"{key}={values.get(key)!r}" for key in changed)
            for values in (stored, options)
        )
        raise _misfit(f"the {rule} of parameter {name!r} has", before, now)


def _check_tensor(
    saved: TensorInfo,
    buffer: Buffer,
    growth: Collection[tuple[int, ...]] | None,
    rows: tuple[int, ...],
) -> None:
    """`rows` holds the number that the buffer will have, if that may be another.

    If it may grow, `growth` has each parameter's rows, as saved and now. An output layer has a
    column for each row of its table, so its last axis may grow as one of those does.
    """
    shape = (*rows, *buffer.shape[len(rows) :]) if buffer.shape else ()
    if saved.dtype != buffer.dtype.name:
        raise _misfit(f"{saved.name!r} has the dtype", saved.dtype, buffer.dtype.name)
    if saved.shape == shape:
        return
    is_smaller = len(saved.shape) == len(shape) and saved.shape < shape
    in_rows = is_smaller and saved.shape[1:] == shape[1:]
    in_columns = is_smaller and saved.shape[:-1] == shape[:-1]
    if growth is None:
        advice = "; pass grow=True to load it into the first rows" * in_rows
    elif in_rows or (in_columns and (saved.shape[-1], shape[-1]) in growth):
        return
    else:
        advice = "; grow=True only allows more rows, and as many more columns in an output layer"
    raise _misfit(f"{saved.name!r} has the shape", saved.shape, shape, advice)


def _shared_rate(group: Group, sources: list[Mapping[str, Any]]) -> Rate | None:
    """The one rate of the saved groups that `group` takes its parameters from."""
    first = sources[0]
    for other in sources:
        if other["learning_rate"] != first["learning_rate"]:
            raise ValueError(
                f"group {group.pattern!r} joins the checkpoint's groups {first['pattern']!r} and "
                f"{other['pattern']!r}, whose learning rates differ; keep them apart"
            )
    return decode_rate(first["learning_rate"])


def _step_differences(metadata: Mapping[str, Any], live: Contents) -> Iterator[str]:
    for name in ("nonfinite", "clip_norm", "clip_value"):
        saved, kept = metadata[name], getattr(live.options, name)
        if saved != kept:
            yield f"the checkpoint has {name}={saved!r}; this optimizer keeps {name}={kept!r}"
    saved, kept = metadata["loss_scale"], live.progress.loss_scale
    if saved is None and kept is not None:
        yield f"the checkpoint has no loss_scale; this optimizer keeps loss_scale={kept!r}"
    elif saved is not None and kept is None:
        yield f"this optimizer had no loss_scale, and takes the checkpoint's loss_scale={saved!r}"
