"""Step the parameters of an ORT training `Module` where they lie."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NoReturn

import numpy as np
from onnx import helper

from ort_optim.devices.base import Device
from ort_optim.devices.buffers import Buffer
from ort_optim.devices.conversion import converted
from ort_optim.devices.ort import onnxruntime
from ort_optim.graph.groups import Rules
from ort_optim.names import listed
from ort_optim.runtime import optimizer
from ort_optim.runtime.gradients import FLOAT32, INT64, RowsGrad
from ort_optim.runtime.selection import open_device
from ort_optim.training.package import training_module


class Optimizer(optimizer.Optimizer):
    """Stands in for `onnxruntime.training.api.Optimizer`, and needs no optimizer model.

    It reads the module's gradient buffers and writes its weights in place, on its device. Frozen
    parameters are left out. `rules` and `options` are those of `ort_optim.Optimizer`, but for
    `device`; `threads` defaults to the module's.
    """

    def __init__(self, module: Any, rules: Rules, **options: Any) -> None:
        if not isinstance(module, training_module("api").Module):
            raise TypeError(
                "the arguments are (module, rules), and module must be an "
                f"onnxruntime.training.api.Module, got {type(module).__name__}"
            )
        if "device" in options:
            raise TypeError("the optimizer runs on the module's device, so it takes no device=")
        kind = module._device_type
        device = open_device(kind if kind == "cpu" else f"{kind}:{module._device.device_id()}")

        weights, self._gradients = {}, {}
        for name, parameter in _trainable(module).items():
            weights[name] = _buffer(f"parameter {name!r}", parameter.data, device)
            gradient = _buffer(f"the gradient of {name!r}", parameter.grad, device)
            self._gradients[name] = gradient.exposed
        self._frozen = set(module._state._state.parameter_names()) - set(weights)

        options.setdefault("threads", module._session_options.intra_op_num_threads or None)
        super().__init__(weights, rules, device=device, **options)

    def step(self, rows: Mapping[str, Any] | None = None) -> bool:
        """Apply the gradients that the module has accumulated, and leave them as they are.

        `rows` gives, for any table, the indices used since the last `lazy_reset_grad`: an array,
        or a list with an array a batch. Only those rows are read and touched, each once.

        A step is all or nothing. Returns False if `nonfinite="skip"` left it out.
        """
        if rows is None:
            return super().step(self._gradients)
        if not isinstance(rows, Mapping):
            raise TypeError(f"rows must map parameter names to indices, got {type(rows).__name__}")
        gradients = dict(self._gradients)
        for name, indices in rows.items():
            if name not in gradients:
                problem = "is frozen" if name in self._frozen else "is not a parameter"
                raise ValueError(
                    f"rows names {name!r}, which {problem}; "
                    f"the trainable parameters are {listed(list(gradients))}"
                )
            gradients[name] = RowsGrad(_joined(name, indices), gradients[name])
        return super().step(gradients)

    @property
    def _optimizer(self) -> NoReturn:
        """What ORT's `LinearLRScheduler` takes from an optimizer, to hand to its C++."""
        raise AttributeError(
            "ORT's LinearLRScheduler can only drive ORT's own Optimizer. Give a rule "
            "lr=ort_optim.LinearLR(warmup_step_count=, total_step_count=, initial_lr=) instead"
        )


def _trainable(module: Any) -> dict[str, Any]:
    """The native parameters, whose `data` and `grad` are the session's own OrtValues."""
    try:
        parameters = dict(iter(module._state.parameters))
    except RuntimeError as error:
        if "nominal" not in str(error):
            raise
        raise ValueError(
            "the module has a nominal checkpoint, and so no weights yet; "
            "call module.copy_buffer_to_parameters before making the optimizer"
        ) from None
    return {name: p._parameter for name, p in parameters.items() if p.requires_grad}


def _buffer(what: str, value: Any, device: Device) -> Buffer:
    if not value.has_value():
        raise ValueError(f"{what} is missing: the checkpoint belongs to another training model")
    if value.device_name().lower() != device.kind:
        raise ValueError(f"{what} is on the {value.device_name()}, and the module on {device}")
    dtype = helper.tensor_dtype_to_np_dtype(value.element_type())
    if dtype != FLOAT32:
        raise TypeError(f"{what} is {dtype}, and a training session's step needs float32")
    # `value` only refers to a field of the checkpoint state, which the next `Module` made from
    # that state overwrites. The vector holds a share of the memory itself.
    owner = onnxruntime().capi._pybind_state.OrtValueVector()
    owner.push_back(value)
    return device.wrap(value.data_ptr(), tuple(value.shape()), dtype, owner)


def _joined(name: str, indices: Any) -> Any:
    """As one array: indices that a module took, or those of several batches of any shapes."""
    if isinstance(indices, onnxruntime().OrtValue):
        return indices.numpy()
    if not isinstance(indices, list | tuple) or all(map(np.isscalar, indices)):
        return indices
    what = f"the indices of {name!r}"
    return np.concatenate([converted(what, _joined(name, b), INT64) for b in indices], axis=None)
