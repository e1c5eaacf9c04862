"""What `export` can write: one function for each `--target`. Each returns the files written."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields
from functools import cached_property
from pathlib import Path
from typing import Any

import onnx

from ort_optim import arguments
from ort_optim.atomic import replacing
from ort_optim.autodiff.criteria import Loss
from ort_optim.autodiff.forward import prepared
from ort_optim.bundle.train_step import export_train_step
from ort_optim.cli import parameters
from ort_optim.cli.settings import ACCUMULATION, Settings, read_settings
from ort_optim.cli.syntax import parse_options
from ort_optim.config import read_json
from ort_optim.graph.build import build_graph
from ort_optim.model.roles import ModelOptions
from ort_optim.model.storage import open_outline
from ort_optim.program.objective import Objective
from ort_optim.schedules import schedule_from_config
from ort_optim.trainer.trainer import Trainer
from ort_optim.training import generate_artifacts

_ARTIFACTS = ("training_model.onnx", "eval_model.onnx", "optimizer_model.onnx", "checkpoint")
_STDERR = 2


@dataclass(frozen=True)
class ExportCommand:
    """One `export` or `train` command. `flags` are its settings, under a configuration's keys."""

    target: str
    sources: Sequence[str]
    output: Path
    config: Path | None
    flags: Mapping[str, Any]
    loss: str | None
    prediction: Sequence[str]
    class_axis: int | None
    model_options: Mapping[str, Any]

    @cached_property
    def model(self) -> Path | None:
        """The model's file, unless the sources are `NAME:SHAPE` arguments."""
        match self.sources:
            case [only] if ":" not in only or only.endswith(".onnx") or os.path.exists(only):
                return Path(only)
        return None

    @cached_property
    def outline(self) -> onnx.ModelProto:
        if self.model is None:
            raise ValueError(f"{self.title} needs the path of one ONNX model")
        return open_outline(self.model)

    @property
    def title(self) -> str:
        return self.target if self.target == "train" else f"--target {self.target}"

    def settings(self) -> Settings:
        return read_settings(read_json(self.config) if self.config else {}, self.flags)

    def refuse(self, **values: object) -> None:
        """Fail if any of these is set, since the target would ignore it."""
        if given := [f"--{name.replace('_', '-')}" for name, value in values.items() if value]:
            raise ValueError(f"{self.title} does not support {', '.join(given)}")

    def protect_inputs(self, outputs: Sequence[Path], data: Sequence[Path] = ()) -> None:
        inputs = {*data, *filter(None, [self.config])}
        if self.model:
            entries = [e for tensor in self.outline.graph.initializer for e in tensor.external_data]
            inputs |= {self.model.parent / e.value for e in entries if e.key == "location"}
            inputs.add(self.model)
        for output in filter(os.path.exists, outputs):
            for source in filter(os.path.exists, inputs):
                if output.samefile(source):
                    raise ValueError(f"the output would overwrite the input {str(source)!r}")


def _optimizer(command: ExportCommand) -> list[Path]:
    command.refuse(
        loss=command.loss, prediction=command.prediction, class_axis=command.class_axis is not None
    )
    if not command.sources:
        raise ValueError("give an ONNX model, or parameters as NAME:SHAPE")
    settings = command.settings()
    if command.model:
        params = parameters.from_model(command.outline, settings)
    else:
        params = parameters.from_arguments(command.sources, settings)
    return _save(command, build_graph(params, settings.rules, **settings.step.saved()))


def _schedule(command: ExportCommand) -> list[Path]:
    if command.config is None or any(
        (
            command.sources,
            command.flags,
            command.loss,
            command.prediction,
            command.class_axis is not None,
        )
    ):
        raise ValueError("--target schedule takes --config and --output, and nothing else")
    return _save(command, schedule_from_config(command.config).to_onnx())


