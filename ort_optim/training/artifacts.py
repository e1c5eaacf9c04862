"""Write the files of an ORT training session, with our rules as its optimizer model."""

from __future__ import annotations

import importlib
import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import onnx

from ort_optim import arguments
from ort_optim.devices.ort import onnxruntime
from ort_optim.graph.groups import Rules, listed
from ort_optim.model.storage import Source
from ort_optim.training.base_model import loadable, read_base_model
from ort_optim.training.on_device import optimizer_model, tagging_model
from ort_optim.training.package import training_module
from ort_optim.training.packing import pack

FilePath: TypeAlias = "str | os.PathLike[str]"

_LOSSES = {
    "mse": "MSELoss",
    "cross_entropy": "CrossEntropyLoss",
    "bce_with_logits": "BCEWithLogitsLoss",
}


def generate_artifacts(
    model: Source,
    requires_grad: Iterable[str] | None = None,
    frozen_params: Iterable[str] | None = None,
    loss: Any = None,
    optimizer: Rules | None = None,
    artifact_directory: FilePath | None = None,
    prefix: str = "",
    ort_format: bool = False,
    custom_op_library: FilePath | None = None,
    additional_output_names: Sequence[str] | None = None,
    nominal_checkpoint: bool = False,
    loss_input_names: Sequence[str] | None = None,
    *,
    nonfinite: str = "raise",
) -> None:
    """Write `training_model.onnx`, `eval_model.onnx`, `optimizer_model.onnx` and `checkpoint`.

    Stands in for `onnxruntime.training.artifacts.generate_artifacts`. No file is replaced until
    all are made. The arguments not listed here are ORT's.

    Args:
        requires_grad: Names or globs of the initializers to train; by default, every parameter
            that is not in `frozen_params`.
        loss: ORT's `LossType` or block, `"mse"`, `"cross_entropy"` or `"bce_with_logits"`; None
            if the model's first output is the loss.
        optimizer: A rule, or rules by name pattern, for ORT's stock `Optimizer` to run. Its one
            learning rate is the first group's, and the other groups keep their ratios to that.
            ORT's `OptimType` is accepted too. None writes no optimizer model.
        nonfinite: `"raise"` or `"skip"`: what a step does whose result would not be finite.
    """
    ort_artifacts, block = training_module("artifacts"), training_module("onnxblock").Block
    arguments.choice("nonfinite", nonfinite, ("raise", "skip"))
    if not isinstance(loss, ort_artifacts.LossType | block | None):
        loss = ort_artifacts.LossType[_LOSSES[arguments.choice("loss", loss, list(_LOSSES))]]
    base = read_base_model(model, requires_grad, frozen_params)
    packing = None
    if optimizer is not None and not isinstance(optimizer, ort_artifacts.OptimType | block):
        packing = pack(base.trainable, optimizer)
        if packing.tags and nominal_checkpoint:
            raise ValueError(
                f"{listed(list(packing.tags))} share shapes but not rules, so they need tags, "
                "which a nominal checkpoint cannot hold. Give each shape one rule and one rate"
            )
    library = None if custom_op_library is None else Path(custom_op_library).resolve()

    with _staged(Path(artifact_directory or ".").resolve()):
        ort_artifacts.generate_artifacts(
            base.proto,
            requires_grad=list(base.trainable),
            frozen_params=base.frozen,
            loss=loss,
            optimizer=None if packing else optimizer,
            prefix=prefix,
            custom_op_library=library,
            additional_output_names=list(additional_output_names or ()),
            nominal_checkpoint=nominal_checkpoint,
            loss_input_names=loss_input_names,
        )
        optimizer_path = f"{prefix}optimizer_model.onnx"
        if packing is not None:
            onnx.save(optimizer_model(packing, nonfinite), optimizer_path)
            if packing.tags:
                _write_tags(prefix, packing.tags, library)
        elif optimizer is not None:
            onnx.save(loadable(onnx.load(optimizer_path)), optimizer_path)
        if ort_format:
            _convert_to_ort_format(library)


@contextmanager
def _staged(directory: Path) -> Iterator[None]:
    """Work in an empty folder, and on success move its files into `directory`.

    It becomes the working directory because ORT's generator deletes any `temp.onnx` there.
    """
    directory.mkdir(parents=True, exist_ok=True)
    previous = Path.cwd()
    with tempfile.TemporaryDirectory(dir=directory) as folder:
        os.chdir(folder)
        try:
            yield
        finally:
            os.chdir(previous)
        for file in Path(folder).iterdir():
            file.replace(directory / file.name)


def _write_tags(prefix: str, tags: Mapping[str, int], library: Path | None) -> None:
    """Add optimizer state to the checkpoint: zeros, but for the tags.

    Only a step can write the moments, so the weights carry the tags in and are then put back.
    """
    api = training_module("api")
    options = onnxruntime().SessionOptions()
    if library is not None:
        options.register_custom_ops_library(str(library))
    state = api.CheckpointState.load_checkpoint(f"{prefix}checkpoint")
    module = api.Module(f"{prefix}training_model.onnx", state, session_options=options)
    weights = {name: p.data.copy() for name, p in state.parameters if p.requires_grad}
    for name, array in weights.items():
        carrier = np.zeros_like(array)
        carrier.flat[-1] = tags.get(name, 0)
        state.parameters[name] = carrier

    path = Path("tagging.onnx")
    onnx.save(tagging_model(), path)
    tagger = api.Optimizer(path, module)  # `state` points into it, so it outlives the save.
    tagger.step()
    path.unlink()
    for name, array in weights.items():
        state.parameters[name] = array
    api.CheckpointState.save_checkpoint(state, f"{prefix}checkpoint", include_optimizer_state=True)


def _convert_to_ort_format(library: Path | None) -> None:
    converter = importlib.import_module("onnxruntime.tools.convert_onnx_models_to_ort")
    for path in sorted(Path.cwd().glob("*.onnx")):
        converter.convert_onnx_models_to_ort(
            path,
            optimization_styles=[converter.OptimizationStyle.Fixed],
            custom_op_library_path=library,
        )
