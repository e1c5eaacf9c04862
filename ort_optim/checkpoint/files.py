"""Save, load and summarize checkpoints. `docs/checkpoints.md` describes the format."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from ort_optim import arguments, bounded_json
from ort_optim.atomic import FilePath, checked_path, replacing
from ort_optim.checkpoint.contents import Contents, Section, can_save, checked_metadata
from ort_optim.checkpoint.format import Reader, TensorInfo, brief, header_of, write
from ort_optim.checkpoint.matching import Fit, Request, match
from ort_optim.notices import warn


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
    path = checked_path(path)
    for group, rate in zip(live.groups, live.progress.rates, strict=True):
        if not can_save(rate) and not live.weights_only:
            warn(
                f"the schedule of group {group.pattern!r} is a custom function, which cannot be "
                "saved; give it to the optimizer that loads this checkpoint"
            )
    with replacing(path) as [file]:
        write(file, live.metadata(), live.tensors())


@contextmanager
def fitting(path: FilePath, live: Contents, request: Request) -> Iterator[tuple[Reader, Fit]]:
    """A checkpoint that is sound and fits `live`, and what to take from it."""
    # However many parameters it has, an optimizer can read what it wrote.
    longest = max(bounded_json.LONGEST, 2 * len(header_of(live.metadata(), live.tensors())))
    with _opened(path, True, longest) as reader:
        try:
            fit = match(reader.metadata, reader.tensors, live, request)
        except ValueError as error:
            raise reader.refusal(f"does not fit: {error}") from None
        for difference in fit.differences:  # Before any write, since a warning may be set to raise.
            warn(difference)
        yield reader, fit


def section(reader: Reader, title: str) -> Section | None:
    if title not in reader.metadata.get("sections", ()):
        return None
    keys = [key for key in reader.tensors if key.startswith(f"{title}/")]
    arrays = {key.partition("/")[2]: reader.read(key) for key in keys}
    return Section(reader.metadata["sections"][title], arrays)


@contextmanager
def _opened(path: FilePath, verify: bool, longest: int = bounded_json.LONGEST) -> Iterator[Reader]:
    path = checked_path(path)
    with open(path, "rb") as file:
        reader = Reader(file, path, longest)
        if verify:
            reader.verify()
        try:
            reader.metadata = checked_metadata(reader.metadata)
        except (KeyError, TypeError, ValueError) as error:
            raise reader.refusal(
                f"is corrupted: its metadata is malformed ({brief(error)})"
            ) from None
        yield reader
