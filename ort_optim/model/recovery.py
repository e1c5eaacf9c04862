"""From an inference file to a training graph and an evaluation graph, in small passes."""

from __future__ import annotations

import copy
import os
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import onnx
from onnx import helper

from ort_optim import arguments
from ort_optim.ir import edges, nodes
from ort_optim.model import (
    adapters,
    bags,
    joining,
    layers,
    lookups,
    modes,
    notes,
    randomness,
    stability,
    storage,
    writing,
)
from ort_optim.model.axes import feature_axes
from ort_optim.model.body import Bag, Body, Check, Pooling, checks_of
from ort_optim.model.lowering import Infer, lower, opset_of
from ort_optim.model.masks import guard_attention
from ort_optim.model.parameters import is_mask
from ort_optim.model.recognition import recognize_layers
from ort_optim.model.roles import ModelOptions, Roles, decide
from ort_optim.model.sizes import measured_once
from ort_optim.model.text_inputs import BRANCH, Default
from ort_optim.model.widening import widened
from ort_optim.names import listed
from ort_optim.notices import warn
from ort_optim.recorder import IR_VERSION, OPSET, Recorder, make_model

_LARGEST_CONSTANT = 1024  # In elements. A larger one is passed in, as a frozen weight is.


@dataclass(frozen=True, eq=False)
class Training:
    """The model in training mode.

    Attributes:
        graph: Its layers are whole. Its inputs are the evaluation graph's, and `key`.
        key: An int64 scalar from which its random operators draw.
        statistics: For each running statistic that a step moves, its new value and its layers.
        padding: The row that gets no gradient, by the output of the lookup.
        bags: The sums over bags of rows, by their outputs.
        pooled: Each `nn.EmbeddingBag`, by its result.
        outside: The tables that have been cut out, in which row -1 gets no gradient either.
        found_from: For each input that gives rows of those, the inputs that have their ids.
        evaluates: Whether it computes what the evaluation graph does.
        device: The kind that it is for. A GPU has no time for the loops that save memory.
        recompute: Whether the backward pass computes most values again, and does not keep them.
        precision: That of the products.
    """

    graph: onnx.GraphProto
    key: str
    statistics: Mapping[str, tuple[str, frozenset[str]]]
    padding: Mapping[str, int]
    bags: Mapping[str, Bag]
    pooled: Mapping[str, Pooling]
    evaluates: bool
    device: str
    recompute: bool
    precision: str
    outside: frozenset[str] = frozenset()
    found_from: Mapping[str, Sequence[str]] = field(default_factory=dict)

    def layers(self) -> Counter[str]:
        """How many whole layers of each kind were found."""
        return Counter(node.op_type for node in filter(layers.is_layer, self.graph.node))


@dataclass(frozen=True, eq=False)
class Forward:
    """An inference model, ready to differentiate.

    Attributes:
        model: The model in evaluation mode, at opset 18 unless it needs a later one. Its inputs
            are `inputs`, then `weights`.
        inputs: The data inputs.
        weights: The parameters, frozen or not, and any large constants, each in its own memory.
        trainable: The weights that get a gradient if the loss depends on them.
        skeleton: The file's own model in evaluation mode, without its tensors.
        feature_axes: Where each output has its features or classes, if a layer tells.
    """

    model: onnx.ModelProto = field(repr=False)
    inputs: tuple[onnx.ValueInfoProto, ...] = field(repr=False)
    weights: dict[str, np.ndarray] = field(repr=False)
    trainable: tuple[str, ...]
    roles: Roles = field(repr=False)
    training: Training = field(repr=False)
    checks: tuple[Check, ...] = field(repr=False)
    constants: dict[str, np.ndarray] = field(repr=False)
    skeleton: onnx.ModelProto = field(repr=False)
    feature_axes: Mapping[str, int | None] = field(repr=False)

    def with_inputs(
        self, added: Sequence[onnx.ValueInfoProto] = (), computed: Sequence[Default] = ()
    ) -> Forward:
        """The same model with further data inputs, and with some `computed` from the others."""
        model, training = copy.deepcopy(self.model), copy.deepcopy(self.training.graph)
        recorder = Recorder([*nodes.every_name(model.graph), *nodes.every_name(training)])
        for own in computed:
            recorder.node(
                "Identity", [own.record(recorder)], [recorder.tensor(own.name, own.dtype)]
            )
        nodes.name_all(recorder.nodes)
        gone = {own.name for own in computed}
        for graph in (model.graph, training):
            nodes.replace_all(graph, [*recorder.nodes, *graph.node])
            for value in [value for value in graph.input if value.name in gone]:
                graph.input.remove(value)
            graph.input.extend(added)
        inputs = tuple(value for value in (*self.inputs, *added) if value.name not in gone)
        return replace(
            self, model=model, training=replace(self.training, graph=training), inputs=inputs
        )

    def save(
        self,
        path: str | os.PathLike[str],
        weights: Mapping[str, writing.Values] | None = None,
        *,
        external_data: bool | None = None,
        outputs: Sequence[str] | None = None,
    ) -> None:
        """Write the original model in evaluation mode; `weights` replace some of ours.

        By default, the weights go to `<path>.data` only if the model would pass 2 GB.
        With `outputs`, it has only those, and only the nodes, inputs and weights that they need.
        """
        for name, array in (weights or {}).items():
            if name not in self.weights:
                raise ValueError(f"the model has no weight {name!r}")
            own = self.weights[name]
            if (array.shape, array.dtype) != (own.shape, own.dtype):
                raise ValueError(
                    f"{name!r} must be {own.dtype} of shape {own.shape}, "
                    f"got {array.dtype} of shape {array.shape}"
                )
        model, current = copy.deepcopy(self.skeleton), {**self.weights, **(weights or {})}
        write(model, current, self.constants, self.roles.adapters, path, outputs, external_data)


