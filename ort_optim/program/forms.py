"""Other forms of the operators that a GPU's provider would leave to the CPU."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TypeAlias

import numpy as np

from ort_optim.autodiff.derivatives import recurrent
from ort_optim.ir import nodes
from ort_optim.model import storage
from ort_optim.model.bags import UP_TO_THE_LAST_BAG
from ort_optim.model.body import Replacement, View
from ort_optim.model.randomness import DRAWS
from ort_optim.model.windows import Window, placed
from ort_optim.recorder import Tensor, count_up_to, size_of

Forms: TypeAlias = Mapping[str, Callable[[View], Replacement]]

_MOST_TURNS = 1024  # Of a Scan that is unrolled.


def _recurrent(node: View) -> list[Tensor] | None:
    if node.attributes.get("layout"):
        return None
    return recurrent.as_scans(node, *map(node.optional, range(len(node.proto.input))))


def _beyond_cudnn(node: View) -> list[Tensor] | None:
    options = node.attributes
    is_odd = node.has(7) or options.keys() & {"activations", "clip"} or options.get("input_forget")
    is_odd = is_odd or (node.proto.op_type == "GRU" and not options.get("linear_before_reset"))
    return _recurrent(node) if is_odd else None


def _unrolled(node: View) -> list[Tensor] | None:
    """A Scan of a fixed length, as a copy of its body for each turn."""
    options, recorder, given = node.attributes, node.recorder, node.inputs
    graph, count = options["body"], len(given) - options["num_scan_inputs"]
    turns = (node.known_dims(count) or ("",))[0]
    if any(options.get("scan_input_axes", ())) or any(options.get("scan_output_axes", ())):
        return None
    if not isinstance(turns, int) or not 0 < turns <= _MOST_TURNS or graph.initializer:
        return None
    states, emitted = given[:count], list[list[Tensor]]()
    backwards = options.get("scan_input_directions") or [0] * (len(given) - count)
    for turn in range(turns):
        pairs = zip(given[count:], backwards, strict=True)
        items = [x.op("Gather", np.int64(turns - 1 - turn if back else turn)) for x, back in pairs]
        names = {own.name: x.name for own, x in zip(graph.input, states + items, strict=True)}
        recorder.nodes.extend(nodes.renamed(graph.node, recorder, names, recorder.claim("turn")))
        results = [recorder.tensor(names.get(v.name, v.name), np.float32) for v in graph.output]
        states = results[:count]
        emitted.append([x.op("Unsqueeze", [0]) for x in results[count:]])
    backwards = options.get("scan_output_directions") or [0] * len(emitted[0])
    series = zip(zip(*emitted, strict=True), backwards, strict=True)
    return states + [node.op("Concat", *own[:: 1 - 2 * back], axis=0) for own, back in series]


def _lp_pool(node: View) -> Tensor | None:
    options = dict(node.attributes)
    p, size = options.pop("p", 2), float(np.prod(options["kernel_shape"]))
    if options.pop("ceil_mode", 0) or set(options.pop("dilations", [1])) != {1}:
        return None
    return ((abs(node.x) ** p).op("AveragePool", count_include_pad=1, **options) * size) ** (1 / p)


def _rounded(x: Tensor) -> Tensor:
    """To the nearest even integer at a tie, as `Round` does."""
    near = (x + 0.5).op("Floor")
    return (near - x).equals(0.5).where((near * 0.5).op("Floor") * 2, near)


def _quantized_on_the_fly(node: View) -> list[Tensor]:
    low, high = (node.x.op(f"Reduce{own}", keepdims=0).op(own, 0.0) for own in ("Min", "Max"))
    scale = high.equals(low).where(1.0, (high - low) / 255)
    zero = _rounded((-low / scale).op("Clip", 0.0, 255.0))
    codes = (_rounded(node.x / scale) + zero).op("Clip", 0.0, 255.0)
    return [codes.cast(np.uint8), scale, zero.cast(np.uint8)]


def _integer_product(node: View) -> Tensor | None:
    """Its sums are rounded past 2^24, as the float32 that is made of them next would be."""
    if node.has(2) and node.known_dims(2) not in ((), (1,)):
        return None
    a, b = (
        node.input(i).cast(np.float32) - node.input(i + 2).cast(np.float32)
        if node.has(i + 2)
        else node.input(i).cast(np.float32)
        for i in (0, 1)
    )
    return a.op("MatMul", b).cast(np.int32)


def _all_ids(node: View) -> Tensor | None:
    """The host would have to fetch the last offset. A check refuses any ids past it."""
    return node.x if UP_TO_THE_LAST_BAG in node.proto.name else None


def _padded_integers(node: View) -> Tensor | None:
    """In two halves, each of which float64 holds exactly."""
    if node.x.dtype.kind != "i":
        return None
    value = node.input(2) if node.has(2) else node.recorder.constant(0, np.int64)
    whole = [x.cast(np.int64) for x in (node.x, value)]
    halves = [x // 2**31 for x in whole], [x - x // 2**31 * 2**31 for x in whole]
    axes = [node.input(3)] if node.has(3) else []
    high, low = (
        x.cast(np.float64)
        .op("Pad", node.input(1), fill.cast(np.float64), *axes, **node.attributes)
        .cast(np.int64)
        for x, fill in halves
    )
    return (high * 2**31 + low).cast(node.x.dtype)


_RECURRENT = ("RNN", "GRU", "LSTM")
_ON_ANY_GPU: Forms = {
    "LpPool": _lp_pool,
    "DynamicQuantizeLinear": _quantized_on_the_fly,
    "MatMulInteger": _integer_product,
}
_WITHOUT_LOOPS: Forms = {"Scan": _unrolled, **dict.fromkeys(_RECURRENT, _recurrent)}
ON_CUDA: Forms = {
    **_ON_ANY_GPU,
    "Slice": _all_ids,
    "Pad": _padded_integers,
    **dict.fromkeys(_RECURRENT, _beyond_cudnn),
}
CAPTURED: Forms = {**ON_CUDA, **_WITHOUT_LOOPS}


def _fill(node: View) -> Tensor | None:
    given = node.attributes.get("value")
    value = np.zeros((), np.float32) if given is None else storage.read(given).reshape(())
    return node.op("Expand", value, node.x) if value.dtype.kind in "fb" else None


def _log_softmax(node: View) -> Tensor:
    axes = [node.attributes.get("axis", -1)]
    shifted = node.x - node.x.op("ReduceMax", axes)
    return shifted - shifted.exp().op("ReduceSum", axes).log()


def _max_pool(node: View) -> list[Tensor] | None:
    """With the position of the first largest value of each window."""
    options, x = node.attributes, node.x
    if not any(node.proto.output[1:]) or options.get("storage_order"):
        return None
    window, y = Window(options, options["kernel_shape"]), x.op("MaxPool", **options)
    sizes, extent = x.op("Shape", start=2), window.covered(y.op("Shape", start=2))
    start, plane = window.start(extent - sizes), size_of(sizes)

    def taps(planes: Tensor) -> Tensor:
        return window.unfolded(placed(planes, start, extent).op("Unsqueeze", [0]), 0)

    # Earlier places count for more, and the padding for nothing.
    places = node.op("Range", plane.cast(np.float32), 0.0, -1.0)
    places = places.op("Reshape", node.op("Concat", [1, 1], sizes, axis=0))
    best = taps(x).equals(y).where(taps(places), 1.0).op("ReduceMax", [0], keepdims=0)
    ends = (count_up_to(size_of(x.op("Shape", end=2))) + 1) * plane
    ends = ends.op("Reshape", x.op("Shape", end=2).op("Concat", [1] * window.rank, axis=0))
    return [y, (ends.cast(np.int32) - best.cast(np.int32)).cast(np.int64)]


def _in_32_bits(node: View) -> Tensor | None:
    """The hash of random numbers, whose arithmetic is all modulo 2^32."""
    (a, b), op_type = node.inputs, node.proto.op_type
    if DRAWS in node.proto.name and b.dtype == np.int64:
        counter = node.source(1, "Range")
        assert counter
        b = node.op("Range", *(x.cast(np.int32) for x in counter.inputs))
    elif {a.dtype.name, b.dtype.name} != {"uint32", "int64"}:
        return None
    return (
        a if op_type == "Mod" else a.cast(np.uint32).op(op_type, b.cast(np.uint32)).op("Identity")
    )


def _through_floats(node: View) -> list[Tensor] | None:
    """For the operators that only move or compare values, and take no booleans."""
    if node.x.dtype != np.bool_:
        return None
    copy, op_type = nodes.copy(node.proto), node.proto.op_type
    for index, x in enumerate(map(node.optional, range(len(copy.input)))):
        if x is not None and x.dtype == np.bool_:
            copy.input[index] = x.cast(np.float32).name
    dtype = np.bool_ if op_type == "Equal" else np.float32
    results = [node.recorder.fresh(op_type.lower(), dtype) for _ in copy.output]
    copy.output[:] = [x.name for x in results]
    node.recorder.nodes.append(copy)
    return [x.cast(np.bool_) for x in results]


def _space_to_depth(node: View) -> Tensor:
    size, x = node.attributes["blocksize"], node.x
    rows, columns = (x.op("Shape", start=axis, end=axis + 1) // size for axis in (2, 3))
    blocks = x.op("Reshape", node.op("Concat", [0, 0], rows, [size], columns, [size], axis=0))
    blocks = blocks.op("Transpose", perm=[0, 3, 5, 1, 2, 4])
    return blocks.op("Reshape", node.op("Concat", [0, -1], rows, columns, axis=0))


def _compress(node: View) -> Tensor | None:
    places = node.input(1).op("NonZero", dtype=np.int64).op("Reshape", [-1])
    return node.x.op("Gather", places, **node.attributes) if node.attributes else None


def _total(node: View) -> Tensor:
    first, *others = node.inputs
    total = sum(others, first)
    return total / len(node.inputs) if node.proto.op_type == "Mean" else total


_MOVING = "Concat Slice Split Squeeze Transpose Tile Trilu Pad GatherND GatherElements Equal"
ON_WEBGPU: Forms = {
    **_ON_ANY_GPU,
    **_WITHOUT_LOOPS,
    **dict.fromkeys(("Add", "Mul", "Div", "Mod"), _in_32_bits),
    **dict.fromkeys(_MOVING.split(), _through_floats),
    **dict.fromkeys(("Sum", "Mean"), _total),
    "ConstantOfShape": _fill,
    "LogSoftmax": _log_softmax,
    "MaxPool": _max_pool,
    "Compress": _compress,
    "SpaceToDepth": _space_to_depth,
    "Size": lambda node: size_of(node.x.op("Shape")),
    "Or": lambda node: ~(~node.x & ~node.input(1)),
    "Xor": lambda node: ~node.x.equals(node.input(1)),
    "IsNaN": lambda node: ~node.x.equals(node.x),
    "Sign": lambda node: (node.x > 0).cast(node.x.dtype) - (node.x < 0).cast(node.x.dtype),
    "Round": lambda node: _rounded(node.x),
    "Softsign": lambda node: node.x / (1 + abs(node.x)),
}
