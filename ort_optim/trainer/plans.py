"""Which graph a batch needs: that depends on its labels' form, and in rare models on ranks."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from types import MappingProxyType
from typing import Any, NamedTuple, cast

import numpy as np

from ort_optim.autodiff.dependence import reached
from ort_optim.autodiff.tape import Tape, UnknownRankError
from ort_optim.ir import edges
from ort_optim.model import text_inputs
from ort_optim.program.objective import Objective
from ort_optim.runtime.gradients import Array
from ort_optim.trainer.batches import Columns, Values, as_mapping
from ort_optim.trainer.data import DataInputs, Feeding, checked_batch
from ort_optim.trainer.labels import LABELS, USUAL, BatchLabels, Form, named_columns
from ort_optim.trainer.lists import Lists
from ort_optim.trainer.memory import Footprint

# From the names of a model's values and a batch, to the ranks of those values.
Probe = Callable[[Sequence[str], Mapping[str, Any]], Mapping[str, int]]


@dataclass(frozen=True)
class Plan:
    """What to compute for batches of one form, and the inputs that it reads."""

    key: Hashable
    objective: Objective
    data: DataInputs
    footprint: Footprint


class Batch(NamedTuple):
    """A batch as a graph takes it. `feeds` holds the data and the labels.

    `functions` has each loss on arrays, by its number: from predictions to the `results` it adds.
    `fingerprint` is given if the data lie elsewhere, and `feeds` only show their shapes.
    """

    plan: Plan
    feeds: dict[str, Array]
    functions: Mapping[int, Callable[..., list[np.ndarray]]] = MappingProxyType({})
    fingerprint: int | None = None

    def targets(self) -> list[Array | None]:
        """The target array of each loss, or None where a loss takes none."""
        declared = (labels.target for labels in self.plan.objective.outline.labels)
        return [value and self.feeds[value.name] for value in declared]

    def samples(self) -> int:
        """How many samples it has: as the targets count them, or else the first input."""
        arrays = (array for array in (*self.targets(), *self.feeds.values()) if array is not None)
        return next((array.shape[0] for array in arrays if array.shape), 1)

    def is_empty(self) -> bool:
        """Whether it has no samples. One input does not tell, since its bags may be empty."""
        if not any(empty := [not array.size for array in self.feeds.values() if array.shape]):
            return False
        targets = [not array.size for array in self.targets() if array is not None]
        return all(targets) and sum(empty) > len(targets) if targets else all(empty)


@dataclass(frozen=True)
class Completion:
    """Gives a batch by name, with the inputs that follow from its `lists` or its `tokens`."""

    inputs: Collection[str]
    tokens: str | None
    defaults: Mapping[str, text_inputs.Default]
    lists: Lists

    def __call__(self, inputs: Any, labels: Collection[str] = ()) -> Mapping[str, Any]:
        named = checked_batch(inputs, self.inputs, [*labels, *[LABELS] * bool(self.tokens)])
        named = _with(self.lists.arranged(named), named)
        if not self.defaults or not (missing := text_inputs.missing(self.defaults, named)):
            return named
        shapes = {
            ids: Values(f"input {ids!r}", named[ids], False).shape
            for ids in {own.ids for own in self.defaults.values()}
            if ids in named
        }
        for ids in (ids for ids, shape in shapes.items() if len(shape) != 2):
            raise ValueError(
                f"input {ids!r} must have shape [batch, tokens], got {list(shapes[ids])}"
            )
        return _with({n: (own := self.defaults[n]).array(*shapes[own.ids]) for n in missing}, named)


def _with(added: dict[str, Any], batch: Mapping[str, Any]) -> Mapping[str, Any]:
    if not added:
        return batch
    both = ChainMap(added, cast(dict, batch))
    return Columns(both, [*batch, *added]) if isinstance(batch, Columns) else both


class Plans:
    """Checks each batch, and finds its `Plan`.

    `trained` holds the weights that get a gradient, and `latest` the last plan, if any.

    `usual` is the plan for labels of the usual form, unless ranks decide it.
    """

    def __init__(self, objective: Objective, feeding: Feeding) -> None:
        self._objective, self._feeding = objective, feeding
        given = feeding.placement.sites.forward if feeding.placement else objective.forward
        self.inputs = dict.fromkeys(value.name for value in given.inputs)
        self._tokens = next(
            (c.reads[0] for c in objective.criteria if c.kind == "next_token"), None
        )
        self.defaults = text_inputs.defaults(given.inputs, self._tokens is not None)
        self.completed = Completion(self.inputs, self._tokens, self.defaults, Lists(given, feeding))
        self._outputs = [name for criterion in objective.criteria for name in criterion.outputs]
        self._usual = (USUAL,) * len(objective.criteria)
        self._plans: dict[Hashable, Plan] = {}
        self._usuals: dict[Hashable, Plan] = {}
        self._unranked: list[str] = []
        self.usual = self.latest = None
        try:
            self.usual = self.latest = self._plan(None, replace(objective, ranks={}))
        except UnknownRankError:
            self.trained = self._wait_for_a_batch()
        else:
            self.trained = list(self.latest.objective.outline.gradients)

    def _wait_for_a_batch(self) -> list[str]:
        forward = self._objective.forward
        tape = Tape(forward.model.graph, self._outputs, forward.model.opset_import[0].version)
        shapes, read = tape.shapes, {name for node in tape.forward for name in edges.reads(node)}
        read.update(self._outputs, *(criterion.reads for criterion in self._objective.criteria))
        self._unranked = [
            name
            for name, kind in shapes.types.items()
            if name in read
            and shapes.dims(name) is None
            and kind.WhichOneof("value") in ("tensor_type", None)
        ]
        needed = [value for value in forward.inputs if value.name in read]
        self._data = DataInputs(needed, self._feeding)
        smooth = reached(tape.forward, self._outputs, shapes.dtype)
        return [name for name in forward.trainable if name in smooth]

    def batch(self, inputs: Any, target: Any, sample_weight: Any, probe: Probe) -> Batch:
        named = self.completed(inputs, named_columns(target, sample_weight))
        plan = self.usual or self._for_ranks(named, probe)
        feeds, criteria = plan.data.conform(named), plan.objective.criteria
        usual = plan.objective.outline.labels
        labels = BatchLabels(criteria, usual, named, target, sample_weight, self.completed.lists)
        plan = self.for_forms(plan, labels.forms)
        feeds |= labels.feeds(plan.objective.outline.labels, self._feeding.device)
        self.latest = plan
        return Batch(plan, feeds, labels.functions)

    def for_hosts(self, objective: Objective, example: Sequence[Any] | None) -> Objective:
        """For "next_token", a host gives what `example` has: by default, ids and their masks."""
        if self._tokens is None:
            return objective
        inputs, target = example or ([name for name in self.defaults if "mask" in name], None)
        given = inputs if example is None else as_mapping(inputs) or ()
        computed = [own for name, own in self.defaults.items() if name not in given]
        has_labels = target is not None or LABELS in given
        criteria = [
            replace(own, takes_target=has_labels) if own.kind == "next_token" else own
            for own in objective.criteria
        ]
        return replace(
            objective, forward=objective.forward.with_inputs((), computed), criteria=criteria
        )

    def _for_ranks(self, inputs: Mapping[str, Any], probe: Probe) -> Plan:
        # A rank can follow from the inputs' ranks, and from which of their sizes are 1.
        arrays = self._data.conform(inputs).values()
        pattern = tuple(tuple(size == 1 for size in array.shape) for array in arrays)
        if pattern not in self._plans:
            ranks = probe(self._unranked, inputs) if self._unranked else None
            self._plans[pattern] = self._plan(pattern, replace(self._objective, ranks=ranks))
        return self._plans[pattern]

    def usual_for(self, plan: Plan) -> Plan:
        """The plan that is like this one, for labels of the usual form."""
        return self._usuals.get(plan.key, plan)

    def for_forms(self, usual: Plan, forms: tuple[Form, ...]) -> Plan:
        """The plan that is like `usual`, for labels of those forms."""
        if forms == self._usual:
            return usual
        if (key := ("labels", usual.key, forms)) not in self._plans:
            criteria = [
                replace(criterion, soft=soft, target_rank=target, weight_rank=weight)
                for criterion, (soft, target, weight) in zip(
                    usual.objective.criteria, forms, strict=True
                )
            ]
            self._usuals[key] = usual
            self._plans[key] = self._plan(key, replace(usual.objective, criteria=criteria))
        return self._plans[key]

    def _plan(self, key: Hashable, objective: Objective) -> Plan:
        outline, on_host = objective.outline, self._feeding.device.kind == "cpu"
        footprint = Footprint(outline.kept if on_host else ())
        return Plan(key, objective, DataInputs(outline.inputs, self._feeding), footprint)
