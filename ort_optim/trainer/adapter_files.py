"""Adapters in the two forms that other programs read: PEFT's folder, and ORT's file."""

from __future__ import annotations

import copy
import json
import math
import re
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper

from ort_optim.atomic import FilePath, checked_path, replacing
from ort_optim.checkpoint.format import write_tensors
from ort_optim.devices import ort
from ort_optim.devices.buffers import HostBuffer
from ort_optim.ir import edges, nodes
from ort_optim.model import notes, storage, writing
from ort_optim.model.adapters import Adapter
from ort_optim.model.products import Products
from ort_optim.names import listed
from ort_optim.recorder import Recorder
from ort_optim.trainer.engine import Engine
from ort_optim.trainer.exporting import array_of, current

Rename = Callable[[str], str] | None

_FOR_ORT, _CONFIG, _WEIGHTS = ".onnx_adapter", "adapter_config.json", "adapter_model.safetensors"
_PREFIX = "base_model.model."
_OWN_NAME = re.compile(r"(?!.*\.MatMul\.)[\w.]+\.(weight|bias)")
# With any of these, PEFT computes something other than W + scale * B @ A.
_VARIANTS = ("use_dora", "layer_replication", "alora_invocation_tokens", "target_parameters")
_CHANGING_THE_BASE = ("pissa", "olora", "loftq", "corda", "lora_ga")


def export(engine: Engine, path: FilePath, base: FilePath | None, rename: Rename) -> None:
    """Inside `Store.reading`."""
    path, adapters = Path(checked_path(path)), _adapters(engine)
    own = [*engine.store.shapes, *sorted(engine.store.untrained.saved)]
    if path.suffix == _FOR_ORT:
        return _export_for_ort(engine, path, base, own)
    if base is not None:
        raise ValueError(f"base= is for a path that ends in {_FOR_ORT}")
    names = _peft_names(engine, rename)
    modules = {names[a.a][0].removesuffix(".lora_A.weight") for a in adapters if a.a in names}
    if unnamed := [name for name in own if name not in names]:
        raise ValueError(
            f"the model's file does not tell PyTorch's names for {listed(unnamed, 4)}; "
            f"write an {_FOR_ORT} file, or use save"
        )
    paired = {name for adapter in adapters for name in (adapter.a, adapter.b)}
    whole = {names[name][0].rpartition(".")[0] for name in set(own) - paired}
    if both := sorted(whole & modules):
        raise ValueError(f"PEFT cannot both adapt and replace {listed(both)}")
    # It wants all the tensors of a module that it replaces, and both of each adapter's.
    tensors = {
        _PREFIX + key: HostBuffer(np.ascontiguousarray(array.T if turned else array))
        for name, (key, turned) in names.items()
        if name in paired or key.rpartition(".")[0] in whole
        for array in [array_of(engine, name)]
    }
    rank = len(engine.forward.weights[adapters[0].a])
    config = {
        "peft_type": "LORA",
        "r": rank,
        "lora_alpha": adapters[0].scale * rank,
        "target_modules": sorted(modules),
        "modules_to_save": sorted(whole) or None,
    }
    path.mkdir(exist_ok=True)
    with replacing(path / _CONFIG, path / _WEIGHTS) as [config_file, weights_file]:
        config_file.write(json.dumps(config, indent=2).encode())
        write_tensors(weights_file, tensors)


def read(engine: Engine, path: FilePath, rename: Rename) -> dict[str, np.ndarray]:
    """New values for the trainer's weights. An adapter that the file lacks changes nothing."""
    path, adapters, own = Path(checked_path(path)), _adapters(engine), engine.forward.weights
    if path.suffix == _FOR_ORT:
        path.open("rb").close()
        found = _format().read_adapter(str(path)).get_parameters()
        values = {name: np.array(ort.array_of(value)) for name, value in found.items()}
    else:
        values = _from_peft(engine, path, rename)
    for adapter in adapters:
        a, b = (values.get(name) for name in (adapter.a, adapter.b))
        if (a is None) != (b is None):
            raise ValueError(f"{str(path)!r} has only half of the adapter of {adapter.weight!r}")
        ours = array_of(engine, adapter.a)
        if a is None or b is None:
            values[adapter.b] = np.zeros(own[adapter.b].shape)
        elif len(a) > len(ours):
            raise ValueError(
                f"{str(path)!r} has adapters of rank {len(a)}; pass LoRA(rank={len(a)})"
            )
        elif a.shape[1:] == ours.shape[1:] and b.ndim == 2:  # Ours has ranks to spare, or none.
            values[adapter.a] = np.r_[a.astype(np.float32), ours[len(a) :]]
            values[adapter.b] = np.pad(
                b.astype("f") / adapter.scale, [(0, 0), (0, len(ours) - len(a))]
            )
    fixed = engine.forward.roles.constants.keys() - engine.store.untrained.saved
    for name, array in values.items():
        if name not in own or name in fixed:
            raise ValueError(f"{str(path)!r} has {name!r}, which this trainer lacks")
        if array.shape != own[name].shape:
            raise ValueError(
                f"{name!r} has shape {own[name].shape}, and {array.shape} in {str(path)!r}"
            )
    return {name: array.astype(engine.store.tensor(name).dtype) for name, array in values.items()}


def _adapters(engine: Engine) -> list[Adapter]:
    if not engine.forward.roles.adapters:
        raise ValueError("this trainer has no adapters; give it lora=LoRA()")
    if engine.outside.placement:
        raise ValueError("an adapter file cannot go with keys=, table_dir= or host_tables=")
    return list(engine.forward.roles.adapters)


