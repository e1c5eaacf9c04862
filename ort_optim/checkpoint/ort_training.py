"""Read a checkpoint of ONNX Runtime's training package, without that package.

It is a flatbuffer. The numbers here are those of fields in ORT's `ort_training_checkpoint.fbs`.
"""

from __future__ import annotations

import math
import os
import struct
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from ort_optim import sharing
from ort_optim.model.storage import DTYPES

_MARK = b"ODTC"
_MOMENTS = {"momentum0": "exp_avg", "momentum1": "exp_avg_sq"}


@dataclass(frozen=True)
class OrtCheckpoint:
    """`moments` has AdamW's, by parameter and slot. `step_count` is None without an optimizer."""

    trained: dict[str, np.ndarray]
    frozen: dict[str, np.ndarray]
    moments: dict[str, dict[str, np.ndarray]]
    step_count: int | None


def is_ort_checkpoint(path: str) -> bool:
    """What cannot be opened is none, and is left to our own reader to explain."""
    with suppress(OSError):
        if os.path.isfile(path):
            with sharing.reading(path) as file:
                return file.read(8)[4:] == _MARK
    return False


def read(path: str) -> OrtCheckpoint:
    try:
        return _Reader(path).checkpoint()
    except (IndexError, KeyError, TypeError, UnicodeError, struct.error) as error:
        raise ValueError(f"it is truncated or corrupted ({error})") from None


class _Reader:
    def __init__(self, path: str) -> None:
        import flatbuffers  # It comes with ONNX Runtime.

        self._path, self._table, self._types = path, flatbuffers.Table, flatbuffers.number_types
        self._bytes = np.memmap(path, np.uint8, "r").data

    def checkpoint(self) -> OrtCheckpoint:
        root = self._table(self._bytes, struct.unpack_from("<I", self._bytes)[0])
        if (version := self._number(root, 0, "Int32", 0)) not in (1, 2):
            raise ValueError(f"it has the version {version} of that format, and 1 and 2 are known")
        module = self._table(self._bytes, root.Indirect(root.Pos + root.Offset(6)))
        if self._number(module, 2, "Bool", False):
            raise ValueError("it is a nominal checkpoint, which has names and no weights")
        groups = self._tables(root, 2)
        moments = {
            self._text(own, 0): {_MOMENTS[k]: x for k, x in self._tensors(own, 1).items()}
            for group in groups
            for own in self._tables(group, 3)
        }
        steps = max((self._number(group, 1, "Int64", 0) for group in groups), default=None)
        return OrtCheckpoint(self._tensors(module, 0), self._tensors(module, 1), moments, steps)

    def _tensors(self, table: Any, field: int) -> dict[str, np.ndarray]:
        return {self._text(own, 0): self._tensor(own) for own in self._tables(table, field)}

    def _tensor(self, table: Any) -> np.ndarray:
        shape = self._vector(table, 2, "<i8").tolist()
        dtype, data = DTYPES[self._number(table, 3, "Int32", 0)], self._vector(table, 4, "u1")
        if (offset := self._number(table, 6, "Int64", -1)) >= 0:  # Of a large checkpoint.
            data = np.memmap(f"{self._path}.data", np.uint8, "r")[offset:]
        if min(shape, default=0) < 0 or len(data) < (size := math.prod(shape) * dtype.itemsize):
            raise IndexError(f"{self._text(table, 0)!r} lacks some of its values")
        return np.asarray(data[:size]).view(dtype).reshape(shape)

    def _tables(self, table: Any, field: int) -> list[Any]:
        offset, count = table.Offset(4 + 2 * field), len(self._vector(table, field, "<u4"))
        places = (table.Indirect(table.Vector(offset) + 4 * i) for i in range(count))
        return [self._table(self._bytes, place) for place in places]

    def _vector(self, table: Any, field: int, dtype: str) -> np.ndarray:
        if not (offset := table.Offset(4 + 2 * field)):
            return np.empty(0, dtype)
        return np.ndarray(table.VectorLen(offset), dtype, self._bytes, table.Vector(offset))

    def _text(self, table: Any, field: int) -> str:
        return self._vector(table, field, "u1").tobytes().decode()

    def _number(self, table: Any, field: int, kind: str, default: Any) -> Any:
        return table.GetSlot(4 + 2 * field, default, getattr(self._types, f"{kind}Flags"))
