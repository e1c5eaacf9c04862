"""Save, load and summarize checkpoints. `docs/checkpoints.md` describes the format."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeAlias

from ort_optim import arguments
from ort_optim.atomic import replacing
from ort_optim.checkpoint.contents import Contents, Progress, can_save, check_metadata
from ort_optim.checkpoint.format import Reader, TensorInfo, write
from ort_optim.checkpoint.matching import match

FilePath: TypeAlias = str | os.PathLike[str]

_USER = 3  # The `stacklevel` of whoever called an optimizer's `save` or `load`.


@dataclass(frozen=True)
class Summary:
    """A checkpoint without its data. `metadata` is plain JSON: counts, options and groups."""

    version: int
    metadata: dict[str, Any]
    tensors: tuple[TensorInfo, ...]


def read_summary(path: FilePath, *, verify: bool = False) -> Summary:
    """Describe a checkpoint from its header, or raise a `ValueError`. Needs no ONNX Runtime.

    `verify=True` also reads the whole file, and compares it with its checksum.
    """
    with _opened(path, arguments.flag("verify", verify)) as reader:
        return Summary(reader.version, reader.metadata, tuple(reader.tensors.values()))


def save(path: FilePath, live: Contents) -> None:
    path = _checked_path(path)
    for group, rate in zip(live.groups, live.progress.rates, strict=True):
        if not can_save(rate):
            warnings.warn(
                f"the schedule of group {group.pattern!r} is a custom function, which cannot be "
                "saved; give it to the optimizer that loads this checkpoint",
                stacklevel=_USER,
            )
    with replacing(path) as file:
        write(file, live.metadata(), live.tensors())


def load(path: FilePath, live: Contents, grow: bool) -> Progress:
    """Overwrite the tensors of `live`, and return the progress that goes with them."""
    grow = arguments.flag("grow", grow)
    with _opened(path, verify=True) as reader:
        try:
            progress, differences = match(reader.metadata, reader.tensors, live, grow)
        except ValueError as error:
            raise reader.refusal(f"does not fit: {error}") from None
        # Before any write, since a warning may be set to raise.
        for difference in differences:
            warnings.warn(difference, stacklevel=_USER)
        for name, buffer in live.tensors().items():
            reader.read_into(name, buffer)
    return progress


@contextmanager
def _opened(path: FilePath, verify: bool) -> Iterator[Reader]:
    path = _checked_path(path)
    with open(path, "rb") as file:
        reader = Reader(file, path)
        if verify:
            reader.verify()
        try:
            check_metadata(reader.metadata)
        except (KeyError, TypeError, ValueError) as error:
            raise reader.refusal(f"is corrupted: its metadata is malformed ({error!r})") from None
        yield reader


def _checked_path(path: FilePath) -> str:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path must be a string or a Path, got {type(path).__name__}")
    if not os.path.basename(path):
        raise ValueError(f"path must name a file, got {os.fspath(path)!r}")
    return os.fspath(path)
