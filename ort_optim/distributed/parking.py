"""The tables' gradients of a step's micro-batches, which wait on the shards."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from functools import cached_property
from typing import Any

import numpy as np

from ort_optim.distributed.sharded import Shards
from ort_optim.program.accumulation import parse_key, pending_key


class Parked:
    """Stands for the pending value `key` of so many micro-batches. Only a save fetches it."""

    def __init__(self, shards: Shards, key: str, count: int) -> None:
        self._shards, self._key, self.count = shards, key, count

    @cached_property
    def _fetched(self) -> np.ndarray:
        parts = self._shards.ask("parked", self._key, self.count)
        are_rows = parse_key(self._key)[1] == "indices"
        return self._shards.joined(parts) if are_rows else np.concatenate(parts)

    @property
    def shape(self) -> tuple[int, ...]:
        return self._fetched.shape

    def read(self) -> np.ndarray:
        return self._fetched.reshape(-1)


def parked(shards: Shards, sums: Mapping[str, Any], tables: Collection[str]) -> int:
    """How many micro-batches the shards have of these sums. Loaded ones go there now, as one."""
    own = {key: x for key, x in sums.items() if parse_key(key)[2] in tables}
    if not own or isinstance(first := next(iter(own.values())), Parked):
        return first.count if own else 0
    counts = {key: x for key, x in sums.items() if parse_key(key)[1] == "count"}
    parts = [dict(counts) for _ in shards.links]
    for indices, (term, kind, name) in zip(own, map(parse_key, own), strict=True):
        if kind == "dense":
            raise ValueError(
                f"the loaded micro-batches have a dense gradient for {name!r}, which is sharded; "
                f"pass dense=[{name!r}], as their trainer did"
            )
        values = pending_key(term, "values", name)
        routes = shards.split(own[indices]) if kind == "indices" else ()
        for part, (places, numbers) in zip(parts, routes, strict=False):
            part |= {indices: numbers, values: own[values][places]}
    for link, part in zip(shards.links, parts, strict=True):
        link.order("park", 0, part)
    return 1
