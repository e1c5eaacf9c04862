"""Write a bundle's files and its manifest."""

from __future__ import annotations

import copy
import hashlib
import io
import json
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, cast

import numpy as np

from ort_optim import arguments, kernels
from ort_optim.atomic import FilePath, replacing
from ort_optim.autodiff import Forward
from ort_optim.autodiff.native import PRODUCT
from ort_optim.bundle import web
from ort_optim.checkpoint import format as checkpoint
from ort_optim.checkpoint.contents import can_save, state_key
from ort_optim.devices.buffers import Buffer
from ort_optim.model import storage, writing
from ort_optim.model.text_inputs import is_cache
from ort_optim.notices import warn
from ort_optim.program import accumulation, program
from ort_optim.program.faults import BAD_LOSS
from ort_optim.program.graphs import KeyedGraph
from ort_optim.program.objective import Objective
from ort_optim.runtime.pending import described_terms
from ort_optim.runtime.store import Store
from ort_optim.runtime.updates import declared_params
from ort_optim.tables.exporting import METADATA_KEY
from ort_optim.tables.placement import Placement, TableOptions

FORMAT, VERSION, MANIFEST = "ort-optim bundle", 1, "manifest.json"
_START, _TEMPLATE, _ALIGNMENT = "start.safetensors", "inference.part", 64


def _refuse_what_no_host_can_do(store: Store, forward: Forward) -> None:
    for group, rate in zip(store.groups, store.rates.current, strict=True):
        if not can_save(rate):
            raise ValueError(
                f"a bundle cannot carry the schedule of group {group.pattern!r}, which is a "
                "custom function; use a built-in one, or set the rate on the host"
            )
    sizes = {name: store.tensor(name).nbytes for name in forward.weights}
    if sum(sizes.values()) > storage.PROTOBUF_LIMIT:
        raise ValueError(
            f"a bundle cannot carry over 2 GB of weights; {max(sizes, key=sizes.__getitem__)!r} "
            f"has {max(sizes.values()):,} of the {sum(sizes.values()):,} bytes"
        )


class _Hashing:
    def __init__(self, file: BinaryIO) -> None:
        self._file, self.fileno, self.sum = file, file.fileno, hashlib.sha256()

    def write(self, data: Any) -> None:
        self.sum.update(data)
        self._file.write(data)


