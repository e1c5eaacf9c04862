"""Run a batch as far as its loss, or its gradients, and change nothing."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass

import numpy as np
from onnx import helper

from ort_optim.autodiff import Gradients, Rows
from ort_optim.autodiff.backward import Mode
from ort_optim.devices.buffers import Buffer
from ort_optim.ir import edges
from ort_optim.ir.recorder import Recorder, Tensor, make_model, value_info
from ort_optim.model.randomness import step_key
from ort_optim.runtime.gradients import SparseGrad
from ort_optim.runtime.program import Program
from ort_optim.runtime.sessions import Sessions
from ort_optim.trainer.data import report
from ort_optim.trainer.plans import Batch, Plan
from ort_optim.trainer.step_graph import match_opsets


@dataclass(frozen=True)
class Part:
    """One term of the loss. Without a `count`, it is a sum over the batch."""

    value: float
    count: float | None
    gradients: dict[str, np.ndarray | SparseGrad]


@dataclass(frozen=True)
class Outcome:
    """The values of the like-named fields of `Gradients`, each array in memory of its own."""

    loss: float
    losses: dict[str, float]
    terms: dict[str, Part]
    statistics: dict[str, np.ndarray]
    predictions: list[np.ndarray]


@dataclass(frozen=True)
class _Pass:
    program: Program
    recorded: Gradients
    scalars: Mapping[str, str]  # The inputs for the seed and the step, if it draws at random.
    outputs: Mapping[Hashable, str]  # By the place of each in an `Outcome`.


class Passes:
    def __init__(self, sessions: Sessions, notify: Callable[[str], None]) -> None:
        self._sessions, self._notify = sessions, notify

    def run(
        self, mode: Mode, batch: Batch, weights: Mapping[str, Buffer], seed: int, step: int
    ) -> Outcome:
        """Dropout draws as it would in a whole step of that `seed` and number."""
        key = mode, batch.plan.key
        opened: _Pass = self._sessions.get(key) or self._open(key, mode, batch.plan)
        recorded, numbers = opened.recorded, {"seed": seed, "step": step}
        feeds = {name: np.array(numbers[role], np.int64) for role, name in opened.scalars.items()}
        read = {value.name: weights[value.name] for value in recorded.weights}
        data = {v.name: batch.feeds[v.name] for v in recorded.graph_inputs if v.name not in read}
        fetched = opened.program.fetch(read, feeds | data, list(opened.outputs.values()))
        got = dict(zip(opened.outputs, fetched, strict=True))
        checks = [check for _, check in recorded.checks]
        report(checks, [got["check", i] for i in range(len(checks))], self._notify)

        def gradient(term: str, name: str, g: Tensor | Rows) -> np.ndarray | SparseGrad:
            values = got["values", term, name]
            if isinstance(g, Tensor):
                return values
            indices = got["indices", term, name]
            real = slice(None) if g.padding_idx is None else indices != g.padding_idx
            return SparseGrad(indices[real], values[real])

        terms = {
            term: Part(
                float(got["value", term]),
                None if part.count is None else float(got["count", term]),
                {name: gradient(term, name, g) for name, g in gradients.items()},
            )
            for term, (part, gradients) in recorded.terms.items()
        }
        return Outcome(
            float(got["loss"]),
            {name: float(got["loss", name]) for name in recorded.losses},
            terms,
            {name: got["statistic", name] for name in recorded.statistics},
            [got["prediction", i] for i in range(len(recorded.predictions))],
        )

    def _open(self, key: Hashable, mode: Mode, plan: Plan) -> _Pass:
        forward, device = plan.objective.forward, self._sessions.device
        recorder = Recorder(value.name for value in forward.model.graph.input)
        scalars: dict[str, Tensor] = {}

        def random_key() -> Tensor:
            scalars.update({role: recorder.fresh(role, np.int64) for role in ("seed", "step")})
            return step_key(scalars["seed"], scalars["step"])

        recorded = plan.objective.record(
            recorder, mode, random_key=random_key, fused=self._sessions.fused
        )
        wanted = _results(recorded)
        # One value may have several places, and may even be an input.
        outputs = recorder.own(list(wanted.values()))
        inputs = [*recorded.graph_inputs, *(value_info(x, ()) for x in scalars.values())]
        names = {x.name for x in outputs}
        graph = helper.make_graph(
            edges.prune(recorder.nodes, names), mode, inputs,
            [value_info(x, None) for x in outputs],
            value_info=[value for value in recorded.declared if value.name not in names],
        )  # fmt: skip
        model = make_model(graph)
        match_opsets(model, forward.model)
        places = {place: x.name for place, x in zip(wanted, outputs, strict=True)}
        roles = {role: x.name for role, x in scalars.items()}
        return self._sessions.open(
            key, model, lambda s: _Pass(Program(s, device), recorded, roles, places), pool=True
        )


def _results(recorded: Gradients) -> dict[Hashable, Tensor]:
    results: dict[Hashable, Tensor] = {"loss": recorded.loss}
    results |= {("loss", name): x for name, x in recorded.losses.items()}
    results |= {("statistic", name): x for name, x in recorded.statistics.items()}
    results |= {("prediction", i): x for i, x in enumerate(recorded.predictions)}
    results |= {("check", i): flag for i, (flag, _) in enumerate(recorded.checks)}
    for term, (part, gradients) in recorded.terms.items():
        results["value", term] = part.value
        if part.count is not None:
            results["count", term] = part.count
        for name, g in gradients.items():
            results["values", term, name] = g if isinstance(g, Tensor) else g.values
            if isinstance(g, Rows):
                results["indices", term, name] = g.indices
    return results
