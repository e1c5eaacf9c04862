"""What every optimizer shares: buffers, rates, sessions, and the all-or-nothing run."""

from __future__ import annotations

import logging
import math
import threading
from collections import OrderedDict
from collections.abc import Callable, Collection, Hashable, Mapping
from dataclasses import dataclass, field, replace
from types import MappingProxyType
from typing import Any

import onnx

from ort_optim import arguments
from ort_optim.checkpoint import files as checkpoint
from ort_optim.checkpoint.contents import Contents, Progress
from ort_optim.devices import ort
from ort_optim.devices.base import Device
from ort_optim.devices.buffers import Buffer
from ort_optim.graph.checks import StepOptions
from ort_optim.graph.contract import STATUS_BASE, Cause, read_contract
from ort_optim.graph.groups import Rules, assign_groups
from ort_optim.kernels import OPERATORS
from ort_optim.rules import Rate
from ort_optim.runtime import faults
from ort_optim.runtime.gradients import IndexedGradient
from ort_optim.runtime.program import Program
from ort_optim.runtime.rates import Rates
from ort_optim.runtime.scalars import Scalars
from ort_optim.runtime.selection import choose_library, open_device
from ort_optim.runtime.tensors import Arrays, Extents, adopt_weights, create_state

SESSIONS_KEPT = 16

_log = logging.getLogger("ort_optim")


@dataclass
class BoundStep:
    """A step's session, with everything bound but its data."""

    program: Program
    contract: dict[str, Any]
    gradient_inputs: dict[str, dict[str, str]]  # By parameter, then by role.
    value_inputs: dict[str, str]  # By parameter, for the role "values".
    thread: threading.local = field(default_factory=threading.local)


