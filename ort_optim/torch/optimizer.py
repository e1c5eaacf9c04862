"""Our rules as a `torch.optim.Optimizer`.

As in PyTorch's own, `param_groups` and `state` are the truth, and others may change them at any
time. The store that steps them is a cache over their memory, made again when they have changed.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np
import torch

from ort_optim.graph.checks import StepOptions
from ort_optim.graph.groups import Assigned, Group, Rules, assign_groups
from ort_optim.names import listed, matches
from ort_optim.notices import warn
from ort_optim.rules import SGD, Rule, Slot
from ort_optim.rules.adam import Moments
from ort_optim.runtime.gradients import SparseGrad
from ort_optim.runtime.selection import choose_library, open_device
from ort_optim.runtime.sessions import Sessions
from ort_optim.runtime.store import Store
from ort_optim.runtime.updates import apply_gradients


@dataclass
class _Engine:
    layout: list[Any]
    store: Store
    sessions: Sessions
    params: list[tuple[str, torch.Tensor, list[int] | None]]  # With the order of axes in memory.
    step: torch.Tensor
    rates: object = None  # The groups' rates and momenta that the store has.


class Optimizer(torch.optim.Optimizer):
    """Steps a module's parameters in place, on dense or sparse `.grad`.

    `params` is `named_parameters()`, `parameters()`, or a list of groups as PyTorch takes them.
    `rules` is one rule, or a mapping from name patterns to rules where the first match wins. Each
    of `param_groups` has its rule's options, which may be changed between steps. The other
    arguments are those of `ort_optim.Optimizer`; `threads` is PyTorch's number by default.
    """

    def __init__(
        self,
        params: Iterable[Any] | Mapping[str, torch.Tensor],
        rules: Rules,
        *,
        kernels: str = "auto",
        threads: int | None = None,
        nonfinite: str = "raise",
        clip_norm: float | None = None,
        clip_value: float | None = None,
        seed: int = 0,
    ) -> None:
        if isinstance(params, torch.Tensor | torch.nn.Module):
            raise TypeError("params must be an iterable, such as module.named_parameters()")
        given: list[Any] = list(params.items() if isinstance(params, Mapping) else params)
        groups = given if given and isinstance(given[0], dict) else [{"params": given}]
        self._settings: dict[str, Any] = {
            "rules": rules if isinstance(rules, Mapping) else {"*": rules},
            "options": StepOptions(nonfinite, clip_norm, clip_value),
            "kernels": kernels,
            "threads": threads,
            "seed": seed,
        }
        self._rules: list[Rule] = []  # One for each of `param_groups`.
        self._engine: _Engine | None = None
        shapes: dict[str, Any] = {}
        groups = [{**group, "params": _named(group, shapes)} for group in groups]
        assign_groups(shapes, rules)
        super().__init__(groups, {})
        # A scheduler looks here to see whether there is a momentum for it to cycle.
        options = [_options(rule) for rule in self._rules]
        shared = [key for key in options[0] if all(key in other for other in options)]
        self.defaults = {key: self.param_groups[0][key] for key in shared}
        self._current()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group for each rule that its parameters match. Its keys override the rule's."""
        taken = {name: None for group in self.param_groups for name in group["param_names"]}
        left = dict(_named(param_group, taken))
        groups = []
        for pattern, rule in self._settings["rules"].items():
            if members := [(name, left.pop(name)) for name in matches(pattern, left, taken)]:
                rate = rule.lr(self._count()) if callable(rule.lr) else rule.lr
                group = {**_options(rule), "lr": rate, **param_group, "params": members}
                group["rule"] = type(rule).__name__
                groups.append(
                    (replace(rule, lr=group["lr"]) if "lr" in param_group else rule, group)
                )
                _in_effect(*groups[-1])
        if left:
            raise ValueError(f"no pattern matches {listed(left)}; add a group such as '*'")
        defaults, self.defaults = self.defaults, {}
        try:
            for rule, group in groups:
                super().add_param_group(group)
                self._rules.append(rule)
        finally:
            self.defaults = defaults

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """All or nothing: after an error no weight, state or count has changed."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        engine = self._current()
        grads = {
            name: _gradient(p.grad, order) for name, p, order in engine.params if p.grad is not None
        }
        if not grads:
            return loss
        store, count = engine.store, int(engine.step)
        if count != store.step_count():
            store.set_step_count(count)
        self._send_rates(engine, count)
        try:
            apply_gradients(store, engine.sessions, grads)
        finally:
            engine.step.fill_(count := store.step_count())
            for rule, group in zip(self._rules, self.param_groups, strict=True):
                if callable(rule.lr):
                    group["lr"] = rule.lr(count)
        return loss

    @property
    def skipped_steps(self) -> int:
        """The number of steps that `nonfinite="skip"` has left out."""
        return self._engine.store.skipped_steps if self._engine else 0

    def _send_rates(self, engine: _Engine, count: int) -> None:
        """A rule's schedule holds until someone else sets the group's rate."""
        rates = []
        for index, (rule, group) in enumerate(zip(self._rules, self.param_groups, strict=True)):
            if callable(rule.lr) and group["lr"] != rule.lr(count):
                rule = self._rules[index] = replace(rule, lr=group["lr"])
            rates.append(
                (rule.lr if callable(rule.lr) else float(group["lr"]), _momentum(rule, group))
            )
        if rates != engine.rates:
            for index, (rate, momentum) in enumerate(rates):
                engine.store.rates.set(rate, str(index))
                if momentum is not None:
                    engine.store.rates.set_momentum(index, momentum)
            engine.rates = rates

    def _count(self) -> int:
        return max(
            (int(state["step"]) for state in self.state.values() if "step" in state), default=0
        )

    def _layout(self) -> list[Any]:
        """All that a store depends on. The engine keeps alive what the addresses refer to."""
        layout: list[Any] = []
        for rule, group in zip(self._rules, self.param_groups, strict=True):
            fixed = {field: group[field] for field in rule.__dataclass_fields__ if field in group}
            fixed["lr"] = None
            if _momentum(rule, group) is not None:  # That is an input of the step, as the rate is.
                fixed |= {"betas": group["betas"][1]} if "betas" in fixed else {"momentum": None}
            layout.append(fixed)
            for p in group["params"]:
                if p.requires_grad or p.grad is not None:
                    layout += (p.data_ptr(), p.shape, *map(id, self.state.get(p, {}).values()))
        return layout

    def _current(self) -> _Engine:
        if self._engine is None or self._engine.layout != self._layout():
            self._engine = self._build()
        return self._engine

    def _build(self) -> _Engine:
        step = torch.tensor(float(self._count()), dtype=torch.float64)
        groups, params, weights, state, fresh = [], [], {}, {}, {}
        for index, (rule, group) in enumerate(zip(self._rules, self.param_groups, strict=True)):
            pairs = zip(group["param_names"], group["params"], strict=True)
            live = {name: p for name, p in pairs if p.requires_grad or p.grad is not None}
            rule = _in_effect(rule, group)
            groups.append(Group(str(index), rule, tuple(live)))
            late = [name for name, p in live.items() if step and not self.state.get(p)]
            if late and (isinstance(rule, Moments) or group.get("lr_decay")):
                warn(
                    f"{listed(late)} join at step {int(step) + 1}, and share that count, where "
                    "PyTorch would count from 1; to match it, give them an optimizer of their own"
                )
            for name, p in live.items():
                order, kept = _order(p), self.state.get(p, {})
                if not _in_order(p, order).is_contiguous():
                    raise ValueError(
                        f"parameter {name!r} is transposed or has gaps; make it contiguous"
                    )
                slots = {
                    slot.name: _slot(name, p, slot, kept.get(slot.name)) for slot in rule.slots()
                }
                params.append((name, p, order))
                weights[name], fresh[p] = _in_order(p.detach(), order), slots | {"step": step}
                state[name] = {key: _in_order(tensor, order) for key, tensor in slots.items()}
        if len(devices := {str(p.device) for _, p, _ in params}) != 1:
            found = (
                f"they are on {listed(sorted(devices))}" if devices else "none requires a gradient"
            )
            raise ValueError(f"the parameters to train must be on one device, but {found}")
        settings, device = self._settings, open_device(devices.pop())
        store = Store(
            weights,
            Assigned(groups),
            device,
            settings["options"],
            seed=settings["seed"],
            state=state,
        )
        store.skipped_steps = self.skipped_steps
        library = choose_library(settings["kernels"], device, store.groups)
        threads = torch.get_num_threads() if settings["threads"] is None else settings["threads"]
        sessions = Sessions(device, library, threads)
        for p, slots in fresh.items():
            self.state[p].update(slots)
        return _Engine(self._layout(), store, sessions, params, step)

    def state_dict(self) -> dict[str, Any]:
        saved = super().state_dict()
        # Here they share one count, and another optimizer would add to it once for each.
        saved["state"] = {
            key: {**s, "step": s["step"].clone()} if "step" in s else s
            for key, s in saved["state"].items()
        }
        return saved

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Also takes that of PyTorch's optimizer for the same rule. A misfit changes nothing."""
        before: dict[str, Any] = {
            "state": self.state,
            "param_groups": self.param_groups,
            "_engine": self._engine,
        }
        saved = state_dict["state"]
        super().load_state_dict(state_dict)
        try:
            triples = zip(
                self._rules, before["param_groups"], state_dict["param_groups"], strict=True
            )
            for (rule, old, stored), group in zip(triples, self.param_groups, strict=True):
                if (kind := stored.get("rule", old["rule"])) != old["rule"]:
                    raise ValueError(
                        f"the saved group is under {kind}, and this one under {old['rule']}"
                    )
                group.update({**old, **group, "param_names": old["param_names"]})
                slots = {slot.name for slot in _in_effect(rule, group).slots()}
                for key, name, p in zip(
                    stored["params"], old["param_names"], old["params"], strict=True
                ):
                    # PyTorch has cast the state to the parameter's type, which may be narrower.
                    state = {
                        k: torch.as_tensor(v).clone()
                        for k, v in saved.get(key, {}).items()
                        if v is not None
                    }
                    if state and state.keys() - {"step"} != slots:
                        raise ValueError(
                            f"the saved state of {name!r} is {listed(state)}, and "
                            f"{old['rule']} has {listed(sorted(slots)) or 'none'}"
                        )
                    if state:  # PyTorch's SGD has no count, but has state only after a step.
                        self.state[p] = {"step": torch.tensor(1), **state}
            self._engine = self._build()
        except BaseException:
            vars(self).update(before)
            raise

    def __getstate__(self) -> dict[str, Any]:
        own = {"_settings": self._settings, "_rules": list(self._rules), "_engine": None}
        return super().__getstate__() | own


