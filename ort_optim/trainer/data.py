"""Check a batch against what a model declares, and explain what ONNX Runtime finds wrong later."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from ort_optim.devices.base import Device
from ort_optim.model.storage import declaration
from ort_optim.names import listed
from ort_optim.runtime.gradients import INT64, Array, reshaped
from ort_optim.runtime.progress import PartlyWrittenError
from ort_optim.tables.ids import from_arrow
from ort_optim.tables.placement import Placement
from ort_optim.trainer.batches import Columns, Values, as_mapping
from ort_optim.trainer.memory import ADVICE


@dataclass(frozen=True)
class Feeding:
    """How a trainer's graphs get their data."""

    device: Device
    placement: Placement | None = None
    pad_side: str | None = None


class DataInputs:
    """The inputs that one graph reads.

    Those in `rows` are not in a batch: they are found from it, perhaps from further inputs.
    """

    def __init__(self, needed: Sequence[onnx.ValueInfoProto], feeding: Feeding) -> None:
        self._device, placement = feeding.device, feeding.placement
        self._raw = set(placement.raw if placement else ())
        self.rows: set[str] = set()
        if placement:
            sites, read = placement.sites, {value.name for value in needed}
            own = [site for table in sites.tables.values() for site in table if site.rows in read]
            self.rows = {site.rows for site in own}
            read.update(*map(sites.needs, own))
            needed = [v for v in sites.forward.inputs if v.name in read]
        self.declared = {value.name: declaration(value) for value in needed}

    def conform(self, inputs: Mapping[str, Any]) -> dict[str, Array]:
        in_table, arrays = isinstance(inputs, Columns), {}
        for name, (dtype, sizes) in self.declared.items():
            if name not in inputs:
                raise self._missing(name, inputs)
            array, raw = inputs[name], name in self._raw
            wanted = INT64 if raw else dtype
            if raw and sizes and len(sizes) == 1 and (texts := from_arrow(array)) is not None:
                array = texts
            elif in_table or type(array) is not np.ndarray or array.dtype != wanted:
                what = f"{'column' if in_table else 'input'} {name!r}"
                values = Values(what, array, in_table or (raw and dtype.kind == "f"), raw)
                array = values.to(wanted, self._device)
                if in_table and sizes and len(array.shape) == 1 and sizes[1:] == [1]:
                    array = reshaped(array, (*array.shape, 1))
            if sizes is not None and not _fits(array.shape, sizes):
                raise _misshapen(name, array.shape, sizes)
            arrays[name] = array
        return arrays

    def _missing(self, name: str, inputs: Mapping[str, Any]) -> ValueError:
        if not isinstance(inputs, Columns):
            return ValueError(f"input {name!r} is missing")
        return ValueError(
            f"the column {name!r} is missing; the batch has {listed(inputs, 20)}. To make one "
            f"input of several columns, pass {{{name!r}: table[columns]}}"
        )


def checked_batch(
    inputs: Any, known: Collection[str], labels: Collection[str] = ()
) -> Mapping[str, Any]:
    """A plain dictionary holds only the model's inputs and `labels`; a table may hold more."""
    batch = inputs if type(inputs) is dict else as_mapping(inputs)
    if batch is None:
        raise TypeError(
            f"inputs must map the names {listed(known)} to arrays, or be a table with such "
            f"columns, got {type(inputs).__name__}"
        )
    for name in batch if isinstance(batch, dict) else ():
        if name not in known and name not in labels:
            raise ValueError(f"the model has no input {name!r}; it has {listed(known)}")
    return batch


def _misshapen(name: str, shape: tuple[int, ...], sizes: list[int | None]) -> ValueError:
    wanted = ", ".join("any" if size is None else str(size) for size in sizes)
    message = f"input {name!r} must have shape [{wanted}], got {list(shape)}"
    if shape and sizes and _fits(shape[1:], sizes[1:]):
        message += (
            f": the model is fixed to a batch of {sizes[0]}. Export it with a dynamic batch axis "
            "(ort_optim.torch.export, or dynamic_shapes= or dynamic_axes= of torch.onnx.export; "
            f"None in a Keras or scikit-learn signature), or give {sizes[0]} at a time "
            "with accumulate="
        )
    return ValueError(message)


def _fits(shape: tuple[int, ...], sizes: list[int | None]) -> bool:
    return len(shape) == len(sizes) and all(
        size in (None, given) for size, given in zip(sizes, shape, strict=True)
    )


@contextmanager
def explaining(tables: Mapping[str, str]) -> Iterator[None]:
    """Raise a node's failure as an error of the batch. `tables` maps nodes to the tables they read.

    Every node that can fail on its data runs before the first write, so nothing has changed.
    """
    try:
        yield
    except PartlyWrittenError:
        raise
    except Exception as error:  # ORT's errors share no other base.
        failure = re.search(
            r".*running (\w+) node\. Name:'(.*?)' Status Message: (.*)", str(error), re.S
        )
        if failure and re.search("Failed to allocate|bad_alloc|out of memory", failure[3]):
            raise MemoryError(f"there is not enough memory for this batch. {ADVICE}") from error
        if failure is None or re.search("allocat|CUDA|CUBLAS|CUDNN", failure[3]):
            raise
        op_type, node, message = failure.groups()
        if " must " in node:  # Its name says what it checks.
            reason = re.sub(r"(_\d+)+$", "", node)
            raise ValueError(f"the batch does not fit the model: {reason}") from error
        if index := re.search(
            r"out of data bounds, idx=(-?\d+)|invalid index found, index = (-?\d+)", message
        ):
            where = repr(tables[node]) if node in tables else f"{op_type} node {node!r}"
            raise IndexError(f"index {index[1] or index[2]} is out of range for {where}") from error
        reason = f"{op_type} node {node!r} failed: {message.strip()}"
        raise ValueError(f"the batch does not fit the model: {reason}") from error
