"""The inputs of a language model that follow from its token ids, so that a batch may lack them."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from ort_optim.model import storage
from ort_optim.names import listed
from ort_optim.recorder import Recorder, Tensor, count_up_to

BRANCH = "use_cache_branch"  # Of a merged decoder. It is false for a whole sequence.
_IDS = ("decoder_input_ids", "input_ids")
_POSITIONS = ("position_ids", "cache_position")
_CACHE = re.compile(r"(past|present)(_key_values|_key|_value)?(_self|_cross)?[._]\d")


def is_cache(name: str) -> bool:
    """Whether an input or an output holds the keys or values of earlier tokens."""
    return bool(_CACHE.match(name))


def tokens(inputs: Sequence[onnx.ValueInfoProto]) -> str:
    """The input whose next tokens the model predicts."""
    names = [value.name for value in inputs]
    found = [name for name in _IDS if name in names][:1] or [
        value.name
        for value in inputs
        if storage.declaration(value)[0].kind == "i"
        and value.name not in (*_POSITIONS, "attention_mask")
    ]
    if len(found) != 1:
        raise ValueError(f"next_token needs an input called 'input_ids'; there are {listed(names)}")
    return found[0]


def mask_of(ids: str) -> str:
    return "decoder_attention_mask" if ids == _IDS[0] else "attention_mask"


@dataclass(frozen=True)
class Default:
    """The value of an input for whole sequences, of the shape that the input `ids` has."""

    name: str
    ids: str
    dtype: np.dtype
    sizes: Sequence[int | None]

    def shape(self, batch: Any, length: Any) -> list[Any]:
        if not is_cache(self.name):
            return (
                [1] * len(self.sizes)
                if self.name == BRANCH
                else [batch, length][-len(self.sizes) :]
            )
        free = [axis for axis, size in enumerate(self.sizes) if size is None]
        return [batch if [axis] == free[:-1][:1] else n or 0 for axis, n in enumerate(self.sizes)]

    def array(self, batch: int, length: int) -> np.ndarray:
        values = np.arange(length) if self.name in _POSITIONS else "mask" in self.name
        return np.full(self.shape(batch, length), values, self.dtype)

    def record(self, recorder: Recorder) -> Tensor:
        ids = recorder.tensor(self.ids, np.int64)
        batch, length = (ids.op("Shape", start=axis, end=axis + 1) for axis in (0, 1))
        sizes = ([n] if isinstance(n, int) else n for n in self.shape(batch, length))
        shape = recorder.op("Concat", np.zeros(0, np.int64), *sizes, axis=0)
        values = recorder.constant("mask" in self.name, np.int64)
        values = count_up_to(length) if self.name in _POSITIONS else values
        return values.op("Expand", shape).cast(self.dtype)


def defaults(inputs: Sequence[onnx.ValueInfoProto], next_token: bool) -> dict[str, Default]:
    """For a model that has a cache, or that learns the next token. Others must be given a mask."""
    names = [value.name for value in inputs]
    if not next_token and not (any(map(is_cache, names)) and set(_IDS) & set(names)):
        return {}
    ids = tokens(inputs)
    sources = {name: ids for name in names if name in (*_POSITIONS, BRANCH) or is_cache(name)}
    sources |= {mask_of(own): own for own in (*_IDS, ids) if own in names}
    declared = {v.name: storage.declaration(v) for v in inputs if v.name in sources}
    return {
        name: Default(name, sources[name], dtype, [None, None] if sizes is None else sizes)
        for name, (dtype, sizes) in declared.items()
    }


def missing(known: Mapping[str, Default], batch: Mapping[str, Any]) -> Collection[str]:
    """Those that `batch` leaves to their defaults. After earlier tokens, none would be right."""
    if any(is_cache(name) and name in batch and 0 not in np.shape(batch[name]) for name in known):
        return ()
    return [name for name, default in known.items() if name not in batch and default.ids in batch]
