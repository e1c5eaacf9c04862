"""Convolutions and pools, in any number of dimensions."""

from __future__ import annotations

import numpy as np

from ort_optim.autodiff.derivatives.registry import derivative
from ort_optim.autodiff.tape import Node, Unsupported
from ort_optim.graph.coalesce import filled
from ort_optim.model.windows import Window, placed
from ort_optim.recorder import Tensor, count_up_to, size_of


def _window(node: Node) -> Window:
    kernel = node.attributes.get("kernel_shape") or node.dims(1)[2:]
    if not all(isinstance(size, int) for size in kernel):
        raise Unsupported("its kernel has no fixed size; give the node a kernel_shape")
    return Window(node.attributes, kernel)  # type: ignore[arg-type]


def _spatial(x: Tensor) -> Tensor:
    return x.op("Shape", start=2)


def _padding(node: Node, window: Window, g: Tensor) -> Tensor:
    if window.may_skip_a_start:
        raise Unsupported("runtimes disagree on where its windows start; give it explicit pads")
    excess = window.covered(_spatial(g)) - node.shape().op("Slice", [2], [2**62])
    return window.start(excess)


def _kernel_gradient(
    node: Node, wide: Tensor, narrow: Tensor, window: Window, groups: int
) -> Tensor:
    """Correlate the padded side of a convolution with the other.

    On a CPU that is a convolution with the batch as channels. Its filter is as large as an image,
    which a GPU's libraries are not made for: there it is one product with the unfolded windows.
    """
    spatial = list(range(2, 2 + window.rank))
    if node.tape.on_gpu:
        planes, rows = (x.op("Transpose", perm=[1, 0, *spatial]) for x in (wide, narrow))
        grouped = node.op("Concat", [groups, 1, -1], planes.op("Shape", start=1), axis=0)
        taps, length = int(window.kernel.prod()), size_of(rows.op("Shape", start=1))
        sizes = node.op("Concat", [groups, -1], length.op("Reshape", [1]), axis=0)
        columns = window.unfolded(planes.op("Reshape", grouped), 1).op("Reshape", sizes)
        sums = rows.op("Reshape", sizes).op("MatMul", columns.op("Transpose", perm=[0, 2, 1]))
        by_tap = sums.op("Reshape", [0, 0, taps, -1]).op("Transpose", perm=[0, 1, 3, 2])
        return node.reshape_to(by_tap, 1)
    sizes = wide.op("Shape")
    batch, rest = sizes.op("Slice", [0], [1]), _spatial(wide)
    each = sizes.op("Slice", [1], [2]) // groups
    if groups == 1:
        images = wide.op("Transpose", perm=[1, 0, *spatial])
    else:
        split = wide.op("Reshape", batch.op("Concat", [groups], each, [-1], axis=0))
        merged = each.op("Concat", batch * groups, rest, axis=0)
        images = split.op("Transpose", perm=[2, 1, 0, 3]).op("Reshape", merged)
    swapped = {"strides": window.dilations.tolist(), "dilations": window.strides.tolist()}
    filters = narrow.op("Transpose", perm=[1, 0, *spatial])
    return images.op("Conv", filters, group=groups, **swapped).op(
        "Transpose", perm=[1, 0, *spatial]
    )


def _bias_gradient(g: Tensor, window: Window) -> Tensor:
    return g.op("ReduceSum", [0, *range(2, 2 + window.rank)], keepdims=0)


@derivative("Conv")
def convolution(node: Node, g: Tensor) -> list[Tensor]:
    window, groups = _window(node), node.attributes.get("group", 1)
    start = _padding(node, window, g)
    spread = g.op("ConvTranspose", node.input(1), group=groups, **window.steps)
    dx = placed(spread, 0 - start, node.shape().op("Slice", [2], [2**62]))
    padded = placed(node.x, start, window.covered(_spatial(g)))
    return [dx, _kernel_gradient(node, padded, g, window, groups), _bias_gradient(g, window)]


