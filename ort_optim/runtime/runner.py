"""Run a program's graphs: give each input the value under its key, and return outputs by theirs."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Mapping
from typing import Any, TypeAlias

from ort_optim.devices.base import Device
from ort_optim.program.graphs import KeyedGraph
from ort_optim.runtime.binding import binding_of
from ort_optim.runtime.gradients import Array
from ort_optim.runtime.sessions import Sessions

Results: TypeAlias = dict[str, Any]  # Arrays by key, and a graph's `terms` if it has any.


class Runner:
    """Runs a graph that changes nothing. One that updates weights takes a `StepRunner`.

    On a GPU, the outputs whose keys start with one of `on_device` stay there, as buffers.
    """

    def __init__(
        self, session: Any, device: Device, graph: KeyedGraph, on_device: tuple[str, ...] = ()
    ) -> None:
        self.binding, self.inputs, self.faults = (
            binding_of(session, device),
            graph.inputs,
            graph.faults,
        )
        self.outputs = {key: name for name, key in graph.outputs.items()}
        self._facts = {"terms": graph.terms} if graph.terms else {}
        self._stays = {k: device.kind != "cpu" and k.startswith(on_device) for k in self.outputs}

    @staticmethod
    def open(
        sessions: Sessions,
        key: Hashable,
        graph: KeyedGraph,
        on_device: tuple[str, ...] = (),
        pool: bool = True,
    ) -> Runner:
        """Open a session for `graph`, and keep its runner in `sessions`, under `key`."""
        return sessions.open(
            key, graph.model, lambda s: Runner(s, sessions.device, graph, on_device), pool=pool,
            tf32=graph.tf32,
        )  # fmt: skip

    def run(self, values: Mapping[str, Array], wanted: Collection[str] | None = None) -> Results:
        """All of its outputs, or those `wanted` that it has. The caller acts on the status."""
        keys = self.outputs if wanted is None else [key for key in wanted if key in self.outputs]
        given = {name: values[key] for name, key in self.inputs.items()}
        arrays = self.binding.fetch(given, {self.outputs[key]: self._stays[key] for key in keys})
        return dict(zip(keys, arrays, strict=True), **self._facts)
