"""Run just the nodes behind a model's outputs, which may need no labels."""

from __future__ import annotations

import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from ort_optim import forks
from ort_optim.autodiff import Forward
from ort_optim.devices.buffers import Buffer
from ort_optim.ir import edges
from ort_optim.model import storage
from ort_optim.runtime.program import Program
from ort_optim.runtime.sessions import POOLS, Sessions
from ort_optim.trainer.data import DataInputs


@dataclass(frozen=True)
class _Predictor:
    program: Program
    data: DataInputs
    weights: Sequence[str]


class Predictions:
    def __init__(self, forward: Forward, sessions: Sessions) -> None:
        self._forward, self._sessions = forward, sessions
        self._needs: dict[str, frozenset[str]] = {}  # The data inputs of each output asked for.
        self._running = threading.Lock()
        forks.watch(self)

    def after_fork(self) -> None:
        self._running = threading.Lock()

    def run(
        self, output: str, inputs: Mapping[str, Any], weights: Mapping[str, Buffer]
    ) -> np.ndarray:
        if self._running.locked():
            raise RuntimeError("a signal handler cannot predict in the middle of a prediction")
        with self._running:
            return self._run(output, inputs, weights)

    def _run(
        self, output: str, inputs: Mapping[str, Any], weights: Mapping[str, Buffer]
    ) -> np.ndarray:
        key = ("predict", *self._together(output))
        predictor = self._sessions.get(key) or self._open(key)
        program, feeds = predictor.program, predictor.data.conform(inputs)
        for name in predictor.weights:
            program.bind_input(name, weights[name])
        try:
            program.feed_batch(feeds)
            with self._sessions.device.active():
                return program.fetch([output])[0]
        finally:
            program.release()

    def _together(self, output: str) -> list[str]:
        """Once there are more outputs than thread pools, those of like inputs share a session."""
        if output not in self._needs:
            read = self._cut([output])[1]
            self._needs[output] = frozenset(v.name for v in self._forward.inputs if v.name in read)
        if len(self._needs) < POOLS:
            return [output]
        return [name for name, needs in self._needs.items() if needs == self._needs[output]]

    def _cut(self, outputs: Sequence[str]) -> tuple[list[onnx.NodeProto], set[str]]:
        body = edges.prune(self._forward.model.graph.node, outputs)
        return body, {*outputs, *(name for node in body for name in edges.reads(node))}

    def _open(self, key: tuple[str, ...]) -> _Predictor:
        forward, outputs = self._forward, key[1:]
        body, read = self._cut(outputs)
        model = storage.without(forward.model, "graph")
        model.graph.CopyFrom(
            onnx.helper.make_graph(
                body,
                "predict",
                [value for value in forward.model.graph.input if value.name in read],
                [value for value in forward.model.graph.output if value.name in outputs],
            )
        )
        needed = [value for value in forward.inputs if value.name in read]
        data = DataInputs(needed, [value.name for value in forward.inputs], self._sessions.device)
        weights = [name for name in forward.weights if name in read]

        def make(session: Any) -> _Predictor:
            return _Predictor(Program(session, self._sessions.device), data, weights)

        # Further ones run on the calling thread, which costs less than opening them in turn.
        place = list(dict.fromkeys(self._needs.values())).index(self._needs[outputs[0]])
        return self._sessions.open(key, model, make, pool=place < POOLS - 1)
