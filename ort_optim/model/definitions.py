"""Nodes better said in other operators: ORT's fusions, and forms that mislead inference."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from ort_optim.graph.coalesce import filled
from ort_optim.model import attention_operators, layers, sequences
from ort_optim.model.body import Replacement, View
from ort_optim.model.shapes import explicit
from ort_optim.model.windows import Window
from ort_optim.recorder import Tensor, count_up_to

DEFINITIONS: dict[str, Callable[[View], Replacement]] = {
    "SequenceAt": sequences.element,
    "ConcatFromSequence": sequences.concatenated,
    "com.microsoft.Attention": attention_operators.attention,
    "com.microsoft.MultiHeadAttention": attention_operators.multi_head_attention,
    "com.microsoft.GroupQueryAttention": attention_operators.group_query_attention,
    "RotaryEmbedding": attention_operators.rotary_embedding,
    "com.microsoft.RotaryEmbedding": attention_operators.rotary_embedding,
}


def _defines(*op_types: str) -> Callable[[Callable[[View], Replacement]], object]:
    return lambda define: DEFINITIONS.update(dict.fromkeys(op_types, define))


def _plus(x: Tensor, bias: Tensor | None) -> Tensor:
    return x if bias is None else x + bias


@_defines("com.microsoft.Gelu", "com.microsoft.BiasGelu", "com.microsoft.FastGelu")
def _gelu(node: View) -> Tensor:
    return layers.activations.gelu(
        _plus(node.x, node.optional(1)), node.proto.op_type == "FastGelu"
    )


@_defines("Erfc")
def _erfc(node: View) -> Tensor:
    """ONNX has no such operator, but tf2onnx writes one for Keras's GELU."""
    return 1 - node.x.op("Erf")


@_defines("com.microsoft.QuickGelu")
def _quick_gelu(node: View) -> Tensor:
    return node.x * (node.x * node.attributes.get("alpha", 1.702)).op("Sigmoid")


def _root_mean_square(node: View, x: Tensor, scale: Tensor, epsilon: float) -> Tensor:
    axis, dims = node.attributes.get("axis", -1), node.known_dims()
    axes = list(range(axis, 0 if axis < 0 else len(dims or ())))
    epsilon = node.attributes.get("epsilon", epsilon)
    y = layers.norms.rms_norm(x.cast(np.float32), scale.cast(np.float32), epsilon, axes)
    return y.cast(scale.dtype)


@_defines("RMSNormalization", "SimplifiedLayerNormalization")
def _rms_normalization(node: View) -> Tensor | None:
    if node.attributes.get("axis", -1) >= 0 and node.known_dims() is None:
        return None
    return _root_mean_square(node, node.x, node.input(1), 1e-5)


@_defines("com.microsoft.SkipSimplifiedLayerNormalization")
def _skip_rms_normalization(node: View) -> list[Tensor | None]:
    total = _plus(node.x + node.input(1), node.optional(3))
    return [_root_mean_square(node, total, node.input(2), 1e-12), None, None, total]


def _layer_normalization(node: View, x: Tensor, scale: int) -> Tensor:
    epsilon = node.attributes.get("epsilon", 1e-12)
    return x.op("LayerNormalization", node.input(scale), node.optional(scale + 1), epsilon=epsilon)


@_defines("com.microsoft.SkipLayerNormalization")
def _skip_layer_normalization(node: View) -> list[Tensor | None]:
    total = _plus(node.x + node.input(1), node.optional(4))
    return [_layer_normalization(node, total, 2), None, None, total]


@_defines("com.microsoft.EmbedLayerNormalization")
def _embed_layer_normalization(node: View) -> list[Tensor]:
    positions = node.optional(8) if node.has(8) else count_up_to(node.x.op("Shape", start=1))
    total = node.input(2).op("Gather", node.x) + node.input(3).op("Gather", positions)
    if node.has(1):
        total = total + node.input(4).op("Gather", node.input(1))
    lengths = (node.input(7) if node.has(7) else node.x * 0).op("ReduceSum", [1], keepdims=0)
    return [_layer_normalization(node, total, 5), lengths, total]


@_defines("com.microsoft.FusedMatMul")
def _fused_matmul(node: View) -> Tensor | None:
    operands = []
    for index, side in enumerate("AB"):
        x, rank = node.input(index), len(node.known_dims(index) or ())
        if node.attributes.get(f"transBatch{side}") or not rank:
            return None
        if node.attributes.get(f"trans{side}") and rank > 1:
            x = x.op("Transpose", perm=[*range(rank - 2), rank - 1, rank - 2])
        operands.append(x)
    return node.op("MatMul", *operands) * node.attributes.get("alpha", 1.0)


@_defines("SoftmaxCrossEntropyLoss")
def _softmax_cross_entropy(node: View) -> list[Tensor]:
    log_p = node.x.op("LogSoftmax", axis=1)
    return [log_p.op("NegativeLogLikelihoodLoss", *node.inputs[1:], **node.attributes), log_p]


@_defines("Mish")
def _mish(node: View) -> Tensor:
    return node.x * node.x.op("Softplus").op("Tanh")


@_defines("ai.onnx.ml.Scaler")
def _scaler(node: View) -> Tensor:
    offset, scale = (np.float32(node.attributes[name]) for name in ("offset", "scale"))
    return (node.x.cast(np.float32) - offset) * scale


@_defines("ai.onnx.ml.ZipMap")
def _zip_map(node: View) -> Tensor:
    """Training and `predict` take the probabilities, and not a dictionary for each row."""
    return node.x


@_defines("Squeeze")
def _squeeze(node: View) -> Tensor | None:
    """ORT takes empty axes as none, and squeezes every 1. ONNX infers that nothing changes."""
    empty = node.has(1) and node.known_dims(1) == (0,)
    return node.x.op("Squeeze") if empty or node.attributes.get("axes") == [] else None