def _named(group: Mapping[str, Any], taken: dict[str, Any]) -> list[tuple[str, torch.Tensor]]:
    """One without a name is called by its number. `taken` gains the shape of each."""
    given, named = group["params"], []
    for item in [given] if isinstance(given, torch.Tensor) else given:
        name, p = item if isinstance(item, tuple) else (str(len(taken)), item)
        if not isinstance(p, torch.Tensor):
            raise TypeError(f"parameter {name!r} must be a tensor, got {type(p).__name__}")
        if name in taken:
            raise ValueError(f"two parameters are called {name!r}")
        taken[name] = tuple(p.shape)
        named.append((name, p))
    return named


def _options(rule: Rule) -> dict[str, Any]:
    """Those that are plain data, which `torch.load` takes back without trust."""
    values = {field.name: getattr(rule, field.name) for field in fields(rule) if field.init}
    plain = (int, float, str, bool, tuple, type(None))
    return {name: value for name, value in values.items() if name == "lr" or type(value) in plain}


def _in_effect(rule: Rule, group: Mapping[str, Any]) -> Rule:
    own = _options(rule)
    for option in ("weight_decay", "momentum", "amsgrad", "maximize", "nesterov"):
        if group.get(option) and option not in own:
            raise ValueError(f"{type(rule).__name__} has no option {option!r}")
    return replace(rule, **{name: group[name] for name in own if name != "lr"})