class Bundle:
    """Writes a store and its program to a folder. Use it inside `Store.reading`.

    `objective` has every table inside. `lookups` names the table that each such node reads.
    """

    def __init__(
        self,
        store: Store,
        objective: Objective,
        accumulate: int,
        prediction: str,
        outputs: Sequence[str] | None,
        lookups: Mapping[str, str],
    ) -> None:
        _refuse_what_no_host_can_do(store, objective.forward)
        self._store, self._objective, self._forward = store, objective, objective.forward
        self._accumulate, self._exported, self._lookups = accumulate, outputs, lookups
        self._files: dict[str, Callable[[BinaryIO], object]] = {}  # What fills each.
        self._named: dict[bytes, str] = {}
        self._frozen: dict[str, int] = {}
        self._terms: list[dict[str, Any]] = []
        self._pending: list[str] = []
        declared = {value.name: value for value in self._forward.model.graph.output}
        if isinstance(outputs, str) or outputs in ([], ()):
            raise TypeError(f"outputs must be a list of names, got {outputs!r}")
        usual = [name for name in declared if name == prediction or not is_cache(name)]
        names = [arguments.choice("each of outputs", n, list(declared)) for n in outputs or usual]
        self._outputs = [
            name
            for name in sorted(dict.fromkeys(names), key=lambda name: name != prediction)
            if declared[name].type.tensor_type.elem_type in storage.DTYPES
        ]

    def write(self, folder: FilePath) -> None:
        manifest, folder = self._manifest(), Path(folder)
        folder.mkdir(parents=True, exist_ok=True)
        with replacing(*(folder / name for name in (MANIFEST, *self._files))) as [first, *others]:
            for (name, fill), file in zip(self._files.items(), others, strict=True):
                fill(cast(BinaryIO, hashing := _Hashing(file)))
                manifest["files"][name] = {"size": file.tell(), "sha256": hashing.sum.hexdigest()}
            rest = json.dumps(manifest, allow_nan=False).encode()[1:] + b"\n"
            first.write(b'{"sha256": "%s",%s' % (hashlib.sha256(rest).hexdigest().encode(), rest))

    def _manifest(self) -> dict[str, Any]:
        store, outline, tensors = self._store, self._objective.outline, self._tensors()
        given = [*self._forward.inputs, *(value for own in outline.labels for value in own.inputs)]
        graphs, rates = self._graphs(tensors), program.schedule(store.groups, store.rates.current)
        if rates and "webgpu" in graphs:
            graphs["webgpu"]["schedule"] = self._described("webgpu-schedule", web.in_float32(rates))
        for key in self._pending:
            dtype, shape = accumulation.pending_type(key, store.shapes)
            tensors[key] = {"dtype": dtype.name, "shape": shape}
        return {
            "format": FORMAT,
            "version": VERSION,
            "files": {},
            "data": {
                value.name: {"dtype": dtype.name, "shape": shape}
                for value, (dtype, shape) in zip(
                    given, map(storage.declaration, given), strict=True
                )
            },
            "inputs": [value.name for value in self._forward.inputs],
            "losses": [
                {"name": criterion.name}
                | {
                    role: (v := getattr(own, role)) and v.name
                    for role in ("target", "sample_weight")
                }
                for criterion, own in zip(self._objective.criteria, outline.labels, strict=True)
            ],
            "outputs": self._outputs,
            "accumulate": self._accumulate,
            "terms": self._terms,
            "tensors": tensors,
            "start": self._start(),
            "checkpoint": store.contents().metadata(),
            "groups": [
                {"momentum": g.rule.initial_momentum(), "defaults": _defaults(g.rule)}
                for g in store.groups
            ],
            "lookups": dict(self._lookups),
            "loss_fault": BAD_LOSS,
            "schedule": rates and self._described("schedule", rates),
            "graphs": graphs,
            "export": self._template(),
        }

    def _tensors(self) -> dict[str, Any]:
        store, tensors, frozen, end = self._store, dict[str, Any](), list[Buffer](), 0
        for name in self._forward.weights:
            key, buffer = store.key(name), store.tensor(name)
            tensors[key] = {"name": name, "dtype": buffer.dtype.name, "shape": buffer.shape}
            if name not in store.shapes and name not in self._forward.training.statistics:
                tensors[key] |= {"offset": end, "saved": name in store.untrained.saved}
                self._frozen[key] = end
                end += buffer.nbytes + -buffer.nbytes % _ALIGNMENT
                frozen.append(buffer)
            for slot in store.slots(name):
                kind = {"dtype": slot.dtype, "shape": store.tensor(name, slot.name).shape}
                tensors[state_key(name, slot.name)] = {
                    "name": name,
                    **kind,
                    "initial": slot.initial,
                }

        def fill(file: BinaryIO) -> None:
            for buffer in frozen:
                for chunk in buffer.chunks():
                    file.write(storage.as_bytes(buffer.read(*chunk)))
                file.write(bytes(-buffer.nbytes % _ALIGNMENT))

        if frozen:
            self._files[web.FROZEN] = fill
        return tensors

    def _start(self) -> str:
        """State that is still fresh is left out."""
        store, pending = self._store, self._store.pending().section()
        moving = store.untrained.saved & self._forward.training.statistics.keys()
        contents = replace(
            store.contents(),
            untrained=replace(store.untrained, saved=moving),
            sections={"pending": pending} if pending else {},
            weights_only=not pending and not store.step_count() and _is_fresh(store),
        )
        self._files[_START] = partial(
            checkpoint.write, metadata=contents.metadata(), buffers=contents.tensors()
        )
        return _START

    def _graphs(self, tensors: Mapping[str, Any]) -> dict[str, Any]:
        objective, store = replace(self._objective, forward=self._on("cpu")), self._store
        kinds: dict[str, Mapping[str, KeyedGraph]] = {}
        placement = Placement(objective.forward, TableOptions(), on_host=True, sharded=True)
        kinds["web"] = {
            role: web.for_the_web(graph, placement, store.shapes, self._frozen)
            for role, graph in self._placed(placement).items()
        }
        if all(own["dtype"] != "bfloat16" for own in tensors.values()):
            large = [n for n in placement.compact if store.tensor(n).nbytes > web.LARGEST_ON_GPU]
            options = TableOptions(host_tables=sorted(large))
            placement = Placement(self._on("webgpu"), options, on_host=False, sharded=False)
            kinds["webgpu"] = {
                role: web.for_webgpu(graph, placement, store.shapes)
                for role, graph in self._placed(placement).items()
            }
        try:
            fused = kernels.load("cpu").operators
        except kernels.MissingKernelsError:
            fused = frozenset()
            warn("the fused kernels are not installed, so the bundle's native graphs are slower")
        for kind, operators in (("native", fused - {PRODUCT}), ("avx", fused)):
            kinds[kind] = self._roles(objective, operators, ())
        return {
            kind: {role: self._described(f"{kind}-{role}", graph) for role, graph in roles.items()}
            for kind, roles in kinds.items()
        }

    def _on(self, device: str) -> Forward:
        return replace(self._forward, training=replace(self._forward.training, device=device))

    def _placed(self, placement: Placement) -> dict[str, KeyedGraph]:
        objective = replace(self._objective, forward=placement.forward)
        return self._roles(objective, (), placement.compact)

    def _roles(
        self, objective: Objective, fused: Collection[str], compact: Collection[str]
    ) -> dict[str, KeyedGraph]:
        store, options = self._store, replace(self._store.options, adaptive=False)
        graphs = program.Program(objective, store.groups, options, fused, compact)
        roles = {"evaluate": graphs.evaluate(terms=False)}
        for number, name in enumerate(self._outputs):
            roles[f"predict{number}"] = program.predict(
                objective.forward, store.shapes, {"prediction": name}
            )
        if self._accumulate == 1:
            roles["step"] = graphs.step()
        if self._accumulate > 1 or store.pending().batches:
            roles["accumulate"] = graph = graphs.accumulate()
            self._pending = [key for key in graph.outputs.values() if key.startswith("pending/")]
            self._terms = described_terms(graph.terms, self._pending)
            params = declared_params(store, compact)
            roles["apply"] = accumulation.apply(self._pending, params, store.groups, options, fused)
        return roles

    def _described(self, stem: str, graph: KeyedGraph) -> dict[str, Any]:
        """Graphs that come out alike share a file. Hosts ask for no loss but the total."""
        outputs = {name: key for name, key in graph.outputs.items() if key != "losses"}
        kept = [value for value in graph.model.graph.output if value.name in outputs]
        graph.model.graph.ClearField("output")
        graph.model.graph.output.extend(kept)
        graph.model.ClearField("metadata_props")
        data = graph.model.SerializeToString(deterministic=True)
        name = self._named.setdefault(data, f"{stem}.onnx")
        self._files[name] = lambda file: file.write(data)
        around = graph if isinstance(graph, web.WebGraph) else web.WebGraph(**vars(graph))
        return {
            "inputs": graph.inputs,
            "outputs": outputs,
            "faults": graph.faults.messages(),
            "tables": around.tables,
            "ids": around.ids and self._described(f"{stem}-ids", around.ids),
            "then": [self._described(f"{stem}-then{i}", own) for i, own in enumerate(around.then)],
            "file": name,
            **({"on_host": around.on_host} if around.on_host else {}),
            "frozen": bool(graph.model.graph.initializer),
        }

    def _template(self) -> dict[str, Any]:
        """The inference model without the bytes of its weights, and where those belong."""
        forward, file, holes = self._forward, io.BytesIO(), list[tuple[int, str]]()

        def hole(name: str) -> Iterator[np.ndarray]:
            holes.append((file.tell(), self._store.key(name)))
            yield from ()

        model, constants = copy.deepcopy(forward.skeleton), dict(forward.constants)
        kept = [entry for entry in model.metadata_props if entry.key != METADATA_KEY]
        model.ClearField("metadata_props")
        model.metadata_props.extend(kept)
        weights = {
            n: writing.Streamed(a.shape, a.dtype, hole(n)) for n, a in forward.weights.items()
        }
        if outputs := self._exported:
            writing.keep_outputs(model, list(dict.fromkeys(outputs)), weights, constants)
        writing.write_model(file, model, {**weights, **constants})
        self._files[_TEMPLATE] = lambda out: out.write(file.getvalue())
        return {"file": _TEMPLATE, "holes": holes}


def _defaults(rule: Any) -> dict[str, Any]:
    return {key: value for key, value in rule.default_options().items() if key in rule.options()}


def _is_fresh(store: Store) -> bool:
    for name in store.shapes:
        for slot in store.slots(name):
            state, copied = store.tensor(name, slot.name), isinstance(slot.initial, str)
            for chunk in state.chunks():
                start = store.tensor(name).read(*chunk) if copied else np.array(slot.initial)
                if (state.read(*chunk) != start.astype(state.dtype)).any():
                    return False
    return True