def write(
    model: onnx.ModelProto,
    weights: Mapping[str, writing.Values],
    constants: Mapping[str, np.ndarray],
    merged: Sequence[adapters.Adapter],
    path: str | os.PathLike[str],
    outputs: Sequence[str] | None,
    external_data: bool | None = None,
    part: str | None = None,
) -> None:
    """`Forward.save`, for a model without tensors, which it takes over."""
    weights, constants = dict(weights), dict(constants)
    adapters.merge(model, weights, merged)
    if part is not None:
        joining.keep_part(model, part, weights, constants)
    if outputs is not None or merged:
        names = [value.name for value in model.graph.output]
        if isinstance(outputs, str) or not (outputs is None or len(outputs)):
            raise TypeError(f"outputs must be a list of names, got {outputs!r}")
        kept = [arguments.choice("each of outputs", name, names) for name in outputs or names]
        writing.keep_outputs(model, list(dict.fromkeys(kept)), weights, constants)
    writing.save(model, weights, constants, path, external_data)


def recover(
    source: storage.Source,
    model_options: ModelOptions,
    differentiable: Collection[str],
    *,
    loadable: bool = False,
    seed: int = 0,
    lazily: bool = False,
    infer: Infer | None = None,
    device: str = "cpu",
    whole_sequences: bool = False,
) -> Forward:
    """`differentiable` holds the operators that need no definition.

    With `loadable`, whatever a checkpoint may hold is among the weights, however small.
    Adapters start from `seed`. Loaded `lazily`, large weights are read-only maps of their files.
    `infer` tells the types that neither ONNX nor the file does. For the `device` "cuda", a model
    checks its own indices. For `whole_sequences`, a merged decoder keeps only its branch without a
    cache.
    """
    skeleton, arrays = storage.load(source, lazily)
    roles, graph = decide(skeleton, arrays, model_options, seed), skeleton.graph
    _refuse_fitted_attributes(graph, roles)
    modes.restore(skeleton, arrays, model_options.batch_norm)
    passed = set(arrays) - set(roles.constants) | (roles.once_trained if loadable else set())
    passed |= {adapter.weight for adapter in roles.adapters if adapter.mergeable}
    passed -= {name for name in roles.frozen if arrays[name].dtype not in storage.FLOATS}
    for node in modes.normalizations(graph.node):
        if loadable or modes.uses_batch(node, model_options.batch_norm, arrays):
            passed.update(node.input[3:])
    weights = {n: a for n, a in arrays.items() if n in passed or a.size > _LARGEST_CONSTANT}
    constants = {name: array for name, array in arrays.items() if name not in weights}
    stored = {*arrays, *(tensor.name for tensor in graph.initializer)}
    data = tuple(_interface(value) for value in graph.input if value.name not in stored)
    inputs = [*data, *(storage.declare(*item) for item in weights.items())]
    tensors = [*graph.initializer, *(storage.to_proto(*item) for item in constants.items())]
    outputs, data_names = [value.name for value in graph.output], {value.name for value in data}

    kept_operators, never = {*differentiable, *randomness.RANDOM}, [BRANCH] * whole_sequences
    body = lower(skeleton, inputs, tensors, kept_operators, infer, never)
    body.padding.update(notes.padding_rows(graph))
    body.parameters = weights.keys() - roles.constants.keys()
    body.masks = {
        n
        for n in roles.constants
        if n in weights and weights[n].dtype.kind == "f" and is_mask(weights[n])
    }
    rewritten = bags.recover_bags(body, weights)
    lookups.gather_first(body, weights)
    stability.stable_logarithms(body)
    stability.keep_layout_of_resizes(body)
    guard_attention(body, data_names, graph, opset_of(skeleton.opset_import))
    body.recorder.nodes = body.pruned(outputs)
    if model_options.negative_ids == "raise":
        lookups.check_ids(body, weights, data_names, notes.indexings(graph))
    if device == "cuda":
        lookups.check_bounds(body, data_names)
    served = body.pruned(outputs, modes.for_evaluation(body.recorder.nodes))
    evaluation = _model(skeleton, body, served, inputs)
    if not notes.Notes(skeleton).is_ours:
        _warn_of_randomness(evaluation.graph.node)

    axes = feature_axes(body, served, weights)
    body.recorder.nodes = modes.switched(body.recorder.nodes, training=True)
    for node in body.recorder.nodes if modes.has_switches(graph) else ():
        body.learn(node)  # What was known of a switch's value was evaluation's.
    key = body.recorder.claim("random_key")
    inputs.append(helper.make_tensor_value_info(key, onnx.TensorProto.INT64, []))
    body.shapes.declare(inputs[-1:])
    randomness.seed_random_operators(body, key, notes.attention_dropouts(graph))
    unbiased = skeleton.producer_name == "pytorch"
    statistics = modes.use_batch_statistics(
        body, model_options.batch_norm, weights, unbiased, outputs
    )
    moved = [new for new, _ in statistics.values()]
    recognize_layers(body)
    kept = body.pruned([*outputs, *moved])
    results = [*outputs, *moved, *(check.flag for check in checks_of(body.checks, kept))]
    kept = measured_once(body, kept, results, {value.name for value in inputs})
    trained = _model(skeleton, body, kept, inputs, moved)
    draws = any(key in edges.reads(node) for node in kept)
    training = Training(
        trained.graph, key, statistics, body.padding, body.bags, body.pooled,
        evaluates=not (draws or modes.has_switches(graph) or modes.normalizations(served)),
        device=device, recompute=model_options.recompute,
        precision=model_options.precision,
    )  # fmt: skip

    if rewritten or any(node.op_type == "Erfc" for node in graph.node):
        _adopt(skeleton, evaluation, stored)
    for owner in (graph, *skeleton.functions):
        modes.set_evaluation(owner)
    checks = tuple(body.checks)
    return Forward(
        evaluation, data, weights, roles.trained, roles, training, checks, constants, skeleton,
        {name: axes.get(name) for name in outputs},
    )  # fmt: skip


