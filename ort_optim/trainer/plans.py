"""Which step a batch needs. That is always the same one, unless ranks depend on the batch."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ort_optim.autodiff.backward import choose_output
from ort_optim.autodiff.dependence import reached
from ort_optim.autodiff.tape import Tape, UnknownRankError
from ort_optim.devices.base import Device
from ort_optim.ir import edges
from ort_optim.trainer.data import DataInputs
from ort_optim.trainer.step_graph import Objective

# From an output, the names of values behind it and a batch, to the ranks of those values.
Probe = Callable[[str, Sequence[str], Mapping[str, Any]], Mapping[str, int]]


@dataclass(frozen=True)
class Plan:
    key: Hashable
    objective: Objective
    data: DataInputs


class Plans:
    """`trained` holds the weights that get a gradient, and `latest` the last plan, if any."""

    def __init__(self, objective: Objective, device: Device) -> None:
        forward = objective.forward
        self._objective, self._device = objective, device
        self._known = [value.name for value in forward.inputs]
        self._plans: dict[Hashable, Plan] = {}
        self._unranked: list[str] = []
        self.output = choose_output(forward, objective.loss, objective.output)
        self.latest: Plan | None = None
        try:
            self.latest = self._plan(None, replace(objective, ranks={}))
        except UnknownRankError:
            self.trained = self._wait_for_a_batch()
        else:
            self.trained = list(self.latest.objective.outline.gradients)

    def _wait_for_a_batch(self) -> list[str]:
        forward = self._objective.forward
        tape = Tape(forward.model.graph, [self.output], forward.model.opset_import[0].version)
        shapes, read = tape.shapes, {name for node in tape.forward for name in edges.reads(node)}
        read.add(self.output)
        self._unranked = [
            name
            for name, kind in shapes.types.items()
            if name in read
            and shapes.dims(name) is None
            and kind.WhichOneof("value") in ("tensor_type", None)
        ]
        needed = [value for value in forward.inputs if value.name in read]
        self._data = DataInputs(needed, self._known, self._device)
        smooth = reached(tape.forward, [self.output], shapes.dtype)
        return [name for name in forward.trainable if name in smooth]

    def for_batch(self, inputs: Mapping[str, Any], probe: Probe) -> Plan:
        if self.latest is not None and self.latest.key is None:
            return self.latest
        # A rank can follow from the inputs' ranks, and from which of their sizes are 1.
        arrays = self._data.conform(inputs).values()
        pattern = tuple(tuple(size == 1 for size in array.shape) for array in arrays)
        if pattern not in self._plans:
            ranks = probe(self.output, self._unranked, inputs) if self._unranked else None
            self._plans[pattern] = self._plan(pattern, replace(self._objective, ranks=ranks))
        self.latest = self._plans[pattern]
        return self.latest

    def _plan(self, key: Hashable, objective: Objective) -> Plan:
        return Plan(key, objective, DataInputs(objective.outline.inputs, self._known, self._device))
