"""Export a module for training. PyTorch's own defaults optimize it for inference."""

from __future__ import annotations

import inspect
import json
import logging
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

import onnx
from onnx import helper

from ort_optim.ir import edges, nodes
from ort_optim.ir.recorder import Recorder
from ort_optim.model import modes, notes

try:
    import torch
    from torch.nn.attention import SDPBackend, sdpa_kernel
    from torch.utils._pytree import tree_map
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "ort_optim.torch needs PyTorch: pip install torch", name=error.name
    ) from None


def export(
    module: torch.nn.Module,
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    **options: Any,
) -> onnx.ModelProto:
    """The module as a model that `Trainer` trains as PyTorch would. It is left as it is.

    Parameters keep their names, ties and `requires_grad`; buffers stay buffers; each layer keeps
    its mode and its `padding_idx`. Inputs are named as in `forward`. Their first axis is free, and
    so are the others of integer and boolean inputs, wherever the module allows.

    Args:
        args: Example inputs: a tensor, a tuple of them, or a mapping from the names in `forward`.
        kwargs: Further example inputs, by name.
        options: Those of `torch.onnx.export`, such as `dynamic_shapes` or `output_names`.
    """
    if not find_spec("onnxscript"):
        raise ModuleNotFoundError(
            "PyTorch's exporter needs ONNX Script: pip install onnxscript", name="onnxscript"
        )
    if not isinstance(module, torch.nn.Module):
        raise TypeError(f"module must be a torch.nn.Module, got {type(module).__name__}")
    if isinstance(args, Mapping) and kwargs is None and _names_arguments(module, args):
        args, kwargs = (), args
    args, named = args if isinstance(args, tuple) else (args,), dict(kwargs or {})
    for name, layer in module.named_modules():
        if (
            layer.training
            and getattr(layer, "track_running_stats", False)
            and layer.momentum is None
        ):
            raise ValueError(f"{name!r} has momentum=None, which ONNX cannot say; give it a number")
        if getattr(layer, "max_norm", None) or getattr(layer, "scale_grad_by_freq", False):
            raise ValueError(
                f"{name!r} has max_norm or scale_grad_by_freq, which ONNX cannot say; "
                "RowwiseAdagrad has a max_norm of its own"
            )

    def attempt(lengths: bool) -> onnx.ModelProto:
        shapes = torch.export.ShapesCollection()  # type: ignore[no-untyped-call]
        tree_map(lambda x: _free_axes(shapes, x, lengths), (args, named))
        free = {"dynamic_shapes": shapes.dynamic_shapes(module, args, named)}  # type: ignore[no-untyped-call]
        chosen: dict[str, Any] = (
            free | options | {"dynamo": True, "optimize": False, "verbose": False}
        )
        program = torch.onnx.export(module, args, kwargs=named, **chosen)
        assert program is not None
        return program.model_proto

    # One tensor may be given twice, as ids and as labels, and must still be two inputs.
    args, named = tree_map(
        lambda x: x.detach().clone() if torch.is_tensor(x) else x, (args, kwargs)
    )
    with _quietly(), _restoring(module):
        try:
            model = attempt(lengths=True)
        except torch.onnx.OnnxExporterError:
            # The strides of PyTorch's fused attention can make its exporter fail, too.
            with sdpa_kernel(SDPBackend.MATH):
                try:
                    model = attempt(lengths=True)
                except torch.onnx.OnnxExporterError:
                    model = attempt(lengths=False)
    _tie(model, module)
    _restore_modes(model.graph)
    frozen = [name for name, parameter in module.named_parameters() if not parameter.requires_grad]
    model.metadata_props.add(key=notes.FROZEN_KEY, value=json.dumps(frozen))
    return model


def _names_arguments(module: torch.nn.Module, given: Mapping[str, Any]) -> bool:
    return not inspect.signature(module.forward).parameters.keys().isdisjoint(given)


def _free_axes(shapes: Any, x: Any, lengths: bool) -> None:
    if torch.is_tensor(x) and x.ndim:
        axes = range(x.ndim if lengths and not x.is_floating_point() else 1)
        shapes[x] = dict.fromkeys(axes, torch.export.Dim.AUTO)


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporter warns of training mode, and of its own internals."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logger.setLevel(level)


@contextmanager
def _restoring(module: torch.nn.Module) -> Iterator[None]:
    """Tracing may leave its fake tensors in plain attributes, as in a recurrent layer's."""
    saved = [(layer, dict(vars(layer))) for layer in module.modules()]
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        for layer, attributes in saved:
            vars(layer).clear()
            vars(layer).update(attributes)


def _tie(model: onnx.ModelProto, module: torch.nn.Module) -> None:
    """Give a tensor with several names the first, as `named_parameters` does."""
    first: dict[int, str] = {}
    named = [
        *module.named_parameters(remove_duplicate=False),
        *module.named_buffers(remove_duplicate=False),
    ]
    aliases = {name: first.setdefault(id(tensor), name) for name, tensor in named}
    graph = model.graph
    for values in (graph.initializer, graph.value_info):
        seen = set()
        for index in reversed(range(len(values))):
            name = values[index].name = aliases.get(values[index].name, values[index].name)
            if name in seen:
                del values[index]
            seen.add(name)

    def rename(owner: onnx.GraphProto) -> None:
        for node in owner.node:
            node.input[:] = [aliases.get(name, name) for name in node.input]
            for inner in edges.subgraphs(node):
                rename(inner)

    rename(graph)
    notes.keep_parameters(graph, {tensor.name for tensor in graph.initializer})


def _restore_modes(graph: onnx.GraphProto) -> None:
    """The exporter writes every batch normalization in evaluation mode."""
    names = Recorder(nodes.every_name(graph))
    stored = {tensor.name for tensor in graph.initializer}
    for node in modes.normalizations(graph.node):
        if notes.used_batch_statistics(node) and node.input[3] in stored:
            kept = [item for item in node.attribute if item.name != "training_mode"]
            changed = onnx.NodeProto(attribute=[*kept, helper.make_attribute("training_mode", 1)])
            node.ClearField("attribute")
            node.attribute.extend(changed.attribute)
            node.output[1:] = [names.claim(f"{name}.next") for name in node.input[3:]]