def _refuse_fitted_attributes(graph: onnx.GraphProto, roles: Roles) -> None:
    for node in graph.node if not (roles.trained or roles.frozen) else ():
        if node.domain == "ai.onnx.ml" and node.op_type.startswith(("Linear", "SVM", "Tree")):
            raise ValueError(
                f"nothing to train: {nodes.describe(node)} keeps its weights in attributes, "
                "and only initializers train. Write a linear model as MatMul and Add, with its "
                "coefficients as initializers"
            )


def _model(
    skeleton: onnx.ModelProto,
    body: Body,
    kept: Sequence[onnx.NodeProto],
    inputs: Sequence[onnx.ValueInfoProto],
    statistics: Sequence[str] = (),
) -> onnx.ModelProto:
    """Of the file's own annotations, it keeps the ranks that inference could not do without."""
    graph, shapes = skeleton.graph, body.shapes
    kept, retyped = widened(body, kept, {*statistics, *(value.name for value in graph.output)})
    outputs = [
        _interface(value) if value.type.HasField("tensor_type") else shapes.described(value.name)
        for value in graph.output
    ]
    made = {name for node in kept for name in node.output} - {value.name for value in outputs}
    hints = [shapes.described(name) for name in dict.fromkeys(shapes.hinted) if name in made]
    for hint in (hint for hint in hints if hint.name in retyped):
        hint.type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    model = make_model(
        helper.make_graph(kept, graph.name or "forward", inputs, outputs, value_info=hints)
    )
    nodes.name_all(model.graph.node)
    del model.opset_import[1:]
    local = {"", "ai.onnx"} | {function.domain for function in skeleton.functions}
    local -= {node.domain for node in kept if node.domain}
    model.opset_import.extend(item for item in skeleton.opset_import if item.domain not in local)
    if shapes.opset > OPSET:
        model.opset_import[0].version = shapes.opset
        model.ir_version = max(IR_VERSION, helper.find_min_ir_version_for(model.opset_import[:1]))
    return model


def _adopt(skeleton: onnx.ModelProto, evaluation: onnx.ModelProto, stored: Collection[str]) -> None:
    """Export our nodes in place of the file's, which crash ORT or give other numbers."""
    graph = skeleton.graph
    kept = edges.prune(evaluation.graph.node, [value.name for value in graph.output], stored)
    annotated = [value for value in graph.value_info if value.name in stored]
    del graph.node[:], graph.value_info[:], graph.output[:]
    del skeleton.opset_import[:], skeleton.functions[:]
    graph.node.extend(kept)
    graph.value_info.extend(annotated)
    graph.output.extend(evaluation.graph.output)
    skeleton.opset_import.extend(evaluation.opset_import)
    skeleton.ir_version = max(skeleton.ir_version, evaluation.ir_version)


def _warn_of_randomness(body: Iterable[onnx.NodeProto]) -> None:
    if random := [node.name for node in body if node.op_type in randomness.RANDOM]:
        warn(
            f"the random nodes {listed(random, 4)} are no Dropout, so they stay on in predict and "
            "export. If they are meant for training alone, use ort_optim.torch.export"
        )


def _interface(value: onnx.ValueInfoProto) -> onnx.ValueInfoProto:
    return helper.make_value_info(value.name, value.type)
