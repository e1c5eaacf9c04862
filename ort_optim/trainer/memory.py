"""Say that a step cannot fit before the system ends the process for trying."""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from ort_optim.autodiff.recomputing import Kept
from ort_optim.printing import size_text
from ort_optim.runtime.gradients import Array

ADVICE = (
    "Pass recompute=True, which keeps far fewer values for the backward pass; or use smaller "
    "batches, with accumulate= to add up their gradients"
)


class Footprint:
    """The least that a step's values take, from the shapes of those that it keeps."""

    def __init__(self, kept: Sequence[Kept]) -> None:
        self._terms = Counter[tuple[tuple[tuple[str, int], ...], ...]]()
        for sizes in kept:
            fixed = math.prod(size for size in sizes if isinstance(size, int))
            self._terms[tuple(size for size in sizes if isinstance(size, tuple) and size)] += (
                4 * fixed
            )
        self._fitted: list[tuple[int, ...]] = []

    def require_room(self, feeds: Mapping[str, Array]) -> None:
        if (shapes := [array.shape for array in feeds.values()]) == self._fitted:
            return

        def size(axes: tuple[tuple[str, int], ...]) -> int:
            return max(feeds[name].shape[axis] if name in feeds else 1 for name, axis in axes)

        needed = sum(each * math.prod(map(size, free)) for free, each in self._terms.items())
        if needed > (room := host_memory()):
            raise MemoryError(
                f"a step on this batch needs over {size_text(needed)}, and this process can have "
                f"{size_text(int(room))}. {ADVICE}"
            )
        self._fitted = shapes


@functools.cache
def host_memory() -> float:
    """Memory and swap space, or a container's limit. Only Linux promises more than it has."""
    room = math.inf
    with suppress(OSError, ValueError):
        fields = dict(line.split()[:2] for line in Path("/proc/meminfo").read_text().splitlines())
        swap = 1024 * int(fields["SwapTotal:"])
        room = 1024 * int(fields["MemTotal:"]) + swap
        room = min(room, int(Path("/sys/fs/cgroup/memory.max").read_text()) + swap)
    return room
