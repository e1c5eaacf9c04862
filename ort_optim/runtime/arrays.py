"""The mappings through which users reach weights and state."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from ort_optim.devices import anchors, foreign
from ort_optim.devices.buffers import Buffer
from ort_optim.names import listed
from ort_optim.runtime.store import Store


class Arrays(Mapping[str, Any]):
    """Live arrays by name. Assigning to a name copies into the array that is there."""

    def __init__(self, label: str, buffers: Mapping[str, Buffer], store: Store) -> None:
        self._label, self._buffers, self._store = label, buffers, store

    def __getitem__(self, name: str) -> Any:
        return self._buffers[name].exposed

    def __setitem__(self, name: str, values: Any) -> None:
        what, store = f"{self._label}[{name!r}]", self._store
        if name not in self._buffers:
            raise ValueError(f"there is no {what}; the names are {listed(self._buffers)}")
        with store.lock:
            store.tensors.follow()
            buffer = self._buffers[name]
            source = store.device.borrow(what, values, buffer.dtype)
            if source.shape != buffer.shape:
                raise ValueError(f"{what} has shape {buffer.shape}, got {source.shape}")
            store.device.wait_for([buffer])
            if foreign.is_tensor(buffer.exposed):
                anchors.mark_written([buffer.exposed])
            buffer.assign(source)

    def __iter__(self) -> Iterator[str]:
        return iter(self._buffers)

    def __len__(self) -> int:
        return len(self._buffers)

    def __repr__(self) -> str:
        return repr({name: f"{b.dtype}{list(b.shape)}" for name, b in self._buffers.items()})
