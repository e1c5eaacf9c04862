"""Low-rank adapters (Hu et al., 2021): add them beside a model's products, and merge them in."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx

from ort_optim import arguments
from ort_optim.ir import edges, nodes
from ort_optim.model import writing
from ort_optim.model.notes import Notes, lora_scales, set_lora_scales
from ort_optim.model.products import Product, Products
from ort_optim.names import listed, select
from ort_optim.recorder import Recorder, Tensor

_SUFFIXES = (".lora_A", ".lora_B")


@dataclass(frozen=True, kw_only=True)
class LoRA:
    """Train `W + alpha / rank * B @ A` in place of each chosen matrix `W`, which stays frozen.

    targets: names or globs of the modules, such as `"q_proj"`, of their weights, or of the nodes
        that multiply by those. By default, all but the output layer.
    """

    rank: int = 8
    alpha: float = 16.0
    targets: Sequence[str] | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "rank", arguments.integer("rank", self.rank, at_least=1))
        object.__setattr__(self, "alpha", arguments.number("alpha", self.alpha, positive=True))
        if isinstance(self.targets, str) or not (self.targets is None or self.targets):
            raise TypeError(f"targets must be a list of names or globs, got {self.targets!r}")


@dataclass(frozen=True)
class Adapter:
    """The LoRA tensors of one matrix. `module` and `columns` are as in `Product`.

    `plain` holds the name that each product has without it, by the name that it has with it.
    """

    weight: str
    a: str
    b: str
    scale: float
    transposed: bool
    mergeable: bool
    module: str
    columns: range | None
    plain: dict[str, str] = field(default_factory=dict)


def _names(product: Product) -> tuple[str, str]:
    part = "" if product.columns is None else "." + product.module.rpartition(".")[2]
    return product.weight + part + _SUFFIXES[0], product.weight + part + _SUFFIXES[1]


def _chosen(
    found: Products, notes: Notes, arrays: dict[str, np.ndarray], targets: Sequence[str] | None
) -> tuple[list[Product], list[Product]]:
    """The products to adapt, and those that the default leaves out."""
    own = [p for p in found.all if not p.weight.endswith(_SUFFIXES) and p.weight not in notes.head]
    if not own:
        raise ValueError("lora= needs a MatMul or Gemm with a stored matrix; the model has none")
    choices = [(whole, list(found.parts(whole))) for whole in own]
    if targets is None:
        own = [part for whole, parts in choices for part in parts or [whole]]
        last = [p for p in own if _names(p)[0] not in arrays and found.is_output_layer(p)]
        return ([p for p in own if p not in last], last) if len(last) < len(own) else (own, [])

    def aliases(p: Product) -> list[str]:
        names = [p.weight, *notes.sources(p.weight), p.name] * (p.columns is None)
        return list(filter(None, [*names, p.module, p.module.rpartition(".")[2]]))

    known = dict.fromkeys(
        n for whole, parts in choices for p in (whole, *parts) for n in aliases(p)
    )
    chosen = select("the LoRA target", targets, known, "the products' weights, nodes and modules")

    def taken(products: Sequence[Product]) -> list[Product]:
        return [p for p in products if not chosen.isdisjoint(aliases(p))]

    return [p for whole, parts in choices for p in taken(parts) or taken([whole])], []


def attach(
    model: onnx.ModelProto, arrays: dict[str, np.ndarray], lora: LoRA, seed: int
) -> tuple[list[Adapter], list[str]]:
    """Add nodes and weights in place. An adapter that the model has already is taken up again.

    Returns the adapters, and `Roles.unadapted`.
    """
    graph, found = model.graph, Products(model, arrays)
    chosen, left_out = _chosen(found, Notes(model), arrays, lora.targets)
    by_names: dict[tuple[str, str], list[Product]] = {}
    for product in chosen:
        by_names.setdefault(_names(product), []).append(product)

    outputs = {value.name for value in graph.output}
    recorder, random = Recorder([*arrays, *nodes.every_name(graph)]), np.random.default_rng(seed)
    adapters, added, scales = [], dict[str, list[tuple[Adapter, Product]]](), lora_scales(model)
    for (a, b), uses in by_names.items():
        first, weight, is_new = uses[0], uses[0].weight, a not in arrays
        if len({p.transposed for p in uses}) > 1:
            raise ValueError(f"the model multiplies by both {weight!r} and its transpose; untie it")
        depth, width = first.shape[0], len(first.columns or range(first.shape[1]))
        unshared = len(found.readers[weight]) == len(uses) and weight not in outputs
        adapter = Adapter(
            weight, a, b, lora.alpha / lora.rank, first.transposed,
            is_new and unshared and all(p.alone for p in uses), first.module, first.columns,
        )  # fmt: skip
        adapters.append(adapter)
        if is_new or not arrays[a].size:
            # PyTorch's default for a linear layer, and zeros: at first nothing changes.
            bound = 1 / math.sqrt(depth)
            arrays[a] = random.uniform(-bound, bound, (lora.rank, depth)).astype(np.float32)
            arrays[b] = np.zeros((width, lora.rank), np.float32)
        elif arrays[a].shape != (lora.rank, depth):
            raise ValueError(f"the model has the adapter {a!r} already, of rank {len(arrays[a])}")
        for product in uses if is_new else ():
            scales[a] = scales[b] = adapter.scale
            added.setdefault(product.y, []).append((adapter, product))
    if other := [item for item in adapters if scales.get(item.a, item.scale) != item.scale]:
        raise ValueError(
            f"the model has adapters of {listed([item.weight for item in other], 4)} already, "
            f"whose alpha is part of its graph; pass alpha={scales[other[0].a] * lora.rank:g}"
        )
    set_lora_scales(model, scales)

    for own in edges.graphs(graph):
        body = []
        for node in own.node:
            after: list[onnx.NodeProto] = []
            for adapter, product in added.get(node.output[0], ()):
                y, plain = node.output[0], recorder.claim(f"{product.y}/plain")
                node.output[0] = adapter.plain[y] = plain
                after[:0] = _branch(recorder, adapter, product, y)
            body += [node, *after]
        nodes.replace_all(own, body)
    return adapters, [a for product in left_out if (a := _names(product)[0]) not in arrays]


def _branch(recorder: Recorder, adapter: Adapter, product: Product, y: str) -> list[onnx.NodeProto]:
    """In operators that mean the same in every opset."""

    def swapped(x: Tensor) -> Tensor:
        return x.op("Transpose", perm=[1, 0])

    def record() -> None:
        x = recorder.tensor(product.x, product.dtype)
        x = swapped(x) if product.x_transposed else x
        a, b = (recorder.tensor(name, np.float32) for name in (adapter.a, adapter.b))
        if product.columns is not None:
            b = b.op("Pad", [product.columns.start, 0, product.shape[1] - product.columns.stop, 0])
        low = x.cast(np.float32).op("MatMul", swapped(a)) * (adapter.scale * product.gain)
        change = low.op("MatMul", swapped(b)).cast(x.dtype)
        plain = recorder.tensor(adapter.plain[y], x.dtype)
        recorder.node("Add", [plain, change], [recorder.tensor(y, x.dtype)])

    body = recorder.aside(record)[0]
    nodes.name_all(body)
    return body


def merge(
    model: onnx.ModelProto, weights: dict[str, writing.Values], adapters: Sequence[Adapter]
) -> None:
    """Move each adapter that can be into its weight, in place, and drop the nodes left unread."""

    def merged(adapter: Adapter, *parts: writing.Values) -> Iterator[np.ndarray]:
        weight, a, b = map(writing.as_array, parts)
        total = weight.astype(np.result_type(weight.dtype, np.float32))
        rows, own = total if adapter.transposed else total.T, adapter.columns or range(len(b))
        rows[own.start : own.stop] += adapter.scale * (b @ a)
        yield total.astype(weight.dtype)

    merging = [adapter for adapter in adapters if adapter.mergeable]
    for item in merging:
        old = weights[item.weight]
        pieces = merged(item, old, weights.pop(item.a), weights.pop(item.b))
        weights[item.weight] = writing.Streamed(old.shape, old.dtype, pieces)
    gone = {name for item in merging for name in (item.a, item.b)}
    set_lora_scales(model, {n: x for n, x in lora_scales(model).items() if n not in gone})
    restored: dict[str, str] = {}
    for y, plain in (pair for item in merging for pair in item.plain.items()):
        restored[plain] = restored.get(y, y)
    sums = {y for item in merging for y in item.plain}
    for graph in edges.graphs(model.graph) if merging else ():
        body = [node for node in graph.node if sums.isdisjoint(node.output)]
        for node in body:
            node.output[:] = [restored.get(name, name) for name in node.output]
        nodes.replace_all(graph, edges.prune(body, [value.name for value in graph.output]))