class Stepper:
    """The base of `Optimizer` and `Trainer`, which differ in where gradients come from."""

    _trace_prefix: str | None = None  # Where ORT writes a trace of each session, if anywhere.

    def __init__(
        self,
        params: Mapping[str, Any],
        rules: Rules,
        *,
        device: str | Device = "cpu",
        kernels: str = "auto",
        threads: int | None = None,
        nonfinite: str = "raise",
        clip_norm: float | None = None,
        clip_value: float | None = None,
        loss_scale: float | None = None,
        seed: int = 0,
        cuda_graph: bool = False,
        state: Mapping[str, Mapping[str, Any]] | None = None,
    ) -> None:
        self._lock = threading.RLock()
        self._options = StepOptions(nonfinite, clip_norm, clip_value)
        self._threads = (
            None if threads is None else arguments.integer("threads", threads, at_least=1)
        )
        self._seed = arguments.integer("seed", seed, at_most=2**32 - 1)
        self._capture = arguments.flag("cuda_graph", cuda_graph)
        self._device = device if isinstance(device, Device) else open_device(device)
        if self._capture and self._device.kind != "cuda":
            raise ValueError(f"cuda_graph=True needs device='cuda', got {device!r}")

        self._weights = adopt_weights(params, self._device)
        self._shapes = {name: weights.shape for name, weights in self._weights.items()}
        self._groups = assign_groups(self._shapes, rules)
        self._library = choose_library(kernels, self._device, self._groups)
        self._state = create_state(self._weights, self._groups, self._device, state or {})
        state_buffers = {
            f"state {slot} of {name}": buffer
            for name, slots in self._state.items()
            for slot, buffer in slots.items()
        }
        self._extents = Extents(self._weights | state_buffers)
        self._written = [*self._weights.values(), *state_buffers.values()]
        self._rates = Rates(self._groups)
        self._scalars = Scalars(self._device, len(self._groups))
        self._steps: OrderedDict[Hashable, BoundStep] = OrderedDict()
        self._step_count = self._skipped_steps = 0
        self._loss_scale = 1.0
        if loss_scale is not None:
            self.loss_scale = loss_scale

    @property
    def params(self) -> Arrays:
        """The weights by name. Assigning to a name copies into the array that is there."""
        return Arrays("params", self._weights, self._device, self._lock)

    @property
    def state(self) -> Mapping[str, Arrays]:
        """Each parameter's state by name, as in `state["items"]["sum"]`; assignable likewise."""
        return MappingProxyType(
            {
                name: Arrays(f"state[{name!r}]", slots, self._device, self._lock)
                for name, slots in self._state.items()
            }
        )

    @property
    def step_count(self) -> int:
        """The number of steps applied."""
        return self._step_count

    @step_count.setter
    def step_count(self, count: int) -> None:
        with self._lock:
            self._step_count = arguments.integer("step_count", count)

    @property
    def skipped_steps(self) -> int:
        """The number of steps that `nonfinite="skip"` has left out."""
        return self._skipped_steps

    @property
    def loss_scale(self) -> float:
        """What gradients are divided by before they are checked, clipped and applied."""
        return self._loss_scale

    @loss_scale.setter
    def loss_scale(self, scale: float) -> None:
        scale = arguments.number("loss_scale", scale, positive=True)
        if 1 / scale > arguments.FLOAT32_MAX:
            raise ValueError(f"loss_scale must have a reciprocal finite in float32, got {scale}")
        with self._lock:
            if not self._options.loss_scale:
                self._options = replace(self._options, loss_scale=True)
                self._steps.clear()
            self._loss_scale = scale

    @property
    def kernels(self) -> str:
        """`"fused"` or `"portable"`: what runs the steps."""
        return "portable" if self._library is None else "fused"

    @property
    def device(self) -> str:
        return str(self._device)

    def get_learning_rate(self, group: str | None = None) -> float:
        """The rate of the next step: of the group with that pattern, or that all groups share."""
        with self._lock:
            return self._rates.get(self._step_count, group)

    def set_learning_rate(self, learning_rate: Rate, group: str | None = None) -> None:
        """Replace the rate or schedule of one group, or of all, from the next step on."""
        with self._lock:
            self._rates.set(learning_rate, group)

    def save(self, path: checkpoint.FilePath) -> None:
        """Write the whole run to one safetensors file. A crash leaves the old file or the new."""
        with self._lock:
            self._device.wait_for(self._written)
            checkpoint.save(path, self._contents())

    def load(self, path: checkpoint.FilePath, *, grow: bool = False) -> None:
        """Resume a saved run in place. A file that is damaged or does not fit changes nothing.

        With `grow=True` a parameter may have more rows than were saved; those stay as they are.
        """
        with self._lock:
            self._device.wait_for(self._written)
            saved = checkpoint.load(path, self._contents(), grow)
            self._step_count, self._skipped_steps = saved.step_count, saved.skipped_steps
            self._seed, self._rates.current = saved.seed, list(saved.rates)
            if saved.loss_scale is not None:
                self.loss_scale = saved.loss_scale

    def _contents(self) -> Contents:
        progress = Progress(
            step_count=self._step_count,
            skipped_steps=self._skipped_steps,
            seed=self._seed,
            loss_scale=self._loss_scale if self._options.loss_scale else None,
            rates=self._rates.current,
        )
        return Contents(self._weights, self._state, self._groups, self._options, progress)

    def _open(self, model: onnx.ModelProto, capture: bool = False) -> Program:
        path = None if self._library is None else self._library.path
        try:
            with self._device.active():
                provider = self._device.provider(capture)
                session = ort.open_session(model, provider, path, self._threads, self._trace_prefix)
        except Exception as error:  # ORT's errors share no other base.
            if capture and "capture" in str(error):
                raise ValueError(f"cuda_graph=True cannot capture this step: {error}") from error
            raise
        return Program(session, self._device, self._extents.overlap, capture)

    def _bound(
        self, key: Hashable, build: Callable[[Collection[str]], onnx.ModelProto]
    ) -> BoundStep:
        """The session for `key`. `build` gets the names of the operators that have kernels."""
        bound = self._steps.get(key)
        if bound is not None:
            self._steps.move_to_end(key)
            return bound
        model = build(() if self._library is None else OPERATORS)
        contract = read_contract(model)
        program = self._open(model, self._capture)
        for role, name in contract["inputs"].items():
            program.bind_input(name, self._scalars[role])
        for index, group in enumerate(contract["groups"]):
            for role, name in group["inputs"].items():
                program.bind_input(name, self._scalars[f"{role}.{index}"])
        program.bind_output(contract["status"], self._scalars["status"])
        for entry in contract["parameters"]:
            pairs = [(entry["weights"], self._weights[entry["name"]])]
            pairs += [(entry["state"][k], b) for k, b in self._state[entry["name"]].items()]
            for names, buffer in pairs:
                program.bind_input(names["input"], buffer)
                program.bind_output(names["output"], buffer)
        self._bind_more(program, contract)

        inputs = {entry["name"]: entry["gradient"]["inputs"] for entry in contract["parameters"]}
        values = {name: roles["values"] for name, roles in inputs.items() if roles}
        bound = self._steps[key] = BoundStep(program, contract, inputs, values)
        if len(self._steps) > SESSIONS_KEPT:
            self._steps.popitem(last=False)
        return bound

    def _bind_more(self, program: Program, contract: dict[str, Any]) -> None:
        """Bind what a subclass has added to the graph."""

    def _run(
        self, bound: BoundStep, gradients: Mapping[str, IndexedGradient]
    ) -> tuple[bool, float]:
        """Run a step whose data is fed, under the lock. Returns (applied, loss)."""
        program, scalars = bound.program, self._scalars
        try:
            rates = self._rates.at(self._step_count)
            if self._device.kind == "cpu":
                self._launch(program, rates)
            else:
                with self._device.active():
                    self._device.wait_for(self._written)
                    if self._capture and not hasattr(bound.thread, "captured"):
                        # ORT captures once a thread, by running the graph several times.
                        # Step 0 is refused by the gate, so those runs change nothing.
                        scalars.send(0, self._seed, self._loss_scale, rates)
                        program.run()
                        bound.thread.captured = True
                    self._launch(program, rates)
        finally:
            program.release()
        status, loss = scalars.receive()
        if not status:
            self._step_count += 1
            return True, loss
        index, cause = status // STATUS_BASE, Cause(status % STATUS_BASE)
        error = self._fault(bound, cause, index, gradients, rates, loss)
        if not (cause.skippable and self._options.nonfinite == "skip"):
            raise error
        self._skipped_steps += 1
        _log.info("step %d skipped: %s", self._step_count + 1, error)
        return False, loss

    def _launch(self, program: Program, rates: list[float]) -> None:
        self._scalars.send(self._step_count + 1, self._seed, self._loss_scale, rates)
        try:
            program.run()
        except KeyboardInterrupt:
            # Python raises this once ORT has returned, so the step may be complete.
            self._step_count += self._scalars.receive()[0] == 0
            raise

    def _fault(
        self,
        bound: BoundStep,
        cause: Cause,
        index: int,
        gradients: Mapping[str, IndexedGradient],
        rates: list[float],
        loss: float,
    ) -> Exception:
        if cause is Cause.RATE:
            pattern = self._groups[index].pattern
            return faults.rate_fault(pattern, self._step_count + 1, rates[2 * index])
        if cause is Cause.NORM:
            return faults.norm_fault()
        if index == len(bound.contract["parameters"]) or (
            cause.skippable and not math.isfinite(loss)
        ):
            return faults.loss_fault()
        name = bound.contract["parameters"][index]["name"]
        buffer: Buffer = self._weights[name]
        return faults.gradient_fault(cause, name, (*buffer.shape, 1)[0], gradients.get(name))
