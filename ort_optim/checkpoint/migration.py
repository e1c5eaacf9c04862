"""Read a checkpoint from before a model's merged parameters were separated, or its copies tied."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

from ort_optim.checkpoint.contents import Contents, buffer_key, weights_key
from ort_optim.checkpoint.saved import Saved
from ort_optim.names import listed

# What comes before a tensor's own name in any key.
_PREFIX = re.compile(r"(params|buffers|rows|(state|keys|fit)/[^/]+|pending/\d+/\w+)/")


class OtherRolesError(ValueError):
    """The checkpoint has trained `copies` apart that are now tied, or an output layer's adapter."""

    def __init__(self, path: str, copies: Sequence[str], adapters: Sequence[str]) -> None:
        fault = (
            f"{listed(copies)} apart, and this trainer ties them" if copies else listed(adapters)
        )
        options = [f"untie={list(copies)}"] * bool(copies) + ["LoRA(targets=['*'])"] * bool(
            adapters
        )
        super().__init__(
            f"{path!r} does not fit: it has trained {fault}; load it into a Trainer with "
            + " and ".join(options)
        )
        self.copies, self.adapters = copies, adapters


def migrate(saved: Saved, live: Contents, partial: bool) -> None:
    """Show each separated tensor in `saved`, with the values and state that it had as a part."""
    untrained, restored = live.untrained, saved.metadata.get("restored", ())

    def holds(name: str) -> bool:
        return weights_key(name) in saved.tensors or buffer_key(name) in saved.tensors

    apart = [n for n, original in untrained.tied.items() if n not in restored and holds(original)]
    adapters = list(filter(holds, untrained.unadapted))
    if (apart or adapters) and not partial:
        raise OtherRolesError(saved.path, apart, adapters)
    sources = {new: old for new, old in untrained.separated.items() if holds(old)}
    if restored or not sources or any(map(holds, untrained.separated.keys() - sources.values())):
        return
    gone = {
        old for old in sources.values() if old not in live.weights and old not in untrained.tensors
    }

    def names_for(old: str) -> list[str]:
        own = [] if old in gone or old in sources else [old]
        return [*own, *(new for new, source in sources.items() if source == old)]

    def keys_for(key: str) -> list[str]:
        prefix = _PREFIX.match(key)
        return [prefix[0] + name for name in names_for(key[prefix.end() :])] if prefix else [key]

    def renamed(entries: Mapping[str, Any]) -> dict[str, Any]:
        return {new: entry for old, entry in entries.items() for new in names_for(old)}

    saved.rename(keys_for)
    sections = saved.metadata.get("sections", {})
    for entry in (*saved.metadata["groups"], *sections.get("pending", {}).get("terms", ())):
        entry["parameters"] = list(renamed(dict.fromkeys(entry["parameters"])))
    if "keys" in sections:
        sections["keys"] = renamed(sections["keys"])
