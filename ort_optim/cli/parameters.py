"""The parameters of an optimizer graph, from a model or from `NAME:SHAPE` arguments."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np
import onnx

from ort_optim.cli.settings import Settings
from ort_optim.cli.syntax import parse_parameter
from ort_optim.graph.params import WEIGHT_TYPES, Param
from ort_optim.model import parameters, storage
from ort_optim.names import select


def from_model(outline: onnx.ModelProto, settings: Settings) -> dict[str, Param]:
    """The initializers that are parameters, judged without their values."""
    blanks = {
        tensor.name: np.broadcast_to(np.zeros((), storage.DTYPES[tensor.data_type]), tensor.dims)
        for tensor in outline.graph.initializer
        if tensor.data_type in storage.DTYPES
    }
    if not (names := parameters.find(outline, blanks)):
        raise ValueError("the model has no floating-point weights among its initializers")
    frozen = _frozen(settings, blanks)
    names -= frozen
    trained = {name: blank for name, blank in blanks.items() if name in names}
    for name, blank in trained.items():
        if blank.dtype.name not in WEIGHT_TYPES:
            raise TypeError(
                f"{name!r} is {blank.dtype}; convert it to one of {', '.join(WEIGHT_TYPES)}, "
                "or leave it out with --frozen"
            )
    params = {name: Param(blank.shape, dtype=blank.dtype) for name, blank in trained.items()}
    return _with_gradients(params, settings, frozen)


def from_arguments(texts: Sequence[str], settings: Settings) -> dict[str, Param]:
    params: dict[str, Param] = {}
    for name, param in map(parse_parameter, texts):
        if name in params:
            raise ValueError(f"the parameter {name!r} is given twice")
        params[name] = param
    frozen = _frozen(settings, params)
    for name in frozen:
        del params[name]
    return _with_gradients(params, settings, frozen)


def _frozen(settings: Settings, names: Collection[str]) -> set[str]:
    return select("frozen", settings.frozen, names, "the parameters")


def _with_gradients(
    params: Mapping[str, Param], settings: Settings, frozen: Collection[str]
) -> dict[str, Param]:
    """Of several patterns of one kind, the first that matches wins, as with groups."""
    changed: dict[str, Param] = {}
    for kind, patterns in settings.gradients.items():
        for pattern, options in patterns.items():
            for name in sorted(select(kind, [pattern], params, "the parameters", frozen)):
                try:
                    param = replace(params[name], **{"gradient": kind, **options})
                except (TypeError, ValueError) as error:
                    raise ValueError(f"{kind} {name!r}: {error}") from None
                if (earlier := changed.setdefault(name, param).gradient) != kind:
                    raise ValueError(f"{name!r} cannot be both {earlier} and {kind}")
    return {**params, **changed}
