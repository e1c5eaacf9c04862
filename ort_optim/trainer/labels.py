"""Give each loss its target and its sample weights."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import onnx

from ort_optim.autodiff import Gradients
from ort_optim.autodiff.criteria import FUNCTION, OWN, Criterion
from ort_optim.autodiff.losses import conformed, fits, sizes_of
from ort_optim.devices import foreign
from ort_optim.devices.base import Device
from ort_optim.model.storage import DTYPES
from ort_optim.names import listed
from ort_optim.runtime.gradients import FLOAT32, Array, reshaped
from ort_optim.trainer.batches import Columns, as_mapping, numbers

# The fields of a `Criterion` that follow the batch: `soft`, `target_rank` and `weight_rank`.
Form: TypeAlias = tuple[bool, int | None, int | None]
USUAL: Form = (False, None, None)


def named_columns(*given: Any) -> list[str]:
    """The names among targets and sample weights, which stand for columns of the batch."""
    names = []
    for item in given:
        if isinstance(item, str):
            names.append(item)
        elif isinstance(item, Mapping | tuple | list) and len(item) < 64:
            names += [
                x
                for x in (item.values() if isinstance(item, Mapping) else item)
                if isinstance(x, str)
            ]
    return names


class BatchLabels:
    """What one call gives for each loss. `usual` records those losses in their usual form."""

    def __init__(
        self,
        criteria: Sequence[Criterion],
        usual: Gradients,
        batch: Mapping[str, Any],
        target: Any,
        sample_weight: Any,
    ) -> None:
        self._batch = batch
        targets, weights = _targets(criteria, target), _weights(criteria, sample_weight)
        self.targets: list[Any] = []
        self.weights: list[Any] = []
        forms = []
        for criterion, labels in zip(criteria, usual.labels, strict=True):
            y, w, soft, rank = targets.get(criterion.name), weights.get(criterion.name), False, None
            if labels.target is not None:
                y, soft, rank = self._target(criterion, labels.target, y)
            w = None if w is None else self._array("sample_weight", w, FLOAT32)
            forms.append((soft, rank, None if w is None else _rank_without_ones(w.shape)))
            self.targets.append(y)
            self.weights.append(w)
        self.forms: tuple[Form, ...] = tuple(forms)

    def _array(self, what: str, given: Any, dtype: np.dtype) -> Any:
        if isinstance(given, str):
            if given not in self._batch:
                raise ValueError(
                    f"the column {given!r} is missing; the batch has {listed(self._batch, 20)}"
                )
            what, given = f"column {given!r}", self._batch[given]
        elif type(given) is np.ndarray and given.dtype.kind != "O":
            return given
        elif isinstance(name := getattr(given, "name", None), str) and name:
            what = f"{what}, column {name!r},"
        return numbers(what, given, dtype, isinstance(self._batch, Columns))

    def _target(
        self, criterion: Criterion, declared: onnx.ValueInfoProto, given: Any
    ) -> tuple[Any, bool, int | None]:
        """The array, whether it is soft, and its rank if its shape is its own."""
        if criterion.kind not in ("cross_entropy", FUNCTION):
            return self._array("the target", given, FLOAT32), False, None
        sizes = sizes_of(declared)
        if criterion.kind == FUNCTION:
            array = self._array("the target", given, FLOAT32)
            shape = tuple(array.shape)
            alike = fits(shape, sizes) and all(size == 1 for size in sizes[len(shape) :])
            return array, False, None if alike else len(shape)
        array = given if type(given) is np.ndarray else self._array("the target", given, FLOAT32)
        shape = tuple(array.shape)
        if (
            len(shape) == len(sizes) + 1
            and shape[criterion.class_axis] > 1
            and "float" in str(array.dtype)
        ):
            return array, True, None
        return self._array("the target", given, np.dtype(np.int64)), False, None

    def feeds(self, recorded: Gradients, device: Device) -> dict[str, Array]:
        feeds = {}
        for labels, y, w in zip(recorded.labels, self.targets, self.weights, strict=True):
            if labels.target is not None:
                feeds[labels.target.name] = _conformed("target", labels.target, y, device)
            if labels.sample_weight is not None:
                declared = labels.sample_weight
                feeds[declared.name] = _conformed("sample_weight", declared, w, device)
        return feeds


def _conformed(what: str, declared: onnx.ValueInfoProto, given: Any, device: Device) -> Array:
    if not foreign.is_on_gpu(given):
        return conformed(what, declared, given)
    array = device.borrow(f"the {what}", given, DTYPES[declared.type.tensor_type.elem_type])
    return reshaped(array, conformed(what, declared, np.empty(array.shape, array.dtype)).shape)


def _rank_without_ones(shape: Sequence[int]) -> int:
    return max((axis + 1 for axis, size in enumerate(shape) if size != 1 or not axis), default=0)


def _by_name(
    what: str, given: Mapping[str, Any], takers: Sequence[Criterion], strict: bool
) -> dict[str, Any]:
    """Each loss goes by its own name, or else by that of its output."""
    names = {name for criterion in takers for name in (criterion.name, criterion.outputs[0])}
    if strict and (unknown := [name for name in given if name not in names]):
        raise ValueError(
            f"{what} names {listed(unknown)}; the losses that take one are {listed(sorted(names))}"
        )
    keys = {c.name: c.name if c.name in given else c.outputs[0] for c in takers}
    return {name: given[key] for name, key in keys.items() if key in given}


def _targets(criteria: Sequence[Criterion], target: Any) -> dict[str, Any]:
    takers = [criterion for criterion in criteria if criterion.takes_target]
    if not takers:
        if target is None:
            return {}
        if criteria[0].kind == OWN:
            raise ValueError("the model computes its own loss, so its labels go in the inputs")
        raise ValueError(f"the loss {criteria[0].options.kind!r} takes no target")
    names = [criterion.name for criterion in takers]
    shared = len({criterion.outputs for criterion in takers}) == 1
    in_order = isinstance(target, list | tuple) and len(target) == len(takers) > 1
    if in_order and shared:  # Else it may be one target, as a list of its samples.
        in_order = all(isinstance(item, str) or getattr(item, "shape", ()) for item in target)
    if isinstance(target, Mapping):
        found = _by_name("the target", target, takers, strict=True)
    elif in_order:
        found = dict(zip(names, target, strict=True))
    elif target is None or shared:
        found = dict.fromkeys(names, target)
    elif (table := as_mapping(target)) is not None:
        found = _by_name("the target", table, takers, strict=False)
    else:
        raise ValueError(
            f"there are losses on {listed(names)}: pass their targets in a dictionary by those "
            "names, or in a list in that order"
        )
    for criterion in takers:
        if found.get(criterion.name) is None:
            where = f" on {criterion.name!r}" if len(criteria) > 1 else ""
            raise ValueError(f"the loss {criterion.options.kind!r}{where} needs a target")
    return found


def _weights(criteria: Sequence[Criterion], given: Any) -> dict[str, Any]:
    if given is None:
        return {}
    if not (takers := [criterion for criterion in criteria if criterion.kind != OWN]):
        raise ValueError(
            "the model computes its own loss, so sample_weight cannot reach its samples"
        )
    if isinstance(given, Mapping):
        return _by_name("sample_weight", given, takers, strict=True)
    return {criterion.name: given for criterion in takers}
