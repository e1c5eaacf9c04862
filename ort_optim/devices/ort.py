"""Import ONNX Runtime and open its sessions."""

from __future__ import annotations

import traceback
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import onnx

from ort_optim import forks
from ort_optim.devices.foreign import Memory

OLDEST = (1, 19, 2)
_OLDEST_WITH_BFLOAT16 = (1, 20, 0)
_BFLOAT16 = np.dtype(ml_dtypes.bfloat16)

Provider = tuple[Any, dict[str, str]]  # A name, or ORT's description of a plugin's device.


def onnxruntime() -> Any:
    try:
        import onnxruntime
    except ModuleNotFoundError as error:
        if error.name != "onnxruntime":
            raise
        raise ModuleNotFoundError(
            "running a step needs ONNX Runtime. Install exactly one of onnxruntime (the 'cpu' "
            "extra), onnxruntime-gpu ('cuda') and onnxruntime-training-cpu ('training')",
            name="onnxruntime",
        ) from None
    if _version(onnxruntime) < OLDEST:
        raise ImportError(
            f"ort-optim needs ONNX Runtime 1.19.2 or newer, not {onnxruntime.__version__}"
        )
    return onnxruntime


def _version(module: Any) -> tuple[int, ...]:
    parts = module.__version__.partition("+")[0].split(".")[:3]
    return tuple(int(part) if part.isdigit() else 0 for part in parts)


def require_bfloat16(what: str) -> None:
    module = onnxruntime()
    if _version(module) < _OLDEST_WITH_BFLOAT16:
        raise ValueError(
            f"{what} is bfloat16, which ONNX Runtime {module.__version__} cannot bind; "
            "use 1.20 or newer, or another type"
        )


def open_session(
    model: onnx.ModelProto,
    provider: Provider,
    library: Path | None,
    threads: int | None,
    profile: str | None = None,
    arena: bool = True,
) -> Any:
    """A session on exactly this provider. `profile` is a file prefix for ORT's trace.

    With an `arena`, it keeps its working memory between runs.
    """
    module = onnxruntime()
    options = module.SessionOptions()
    options.intra_op_num_threads = threads or 0
    options.enable_cpu_mem_arena = arena
    options.log_severity_level = 4  # Errors arrive as exceptions.
    # ORT would keep a memory plan for every batch size that it meets.
    options.enable_mem_pattern = False
    # Between steps the cores belong to the forward pass.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if library is not None:
        options.register_custom_ops_library(str(library))
    if profile is not None:
        options.enable_profiling, options.profile_file_prefix = True, profile
    # It moves a Pad's zeros into a pool's own padding, which a pool may leave out.
    disabled = {"Pad_Fusion"}
    if isinstance(name := provider[0], str):
        providers = [provider]
    else:
        options.add_provider_for_devices([name], provider[1])
        name, providers = name.ep_name, None
        disabled.add("ReshapeFusion")  # It renames nodes, which WebGPU's options go by.
    if provider[1].get("enable_cuda_graph") == "1":
        # Else it computes nothing beforehand whose size it cannot foresee.
        options.add_session_config_entry(
            "optimization.constant_folding_max_output_size_in_bytes", "0"
        )
    if name != "CPUExecutionProvider":
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    session = module.InferenceSession(
        model.SerializeToString(),
        options,
        providers=providers,
        enable_fallback=0,
        disabled_optimizers=disabled,
    )
    forks.never_free_in_a_child(session)
    session.disable_fallback()
    if name not in session.get_providers():
        raise RuntimeError(
            f"ONNX Runtime could not start its {name}; its log above names the library "
            "that is missing. `pip install 'onnxruntime-gpu[cuda,cudnn]'` brings CUDA and cuDNN"
        )
    return session


def nodes_on_the_cpu(session: Any) -> dict[str, str]:
    """The operator of each, by its name, in a GPU's session. An older ORT does not tell."""
    parts: list[Any] = getattr(session, "get_provider_graph_assignment_info", list)()
    on_cpu = (part for part in parts if part.ep_name == "CPUExecutionProvider")
    return {node.name: node.op_type for part in on_cpu for node in part.get_nodes()}


def output_types(model: onnx.ModelProto) -> dict[str, onnx.TypeProto]:
    """The tensors that ORT infers for a model's outputs, or none if it cannot open the model."""
    try:
        outputs = open_session(model, ("CPUExecutionProvider", {}), None, 1).get_outputs()
    except Exception:  # ORT's errors share no other base. The whole model's will say more.
        return {}
    tensors = {f"tensor({name.lower()})": code for name, code in onnx.TensorProto.DataType.items()}
    # It gives an unknown rank as it does a scalar's.
    return {
        value.name: onnx.helper.make_tensor_type_proto(tensors[value.type], value.shape or None)
        for value in outputs
        if value.type in tensors
    }


def value_of(array: np.ndarray) -> Any:
    """An `OrtValue` of the array's own memory."""
    values = onnxruntime().OrtValue
    if array.dtype.name != "bfloat16":
        return values.ortvalue_from_numpy(array)
    require_bfloat16("a weight")
    return values.ortvalue_from_numpy_with_onnx_type(
        array.view(np.uint16), onnx.TensorProto.BFLOAT16
    )


def array_of(value: Any) -> np.ndarray:
    """An `OrtValue` on the host as an array. ORT itself has no NumPy type for bfloat16."""
    if value.data_type() != "tensor(bfloat16)":
        return value.numpy()
    return Memory(value.data_ptr(), tuple(value.shape()), _BFLOAT16, None, value).on_host().copy()


def location_of(value: Any) -> tuple[int, tuple[int, ...], np.dtype]:
    """The address, the shape and the type of an `OrtValue`, on any device. WebGPU has none."""
    dtype = onnx.helper.tensor_dtype_to_np_dtype(value.element_type())
    pointer = 0 if value.device_name() == "webgpu" else value.data_ptr()
    return pointer, tuple(value.shape()), dtype


def is_failed_run(error: BaseException) -> bool:
    """Whether ORT raised this from a run, and not a signal handler once the run had returned."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    kind = type(error)
    return frame.f_globals.get("__name__", "").startswith("onnxruntime") and (
        kind in (RuntimeError, MemoryError) or kind.__module__.startswith("onnxruntime")
    )