@derivative("ConvTranspose")
def transposed_convolution(node: Node, g: Tensor) -> list[Tensor]:
    window, groups = _window(node), node.attributes.get("group", 1)
    extent = window.covered(_spatial(node.x))
    excess = extent + (node.attributes.get("output_padding") or [0]) - _spatial(g)
    start = window.automatic_start if "output_shape" in node.attributes else window.start
    padded = placed(g, start(excess), extent)
    dx = padded.op("Conv", node.input(1), group=groups, **window.steps)
    return [dx, _kernel_gradient(node, padded, node.x, window, groups), _bias_gradient(g, window)]


def _spread(node: Node, window: Window, g: Tensor) -> Tensor:
    """Give each position the sum of `g` over the windows that hold it."""
    planes = g.op("Reshape", g.recorder.op("Concat", [-1, 1], _spatial(g), axis=0))
    spread = planes.op("ConvTranspose", np.ones([1, 1, *window.kernel], np.float32), **window.steps)
    sizes = node.shape().op("Slice", [2], [2**62])
    return node.reshape_to(placed(spread, 0 - _padding(node, window, g), sizes))


@derivative("AveragePool")
def average_pool(node: Node, g: Tensor) -> Tensor:
    """A window's divisor is what the operator makes of ones, over the number that it holds."""
    window = _window(node)
    sizes = node.op("Concat", [1, 1], node.shape().op("Slice", [2], [2**62]), axis=0)
    ones, kernel = filled(sizes, 1.0), np.ones([1, 1, *window.kernel], np.float32)
    padded = placed(ones, _padding(node, window, g), window.covered(_spatial(g)))
    held = padded.op("Conv", kernel, **window.steps).op("Max", 1.0)
    return _spread(node, window, g * (node.again(ones) / held))


@derivative("LpPool")
def lp_pool(node: Node, g: Tensor) -> Tensor:
    p = node.attributes.get("p", 2)
    share = node.y.equals(0).where(0, g / node.y ** (p - 1))
    return _spread(node, _window(node), share) * node.x.op("Sign") * abs(node.x) ** (p - 1)


@derivative("MaxPool")
def max_pool(node: Node, g: Tensor) -> Tensor:
    """The first largest value of a window gets its gradient."""
    recorder, options = node.recorder, node.attributes | {"storage_order": 0}
    results = [recorder.fresh("largest", np.float32), recorder.fresh("positions", np.int64)]
    recorder.node("MaxPool", [node.x], results, **options)
    zeros, positions, g = (tensor.op("Reshape", [-1]) for tensor in (node.zeros(), results[1], g))
    return node.reshape_to(zeros.op("ScatterElements", positions, g, reduction="add"))


@derivative("MaxUnpool")
def max_unpool(node: Node, g: Tensor) -> Tensor:
    return g.op("Reshape", [-1]).op("Gather", node.input(1))


@derivative("GlobalMaxPool")
def global_max_pool(node: Node, g: Tensor) -> Tensor:
    flat, g = node.x.op("Reshape", [0, 0, -1]), g.op("Reshape", [0, 0, 1])
    first = flat.op("ArgMax", axis=2, dtype=np.int64)
    return node.reshape_to(filled(flat.op("Shape"), 0.0).op("ScatterElements", first, g, axis=2))


@derivative("GlobalLpPool")
def global_lp_pool(node: Node, g: Tensor) -> Tensor:
    p = node.attributes.get("p", 2)
    return node.y.equals(0).where(0, g * node.x.op("Sign") * (abs(node.x) / node.y) ** (p - 1))


@derivative("Col2Im")
def columns_to_image(node: Node, g: Tensor) -> Tensor:
    """A convolution with each unit kernel takes the blocks out again."""
    block = node.input(2)
    steps = count_up_to(block.op("ReduceProd"))
    units = steps.op("Unsqueeze", [1]).equals(steps).cast(np.float32)
    planes = g.op("Reshape", node.op("Concat", [-1, 1], node.input(1), axis=0))
    kernels = units.op("Reshape", node.op("Concat", [-1, 1], block, axis=0))
    return node.reshape_to(planes.op("Conv", kernels, **node.attributes))