def _on_device(command: ExportCommand) -> list[Path]:
    settings = command.settings()
    step = settings.step.saved()
    nonfinite = step.pop("nonfinite")
    command.refuse(**settings.gradients, **step)
    files = [command.output / name for name in _ARTIFACTS]
    model, loss = _model_and_loss(command, files)
    if loss != Loss(loss.kind, output=loss.output) or command.prediction[1:]:
        raise ValueError("--target on-device takes a loss without options, and one --prediction")
    loss_is_in_model = loss.kind == command.outline.graph.output[0].name
    with _native_log_hidden():
        generate_artifacts(
            model,
            frozen_params=settings.frozen,
            loss=None if loss_is_in_model else str(loss.kind),
            optimizer=settings.rules,
            artifact_directory=command.output,
            loss_input_names=list(command.prediction) or None,
            nonfinite=nonfinite,
            class_axis=command.class_axis,
        )
    return files


@contextmanager
def _native_log_hidden() -> Iterator[None]:
    """ORT's generator logs every graph pass straight to standard error, and raises its errors."""
    original = os.dup(_STDERR)
    try:
        with open(os.devnull, "wb") as sink:
            os.dup2(sink.fileno(), _STDERR)
        yield
    finally:
        os.dup2(original, _STDERR)
        os.close(original)


def _train_step(command: ExportCommand) -> list[Path]:
    settings = command.settings()
    command.refuse(**settings.gradients)
    if settings.accumulate != 1:
        raise ValueError(f"--target train-step updates on each batch, so {ACCUMULATION} must be 1")
    files = [command.output, command.output.with_suffix(".weights.safetensors")]
    model, loss = _model_and_loss(command, files)
    forward = prepared(model, ModelOptions(frozen=settings.frozen, **command.model_options))
    objective = Objective.of(forward, loss, None, command.class_axis)
    export_train_step(objective, settings.rules, settings.step, command.output)
    return files


def _bundle(command: ExportCommand) -> list[Path]:
    trainer_for(command, sorted(command.output.glob("*"))).bundle(command.output)
    return [command.output]


def trainer_for(command: ExportCommand, files: Sequence[Path], **options: Any) -> Trainer:
    """For a command that will write `files`."""
    settings = command.settings()
    step = settings.step.saved()
    command.refuse(**settings.gradients, loss_scale=step.pop("loss_scale"))
    model, loss = _model_and_loss(command, files)
    model_options = {**command.model_options, **options}
    if "accumulate" not in model_options:
        model_options["accumulate"] = arguments.integer(
            ACCUMULATION, settings.accumulate, at_least=1
        )
    return Trainer(
        model,
        settings.rules,
        loss=loss,
        frozen=settings.frozen,
        class_axis=command.class_axis,
        **model_options,
        **step,
    )


def _model_and_loss(command: ExportCommand, files: Sequence[Path]) -> tuple[Path, Loss]:
    """Check a command to train a model, which will write `files`."""
    if not (outputs := [value.name for value in command.outline.graph.output]):
        raise ValueError("the model has no outputs")
    if command.loss is None:
        raise ValueError(f"{command.title} needs --loss")
    for name in (name for name in command.prediction if name not in outputs):
        raise ValueError(f"--prediction {name!r} is none of the outputs {outputs}")
    kind, options = (command.loss, {}) if command.loss in outputs else parse_options(command.loss)
    for name in options:
        arguments.choice("an option of --loss", name, [own.name for own in fields(Loss)[2:-1]])
    if command.class_axis is not None and kind != "cross_entropy":
        raise ValueError("--class-axis has no use unless the loss is cross_entropy")
    command.protect_inputs(files)
    assert command.model is not None
    chosen = command.prediction if command.prediction[1:] else next(iter(command.prediction), None)
    return command.model, Loss(kind, output=chosen, **options)


def _save(command: ExportCommand, model: onnx.ModelProto) -> list[Path]:
    command.protect_inputs([command.output])
    with replacing(command.output) as [file]:
        file.write(model.SerializeToString())
    return [command.output]


TARGETS: dict[str, Callable[[ExportCommand], list[Path]]] = {
    "optimizer": _optimizer,
    "schedule": _schedule,
    "on-device": _on_device,
    "train-step": _train_step,
    "bundle": _bundle,
}