def _momentum(rule: Rule, group: Mapping[str, Any]) -> float | None:
    if "betas" in rule.__dataclass_fields__:
        return group["betas"][0] if rule.initial_momentum() is not None else None
    return group["momentum"] or None if isinstance(rule, SGD) else None


def _order(p: torch.Tensor) -> list[int] | None:
    """The axes as they lie in memory, if that is unusual, as under `channels_last`."""
    if p.is_contiguous():
        return None
    return [0, *sorted(range(1, p.ndim), key=lambda axis: -p.stride()[axis])]


def _in_order(tensor: torch.Tensor, order: list[int] | None) -> torch.Tensor:
    return tensor.permute(order) if order and tensor.ndim == len(order) else tensor


def _slot(name: str, p: torch.Tensor, slot: Slot, kept: torch.Tensor | None) -> torch.Tensor:
    """State of the right type, device and layout. Any that is there already keeps its values."""
    dtype, shape = getattr(torch, slot.dtype), p.shape[:1] if slot.per_row else p.shape
    if kept is not None and kept.shape != shape:
        raise ValueError(
            f"the state {slot.name!r} of {name!r} has shape {tuple(kept.shape)}, "
            f"and needs {tuple(shape)}"
        )
    strides = (1,) if slot.per_row else p.stride()
    if kept is not None and (kept.dtype, kept.device, kept.stride()) == (dtype, p.device, strides):
        return kept
    if p.is_cpu:  # NumPy asks for huge pages, which spare a large table many misses.
        room = open_device("cpu").zeros((shape.numel() * dtype.itemsize,), np.dtype(np.uint8))
        flat = torch.from_numpy(room.exposed).view(dtype)
    else:
        flat = torch.zeros(shape.numel(), dtype=dtype, device=p.device)
    new = flat.as_strided(shape, strides)
    if kept is None and not isinstance(slot.initial, str):
        return new.fill_(slot.initial) if slot.initial else new
    return new.copy_(p.detach() if kept is None else kept)


def _gradient(g: torch.Tensor, order: list[int] | None) -> Any:
    if g.layout is torch.sparse_coo and g.sparse_dim() == 1 and order is None:
        return SparseGrad(_viewed(g._indices())[0], _viewed(g._values()))
    return _viewed(_in_order(g if g.layout is torch.strided else g.to_dense(), order))


def _viewed(tensor: torch.Tensor) -> Any:
    """NumPy's arrays are the quickest to take."""
    quick = tensor.is_cpu and tensor.dtype is not torch.bfloat16
    return tensor.numpy(force=True) if quick else tensor.detach()
