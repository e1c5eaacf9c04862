"""Graphs whose inputs and outputs have keys, under which a host holds their values.

params/NAME, buffers/NAME   trained weights, and all others
state/SLOT/NAME             a rule's state
data/NAME                   an input of the model, a target or a sample weight
step, seed, batches, loss_scale, scaler, learning_rate/N, momentum/N
pending/...                 gradients on their way to a step; see `accumulation.py`
status, loss, losses, prediction
"""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx
from numpy.typing import DTypeLike
from onnx import helper

from ort_optim.checkpoint.contents import buffer_key, state_key, weights_key
from ort_optim.graph.contract import read_contract
from ort_optim.graph.functions import Functions
from ort_optim.ir import edges, nodes
from ort_optim.model.body import Check
from ort_optim.model.recovery import Forward
from ort_optim.program.faults import Faults
from ort_optim.recorder import Recorder, Shape, Tensor, make_model, value_info


@dataclass
class KeyedGraph:
    """A model to run. `inputs` and `outputs` give a key for each of its names.

    `terms` names the terms of the loss whose pending gradients it gives. `lent` has the
    gradients that are no inputs, as `step_operator.lent` lists them. With `tf32`, a GPU's
    float32 products may round their operands to that type.
    """

    model: onnx.ModelProto
    inputs: dict[str, str]
    outputs: dict[str, str]
    faults: Faults = field(default_factory=Faults)
    terms: tuple[str, ...] = ()
    lent: Sequence[tuple[str, str]] = ()
    tf32: bool = False


def data_key(name: str) -> str:
    return f"data/{name}"


def tensor_key(name: str, trained: Container[str], slot: str | None = None) -> str:
    """The key of some weights, or of a slot of their state."""
    if slot is not None:
        return state_key(name, slot)
    return weights_key(name) if name in trained else buffer_key(name)


def keyed_step(
    model: onnx.ModelProto, keys: Mapping[str, str] | None = None, checks: Sequence[Check] = ()
) -> KeyedGraph:
    """A graph that updates weights. `keys` are for the names that its contract leaves out."""
    contract, keys = read_contract(model), dict(keys or {})
    keys |= {name: role for role, name in contract["inputs"].items()}
    keys |= {contract["status"]: "status", contract.get("scaler", ""): "scaler"}
    for number, group in enumerate(contract["groups"]):
        keys |= {name: f"{role}/{number}" for role, name in group["inputs"].items()}
    lent = contract.get("lent", {"input": "", "arrays": []})
    keys[lent["input"]] = "ticket"
    training = contract.get("training", {})
    written = [(buffer_key(own["input"]), own) for own in training.get("statistics", ())]
    for entry in contract["parameters"]:
        name, roles = entry["name"], entry["gradient"]["inputs"]
        keys |= {given: f"gradient/{role}/{name}" for role, given in roles.items()}
        written.append((weights_key(name), entry["weights"]))
        written += [(state_key(name, slot), own) for slot, own in entry["state"].items()]
    keys |= {own[side]: key for key, own in written for side in ("input", "output")}
    parameters = [entry["name"] for entry in contract["parameters"]]
    return KeyedGraph(
        model,
        {value.name: keys[value.name] for value in model.graph.input},
        {value.name: keys[value.name] for value in model.graph.output},
        Faults(parameters, [group["pattern"] for group in contract["groups"]], checks),
        lent=[(name, role) for name, role in lent["arrays"]],
    )


class GraphBuilder:
    """Builds a graph that changes nothing. It gets just the nodes and inputs that it needs.

    Its nodes may read the inputs of `forward`, among whose weights the `trained` ones are.
    """

    def __init__(
        self,
        forward: Forward | None = None,
        trained: Container[str] = (),
        fused: Container[str] = (),
    ) -> None:
        self._forward, self._trained = forward, trained
        self.recorder, self.functions = Recorder(), Functions(fused)
        self.declared: list[onnx.ValueInfoProto] = []  # ORT cannot infer what a kernel makes.
        self._inputs: dict[str, tuple[str, onnx.ValueInfoProto]] = {}
        self._outputs: dict[str, tuple[Tensor, onnx.TypeProto | None]] = {}
        self.may_read(forward.model.graph.input if forward else ())

    def may_read(self, inputs: Sequence[onnx.ValueInfoProto]) -> None:
        """Offer weights of the model, and values of a batch."""
        weights = self._forward.weights if self._forward else ()
        for value in inputs:
            name = self.recorder.tensor(value.name, np.float32).name
            key = tensor_key(name, self._trained) if name in weights else data_key(name)
            self._inputs[name] = key, value

    def include_model(self) -> None:
        """Begin with the model's own nodes, in evaluation mode."""
        assert self._forward
        graph = self._forward.model.graph
        self.recorder = Recorder(nodes.every_name(graph))
        self.recorder.nodes.extend(graph.node)

    def input(self, key: str, dtype: DTypeLike, shape: Shape | None = ()) -> Tensor:
        tensor = self.recorder.fresh(key, dtype)
        self._inputs[tensor.name] = key, value_info(tensor, shape)
        return tensor

    def output(self, key: str, tensor: Tensor, kind: onnx.TypeProto | None = None) -> None:
        """`kind` is for a value that is no tensor of numbers."""
        self._outputs[key] = tensor, kind

    def forget_outputs(self) -> None:
        self._outputs.clear()

    def finish(
        self,
        checks: Sequence[tuple[Tensor, Check]] = (),
        parameters: Sequence[str] = (),
        status: Tensor | None = None,
    ) -> KeyedGraph:
        """The status is that of the first check whose flag is true, or else `status`."""
        faults = Faults(parameters, (), [check for _, check in checks])
        for index, (flag, _) in reversed([*enumerate(checks)]):
            later = np.int64(0) if status is None else status
            status = flag.where(np.int64(faults.check_status(index)), later)
        if status is not None:
            self.output("status", status)
        tensors = self.recorder.own([tensor for tensor, _ in self._outputs.values()])
        keys = dict(zip((tensor.name for tensor in tensors), self._outputs, strict=True))
        outputs = [
            helper.make_value_info(tensor.name, kind) if kind else value_info(tensor, None)
            for tensor, (_, kind) in zip(tensors, self._outputs.values(), strict=True)
        ]
        body = edges.prune(self.recorder.nodes, keys)
        read = {name for node in body for name in edges.reads(node)}
        inputs = {name: entry for name, entry in self._inputs.items() if name in read}
        graph = helper.make_graph(
            body, "program", [value for _, value in inputs.values()], outputs,
            value_info=[value for value in self.declared if value.name not in keys],
        )  # fmt: skip
        nodes.name_all(graph.node)
        model = make_model(graph, self.functions.protos)
        if self._forward:
            match_opsets(model, self._forward.model)
        given = {name: key for name, (key, _) in inputs.items()}
        tf32 = self._forward is not None and self._forward.training.precision != "float32"
        return KeyedGraph(model, given, keys, faults, tf32=tf32)


def match_opsets(step: onnx.ModelProto, forward: onnx.ModelProto) -> None:
    """The model may use operators of other domains, or need a later opset than ours."""
    versions = {opset.domain: opset.version for opset in forward.opset_import}
    for imports in (step.opset_import, *(function.opset_import for function in step.functions)):
        for opset in imports:
            opset.version = versions.get(opset.domain, opset.version)
    step.ir_version = forward.ir_version