@_defines("ScatterND")
def _scatter_nd(node: View) -> Tensor | None:
    """On several threads, ORT's loses updates to a repeated index. `ScatterElements` does not."""
    reduction, depth = node.attributes.get("reduction", "none"), (node.known_dims(1) or ("",))[-1]
    if reduction == "none" or not isinstance(depth, int):
        return None
    indices, sizes = node.input(1).op("Reshape", [-1, depth]), node.x.op("Shape", end=depth)
    indices = (indices < 0).where(indices + sizes, indices)
    rows = node.recorder.constant(0, np.int64)
    for axis in range(depth):
        rows = rows * sizes.op("Gather", [axis]) + indices.op("Gather", [axis], axis=1)
    is_outside = ((indices < 0) | (indices >= sizes)).cast(np.int64).op("ReduceSum", [1]) > 0
    flat = node.x.op("Flatten", axis=depth)
    shape = indices.op("Shape", end=1).op("Concat", flat.op("Shape", start=1), axis=0)
    rows = is_outside.where(flat.op("Shape", end=1), rows).op("Expand", shape)
    updates = node.input(2).op("Reshape", shape, allowzero=1)
    y = flat.op("ScatterElements", rows, updates, reduction=reduction)
    return y.op("Reshape", node.x.op("Shape"))


@_defines("Transpose")
def _transpose(node: View) -> Tensor | None:
    """The newer exporter writes `table[ids]` behind one that moves nothing."""
    order = node.attributes.get("perm")
    return node.x.op("Identity") if order and order == sorted(order) else None


@_defines("Einsum")
def _einsum(node: View) -> Tensor | None:
    """Drop each axis of 1 that broadcasts: ONNX infers a label's size from its first operand."""
    shapes = [dims for i in range(len(node.inputs)) if (dims := node.known_dims(i)) is not None]
    if len(shapes) < len(node.inputs):
        return None
    terms, result = explicit(node.attributes["equation"], [len(dims) for dims in shapes])
    axes = [list(zip(*pair, strict=True)) for pair in zip(terms, shapes, strict=True)]
    wide = {label for operand in axes for label, size in operand if size != 1}
    ones = [[i for i, (label, size) in enumerate(a) if size == 1 and label in wide] for a in axes]
    if not any(ones):
        return None
    operands = [x.op("Squeeze", at) if at else x for x, at in zip(node.inputs, ones, strict=True)]
    kept = (
        "".join(c for i, c in enumerate(t) if i not in at)
        for t, at in zip(terms, ones, strict=True)
    )
    return node.op("Einsum", *operands, equation=f"{','.join(kept)}->{result}")


def _same_padding(x: Tensor, window: Window) -> Tensor:
    given = x.op("Shape", start=2)
    excess = (window.covered((given + (window.strides - 1)) // window.strides) - given).op("Max", 0)
    start = window.automatic_start(excess)
    return x.op("Pad", x.recorder.op("Concat", [0, 0], start, [0, 0], excess - start, axis=0))


@_defines("Conv")
def _convolution(node: View) -> Tensor | None:
    """Spell out the automatic padding on which runtimes disagree."""
    options, kernel = node.attributes, (node.known_dims(1) or ())[2:]
    sizes = [size for size in kernel if isinstance(size, int)]
    if not sizes or len(sizes) < len(kernel) or not (w := Window(options, sizes)).may_skip_a_start:
        return None
    return _same_padding(node.x, w).op("Conv", *node.inputs[1:], **options | {"auto_pad": "VALID"})


def _padded_average(node: View, window: Window) -> Tensor:
    """Likewise. ORT also forgets a pool's dilations when it works out the padding."""
    options = node.attributes | {"auto_pad": "VALID", "ceil_mode": 0}
    ones = filled(node.op("Concat", [1, 1], node.x.op("Shape", start=2), axis=0), 1.0)
    total, share = (
        _same_padding(x, window).op("AveragePool", **options)
        for x in (node.x, ones.cast(node.x.dtype))
    )
    return total if options.get("count_include_pad") else total / share


@_defines("MaxPool", "AveragePool", "LpPool")
def _pool(node: View) -> Tensor | None:
    """Say `ceil_mode` as padding.

    ONNX infers a last window that starts past the input's end, and older runtimes make one, or
    count what overhangs in an average.
    """
    options, dims = dict(node.attributes), node.known_dims()
    sizes = [size for size in (dims or ())[2:] if isinstance(size, int)]
    window = Window(options, options["kernel_shape"])
    if window.auto_pad.startswith("SAME"):
        is_unsure = window.may_skip_a_start or (window.dilations > 1).any()
        is_average = node.proto.op_type == "AveragePool"
        return _padded_average(node, window) if is_unsure and is_average else None
    if not options.pop("ceil_mode", 0) or any(node.proto.output[1:]):
        return None
    before, after = window.pads[: window.rank], window.pads[window.rank :]
    # Enough for a last window of any input, and too little for one that holds none of it.
    extra = np.maximum(np.minimum(window.strides, window.extent - after) - 1, 0)
    if len(sizes) == window.rank:  # Then just what that window needs.
        extra = np.maximum(
            extra - (sizes + before + after + extra - window.extent) % window.strides, 0
        )
    x, pads = node.x, np.r_[before, after + extra]
    if extra.any() and options.pop("count_include_pad", 0):  # The extra does not count.
        x, pads = x.op("Pad", np.r_[0, 0, before, 0, 0, after]), np.r_[0 * before, extra]
    if (pads >= np.tile(window.kernel, 2)).any():
        return None
    return x.op(node.proto.op_type, **options | {"pads": pads.tolist(), "auto_pad": "NOTSET"})
