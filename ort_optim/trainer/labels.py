"""Give each loss its target and its sample weights."""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping, Sequence
from functools import partial
from itertools import zip_longest
from typing import Any, TypeAlias

import numpy as np
import onnx

from ort_optim.autodiff.classes import IGNORE_INDEX
from ort_optim.autodiff.criteria import ARRAYS, FUNCTION, OWN, Criterion
from ort_optim.autodiff.losses import Labels
from ort_optim.devices.base import Device
from ort_optim.model.storage import DTYPES
from ort_optim.names import listed
from ort_optim.runtime.gradients import Array, reshaped
from ort_optim.trainer.batches import Columns, Values, as_mapping
from ort_optim.trainer.lists import Lists

# The fields of a `Criterion` that follow the batch: `soft`, `target_rank` and `weight_rank`.
Form: TypeAlias = tuple[bool, int | None, int | None]
USUAL: Form = (False, None, None)
_BY_CLASS = ("cross_entropy", "next_token", "ctc")
LABELS = "labels"  # Where Hugging Face's collators put those of "next_token".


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
    """What one call gives for each loss. `usual` has their inputs in the usual form."""

    def __init__(
        self,
        criteria: Sequence[Criterion],
        usual: Sequence[Labels],
        batch: Mapping[str, Any],
        target: Any,
        sample_weight: Any,
        lists: Lists,
    ) -> None:
        self._batch = batch
        targets, weights = _targets(criteria, target, batch), _weights(criteria, sample_weight)
        self.functions = {
            number: self._bound(criterion, targets.get(criterion.name))
            for number, criterion in enumerate(criteria)
            if criterion.kind == ARRAYS
        }
        self._targets: list[Values | None] = []
        self._weights: list[Values | None] = []
        forms = []
        for criterion, labels in zip(criteria, usual, strict=True):
            pad = None
            if labels.target and criterion.kind in _BY_CLASS and len(_sizes_of(labels.target)) == 2:
                width, is_aligned = _sizes_of(labels.target)[1], criterion.kind != "ctc"
                pad = partial(lists.labels, fill=IGNORE_INDEX, width=width, is_aligned=is_aligned)
            y = labels.target and self._read("the target", targets[criterion.name], pad)
            w = weights.get(criterion.name)
            w = None if w is None else self._read("sample_weight", w)
            form = _form(criterion, labels.target, y) if labels.target and y else (False, None)
            forms.append((*form, _rank_without_ones(w.shape) if w else None))
            self._targets.append(y)
            self._weights.append(w)
        self.forms: tuple[Form, ...] = tuple(forms)

    def _bound(self, criterion: Criterion, target: Any) -> Callable[..., list[np.ndarray]]:
        """A loss on arrays gets its target as it was given, whatever that is."""
        given = [self._read("", target).array if isinstance(target, str) else target]
        inputs = {name: self._read("", name).array for name in criterion.reads}
        function = criterion.options.kind
        assert callable(function)
        return lambda *predictions: _checked(
            function(*predictions, *given[: criterion.takes_target], **inputs), predictions
        )

    def _read(self, what: str, given: Any, pad: Callable[[str, Any], Any] | None = None) -> Values:
        in_table = isinstance(self._batch, Columns) and type(given) is not np.ndarray
        if isinstance(given, str):
            if given not in self._batch:
                raise ValueError(
                    f"the column {given!r} is missing; the batch has {listed(self._batch, 20)}"
                )
            what, given = f"column {given!r}", self._batch[given]
        elif isinstance(name := getattr(given, "name", None), str) and name:
            what = f"{what}, column {name!r},"
        return Values(what, pad(what, given) if pad else given, in_table)

    def feeds(self, recorded: Sequence[Labels], device: Device) -> dict[str, Array]:
        feeds = {}
        for labels, y, w in zip(recorded, self._targets, self._weights, strict=True):
            for declared, values in ((labels.target, y), (labels.sample_weight, w)):
                if declared is not None and values is not None:
                    feeds[declared.name] = conformed(declared, values, device)
        return feeds


def _checked(result: Any, predictions: Sequence[np.ndarray]) -> list[np.ndarray]:
    """What a loss on arrays has returned: a number, and a gradient or a list of them."""
    if not isinstance(result, tuple | list) or len(result) != 2 or np.size(result[0]) != 1:
        raise TypeError("a loss on arrays must return (loss, gradient), where the loss is a number")
    gradients = [result[1]] if len(predictions) == 1 else result[1]
    arrays = [np.array(own, np.float32, order="C") for own in gradients]
    found, wanted = ([list(own.shape) for own in side] for side in (arrays, predictions))
    if found != wanted:
        raise ValueError(f"the loss's gradients must have the shapes {wanted}, got {found}")
    return [np.array(result[0], np.float32).reshape(()), *arrays]


def _form(
    criterion: Criterion, declared: onnx.ValueInfoProto, y: Values
) -> tuple[bool, int | None]:
    """Whether a target is soft, and its rank if its shape is its own."""
    shape, rank = y.shape, len(declared.type.tensor_type.shape.dim)
    if criterion.kind == FUNCTION:
        sizes = _sizes_of(declared)
        alike = _fits(shape, sizes) and all(size == 1 for size in sizes[len(shape) :])
        return False, None if alike else len(shape)
    is_soft = criterion.kind == "cross_entropy" and len(shape) == rank + 1
    is_soft = is_soft and shape[criterion.axis] > 1 and "float" in str(y.array.dtype)
    if is_soft or criterion.kind == "bce_with_logits":
        y.require_probabilities()
    return is_soft, None


def conformed(declared: onnx.ValueInfoProto, values: Values, device: Device) -> Array:
    """Labels in the type and rank of a graph's input: [batch] and [batch, 1] both serve."""
    array = values.to(DTYPES[declared.type.tensor_type.elem_type], device)
    sizes = _sizes_of(declared)
    if not _fits(array.shape, sizes):
        wanted = ", ".join("any" if size is None else str(size) for size in sizes)
        raise ValueError(f"{values.what} must have shape [{wanted}], got {list(array.shape)}")
    array = reshaped(array, (*array.shape, *[1] * len(sizes))[: len(sizes)])
    return np.asarray(array, order="C") if isinstance(array, np.ndarray) else array


def _sizes_of(declared: onnx.ValueInfoProto) -> list[int | None]:
    dims = declared.type.tensor_type.shape.dim
    return [dim.dim_value if dim.HasField("dim_value") else None for dim in dims]


def _fits(shape: Sequence[int], sizes: Sequence[int | None]) -> bool:
    """Whether they agree, once the shorter has trailing axes of 1."""
    return all(size in (None, given) for size, given in zip_longest(sizes, shape, fillvalue=1))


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


def _targets(criteria: Sequence[Criterion], target: Any, batch: Container[str]) -> dict[str, Any]:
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
    is_opaque = len(takers) == 1 and takers[0].kind == ARRAYS
    if isinstance(target, Mapping) and not is_opaque:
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
        if found.get(criterion.name) is None and criterion.kind == "next_token":
            found[criterion.name] = LABELS if LABELS in batch else criterion.reads[0]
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