def _peft_names(engine: Engine, rename: Rename) -> dict[str, tuple[str, bool]]:
    """PyTorch's name for each weight that has one, and whether it is transposed there."""
    forward = engine.forward
    found = {
        p.weight: (p.module, "weight", not p.transposed)
        for p in Products(forward.skeleton, forward.weights).all
        if p.module and p.alone
    }
    found |= {
        name: (*name.rsplit(".", 1), False)  # type: ignore[misc]
        for name in filter(_OWN_NAME.fullmatch, forward.weights)
    }
    for adapter in forward.roles.adapters:
        for name, key in ((adapter.a, "lora_A.weight"), (adapter.b, "lora_B.weight")):
            found[name] = adapter.module, key, False
    return {
        name: (f"{rename(module) if rename else module}.{key}", turned)
        for name, (module, key, turned) in found.items()
        if module
    }


def _from_peft(engine: Engine, folder: Path, rename: Rename) -> dict[str, np.ndarray]:
    """By our names, with each scale in its `B`."""
    try:
        from safetensors.numpy import load
    except ModuleNotFoundError:
        raise ModuleNotFoundError("reading PEFT's folder needs the extra 'peft'") from None
    config = json.loads((folder / _CONFIG).read_bytes())
    start = str(config.get("init_lora_weights")).lower()
    variants = [*filter(config.get, _VARIANTS), *filter(start.startswith, _CHANGING_THE_BASE)]
    if variants or config.get("peft_type") != "LORA":
        kind = listed(variants or [config.get("peft_type")])
        raise ValueError(f"{str(folder)!r} is not plain LoRA: its configuration has {kind}")
    names, values = _peft_names(engine, rename), {}
    for key, array in load((folder / _WEIGHTS).read_bytes()).items():
        if key.endswith(".base_layer.weight"):  # PEFT adds a copy of a frozen embedding.
            continue
        key = key.removeprefix(_PREFIX).replace(".base_layer.", ".")
        # The exported module may have been a part of PEFT's model, or a wrapper around it.
        fitting = [name for name, (own, _) in names.items() if own == key] or [
            name
            for name, (own, _) in names.items()
            if key.endswith(f".{own}") or own.endswith(f".{key}")
        ]
        if len(fitting) != 1 or fitting[0] in values:
            raise ValueError(
                f"{str(folder)!r} has {key!r}, which is not one weight of this trainer. Its module "
                "must be among the LoRA's targets; rename= can say what PyTorch calls each module"
            )
        if key.endswith(".lora_B.weight"):
            array = array.astype(np.float32) * _scale(
                config, key.rsplit(".", 2)[0], array.shape[-1]
            )
        values[fitting[0]] = array.T if names[fitting[0]][1] else array
    return values


def _scale(config: Mapping[str, Any], module: str, rank: int) -> float:
    patterns = (config.get("alpha_pattern") or {}).items()
    own = (alpha for pattern, alpha in patterns if re.fullmatch(rf"(.*\.)?({pattern})", module))
    alpha = next(own, config.get("lora_alpha", 8))
    return alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)


def _format() -> Any:
    if not hasattr(module := ort.onnxruntime(), "AdapterFormat"):
        raise ValueError(f"an {_FOR_ORT} file needs ONNX Runtime 1.20 or newer")
    return module.AdapterFormat


def _export_for_ort(engine: Engine, path: Path, base: FilePath | None, own: list[str]) -> None:
    """Each `B` comes with its scale, so that one base model runs adapters of any rank and alpha."""
    adapters = engine.forward.roles.adapters
    paired = [name for adapter in adapters for name in (adapter.a, adapter.b)]
    values = {name: array_of(engine, name) for name in dict.fromkeys([*own, *paired])}
    for adapter in adapters:
        values[adapter.b] = values[adapter.b] * np.float32(adapter.scale)
    contents = _format()()
    contents.set_parameters({name: ort.value_of(array) for name, array in values.items()})
    with tempfile.TemporaryDirectory() as folder, replacing(path) as [file]:
        contents.export_adapter(draft := str(Path(folder) / "adapter"))
        file.write(Path(draft).read_bytes())
        if base is not None:
            _write_base(engine, base, values)


def _write_base(engine: Engine, path: FilePath, given: Mapping[str, np.ndarray]) -> None:
    """What the file has `given` becomes inputs with defaults, which for adapters have rank 0."""
    forward, weights = engine.forward, current(engine)
    model, declared = copy.deepcopy(forward.skeleton), dict[str, onnx.ValueInfoProto]()
    graph, scales = model.graph, notes.lora_scales(model)
    recorder, unscaled = Recorder([*weights, *nodes.every_name(graph)]), {}
    for adapter in forward.roles.adapters:
        for name, axis in ((adapter.a, 0), (adapter.b, 1)):
            weights[name] = given[name].take([], axis)
            sizes = [size or f"{adapter.a}.rank" for size in weights[name].shape]
            declared[name] = helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, sizes)
            scales[name] = 1.0
        unscaled[adapter.b] = (recorder.tensor(adapter.b, np.float32) / adapter.scale).name
    for node in edges.walk(graph.node):
        node.input[:] = [unscaled.get(name, name) for name in node.input]
    nodes.name_all(recorder.nodes)
    nodes.replace_all(graph, [*recorder.nodes, *graph.node])
    for values in (graph.input, graph.value_info):
        for value in [value for value in values if value.name in given]:
            values.remove(value)
    graph.input.extend(declared.get(n) or storage.declare(n, own) for n, own in given.items())
    model.ir_version = max(model.ir_version, 4)
    notes.set_lora_scales(model, scales)
    writing.save(model, weights, forward.constants, path)
