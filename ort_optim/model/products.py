"""Find a model's products with stored matrices, and the modules that they come from."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np
import onnx

from ort_optim.ir import edges, nodes
from ort_optim.model import storage
from ort_optim.model.notes import Notes, call_of

_CARRIERS = ("Identity", "Cast", "Transpose", "DequantizeLinear", "QuantizeLinear")
_QUANTIZED = re.compile(r"_(Q[248]|Bnb4|quantized|quant|DQ_Q[48])$")  # What ORT's tools append.
_BY_GENAI = re.compile(r"\.MatMul\.q?weight$")


@dataclass(frozen=True)
class Product:
    """`y` is `gain * x @ W` and any bias, where `W`, of `shape`, is `weight` or its transpose.

    `module` is PyTorch's name for the layer, or "" if the file does not tell. If `W` packs several
    layers, that one has the `columns`.
    """

    name: str
    x: str
    y: str
    weight: str
    shape: tuple[int, int]
    dtype: np.dtype
    transposed: bool = False
    alone: bool = False  # Whether the weight is a float that reaches nothing else on its way.
    x_transposed: bool = False
    gain: float = 1.0
    module: str = ""
    columns: range | None = None


class Products:
    """Those of a model, in `all`, inside `If` too."""

    def __init__(self, model: onnx.ModelProto, arrays: Mapping[str, np.ndarray]) -> None:
        graph, self._arrays, self._notes = model.graph, arrays, Notes(model)
        body = list(edges.flattened(graph.node))
        self._writers = {name: node for node in body for name in node.output}
        self.readers = defaultdict[str, list[onnx.NodeProto]](list)
        for node in body:
            for name in edges.reads(node):
                self.readers[name].append(node)
        self._shapes = {t.name: tuple(t.dims) for g in edges.graphs(graph) for t in g.initializer}
        self._shapes |= {name: array.shape for name, array in arrays.items()}
        data = (value.name for value in graph.input if value.name not in self._shapes)
        self._from_data = edges.computed_from(body, data)
        self.all = [
            replace(own, module=self._module(node, own))
            for node in body
            if (own := self._product(node))
        ]
        self._operands = {own.x for own in self.all}

    def _type_of(self, name: str) -> np.dtype:
        return self._arrays[name].dtype if name in self._arrays else np.dtype(np.float32)

    def _after(self, name: str, op_type: str) -> str:
        found = self.readers[name]
        return found[0].output[0] if [node.op_type for node in found] == [op_type] else ""

    def _product(self, node: onnx.NodeProto) -> Product | None:
        op_type = nodes.operator(node)
        if op_type in ("com.microsoft.MatMulNBits", "com.microsoft.MatMulBnb4"):
            (x, weight, scales), options = node.input[:3], nodes.attributes(node)
            sizes = (options["K"], options["N"])[:: 1 if options.get("transB", 1) else -1]
            return Product(node.name, x, node.output[0], weight, sizes, self._type_of(scales))
        if op_type not in ("MatMul", "Gemm", "MatMulInteger"):
            return None
        (x, weight), y, options = node.input[:2], node.output[0], nodes.attributes(node)
        transposed, alone, dtype, writers = bool(options.get("transB")), True, None, self._writers
        while (carrier := writers.get(weight)) is not None and carrier.op_type in _CARRIERS:
            alone &= len(self.readers[weight]) == 1 and "Quantize" not in carrier.op_type
            weight, settings = carrier.input[0], nodes.attributes(carrier)
            transposed ^= carrier.op_type == "Transpose" and settings.get("perm") != [0, 1]
            if dtype is None and carrier.op_type == "Cast":
                dtype = storage.DTYPES.get(settings["to"])
            elif dtype is None and carrier.op_type == "DequantizeLinear":
                dtype = self._type_of(carrier.input[1])
        if len(shape := self._shapes.get(weight, ())) != 2 or 0 in shape:
            return None  # One that is empty waits for an adapter file.
        if op_type == "MatMulInteger":  # As `onnxruntime.quantization.quantize_dynamic` writes it.
            y, dtype = self._after(self._after(y, "Cast"), "Mul"), np.dtype(np.float32)
            if not y or x not in writers or writers[x].op_type != "DynamicQuantizeLinear":
                return None
            x = writers[x].input[0]
        return Product(
            node.name, x, y, weight, (shape[transposed], shape[not transposed]),
            self._type_of(weight) if dtype is None else dtype, transposed,
            alone and weight in self._arrays and self._arrays[weight].dtype in storage.FLOATS,
            bool(options.get("transA")), options.get("alpha", 1.0),
        )  # fmt: skip

    def _module(self, node: onnx.NodeProto, product: Product) -> str:
        """Exporters rename a matrix that they transpose. Its bias, a note or the node may tell."""
        stem = _QUANTIZED.sub("", product.weight)
        if _BY_GENAI.search(stem):
            return _BY_GENAI.sub("", stem).replace(".attn.", ".self_attn.")
        if (call := call_of(node)) and call.module and call.operator in ("linear", "addmm"):
            return call.module
        is_shared = len({own.op_type for own in self.readers[product.weight]}) > 1  # As tied.
        added = [own for own in self.readers[product.y] if own.op_type == "Add"][:1]
        names = [name for own in (node, *added) for name in own.input if name.endswith(".bias")]
        names += [] if is_shared else [stem, *self._notes.sources(stem)]
        for name in (name for name in names if name.endswith((".weight", ".bias"))):
            return name.rpartition(".")[0]
        # The older exporter calls the node `/layers/layers.0/query/MatMul`.
        prefix, *scopes = node.name.split("/")[:-1] or [""]
        own = (
            a for a, b in zip(scopes, [*scopes, ""][1:], strict=True) if b[: len(a) + 1] != a + "."
        )
        return (prefix + ".".join(own)) if scopes else ""

    def parts(self, product: Product) -> Iterator[Product]:
        """The queries, keys and values, if onnxruntime-genai has packed them into this one."""
        if not product.module.endswith("qkv_proj"):
            return
        reader = product.y  # A bias, a split and norms may come before the attention.
        while "kv_num_heads" not in (heads := nodes.attributes(self._writers[reader])):
            if reader in self._operands or not self.readers[reader]:
                return
            reader = self.readers[reader][0].output[0]
        counts = np.cumsum([0, heads["num_heads"], *[heads["kv_num_heads"]] * 2])
        ends = (counts * product.shape[1] // counts[-1]).tolist()
        for letter, start, stop in zip("qkv", ends, ends[1:], strict=False):
            module = f"{product.module.removesuffix('qkv_proj')}{letter}_proj"
            yield replace(product, module=module, columns=range(start, stop))

    def is_output_layer(self, product: Product) -> bool:
        """Whether its result meets no other product, and no other activation as a residual does."""
        reached, waiting, read = {product.y}, [product.y], set[str]()
        while waiting:
            if (name := waiting.pop()) in self._operands:
                return False
            for node in (own for own in self.readers[name] if own.op_type not in ("Shape", "Size")):
                read.update(edges.reads(node))
                waiting += set(node.output) - reached
                reached.update(node.output)
        return not read & self._from_data - reached
