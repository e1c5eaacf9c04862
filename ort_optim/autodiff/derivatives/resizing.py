"""Operators that change an image's size."""

from __future__ import annotations

import numpy as np

from ort_optim.autodiff.derivatives.registry import derivative
from ort_optim.autodiff.tape import Node, Unsupported
from ort_optim.recorder import Tensor, count_up_to


def _floats(*values: float) -> np.ndarray:
    return np.array(values, np.float32)


@derivative("Resize")
def resize(node: Node, g: Tensor) -> Tensor:
    """Resizing is linear and axis by axis, so a resized identity gives each axis's matrix."""
    dims, options = node.dims(), dict(node.attributes)
    rank, policy = len(dims), options.pop("keep_aspect_ratio_policy", "stretch")
    axes = [axis % rank for axis in options.pop("axes", range(rank))]
    options["extrapolation_value"] = 0.0
    crops = options.get("coordinate_transformation_mode") == "tf_crop_and_resize"
    scales = node.constant(2) if node.has(2) and not node.has(3) else None
    # ORT skips a resize that keeps the whole shape, whatever its scales say.
    changes = (~node.shape().equals(g.op("Shape"))).cast(np.float32).op("ReduceMax") > 0

    common = _common_scale(node, policy, axes)

    for position, axis in enumerate(axes):
        if scales is not None and scales[position] == 1 and not crops:
            continue
        if node.has(3) and dims[axis] == node.output_dims[axis] and not crops:
            continue
        size, result = node.tape.vector([dims[axis]]), g.op("Shape", start=axis, end=axis + 1)
        steps = count_up_to(size)
        identity = steps.op("Unsqueeze", [1]).equals(steps).cast(np.float32)
        # The identity lies across channels and rows. Columns double, so that ORT skips nothing.
        given: list[Tensor | None] = [None, None, node.op("Concat", [1], size, result, [2], axis=0)]
        if not node.has(3):
            scale = node.input(2).op("Gather", [position])
            given[1:] = [node.op("Concat", _floats(1, 1), scale, _floats(2), axis=0)]
        elif common is not None:  # Sizes are rounded where scales' are cut, so the edge goes on.
            spare = (1 / common).op("Ceil").cast(np.int64)
            identity = identity.op("Pad", node.op("Concat", [0, 0, 0], spare, axis=0), mode="edge")
            given[1:] = [node.op("Concat", _floats(1, 1), common, _floats(2), axis=0)]
        if crops:
            low, high = (
                node.input(1).op("Gather", [at]) for at in (position, position + len(axes))
            )
            corners = _floats(0, 0), low, _floats(0, 1, 1), high, _floats(1)
            given[0] = node.op("Concat", *corners, axis=0)
        resized = identity.op("Unsqueeze", [0, 3]).op("Resize", *given, **options)
        weights = resized.op("Gather", np.int64(0), axis=3).op("Squeeze", [0])
        weights = weights if common is None else weights.op("Slice", [0], result, [1])
        same = steps.op("Unsqueeze", [1]).equals(count_up_to(result)).cast(np.float32)
        weights = changes.where(weights, same)
        if axis == rank - 1:
            g = g.op("MatMul", weights.op("Transpose"))
        else:
            shape = g.op("Shape")
            before, after = shape.op("Slice", [0], [axis]), shape.op("Slice", [axis + 1], [rank])
            rows = g.op("Reshape", before.op("Concat", result, [-1], axis=0))
            g = weights.op("MatMul", rows).op("Reshape", before.op("Concat", size, after, axis=0))
    return g


def _common_scale(node: Node, policy: str, axes: list[int]) -> Tensor | None:
    """That of a resize which keeps the aspect ratio, if its coordinates follow from it."""
    options, mode = node.attributes, node.attributes.get("coordinate_transformation_mode")
    if policy == "stretch" or not node.has(3):
        return None
    by_size = mode in ("align_corners", "tf_crop_and_resize")
    if options.get("antialias") or options.get("exclude_outside") or mode == "half_pixel_symmetric":
        raise Unsupported("it keeps the aspect ratio; give it the sizes that result")
    ratios = node.input(3).cast(np.float32) / node.shape().op("Gather", axes).cast(np.float32)
    return None if by_size else ratios.op("ReduceMin" if policy == "not_larger" else "ReduceMax")


@derivative("SpaceToDepth")
def space_to_depth(node: Node, g: Tensor) -> Tensor:
    return g.op("DepthToSpace", **node.attributes)


@derivative("DepthToSpace")
def depth_to_space(node: Node, g: Tensor) -> Tensor:
    block = node.attributes["blocksize"]
    g = g.op("SpaceToDepth", blocksize=block)
    if node.attributes.get("mode", "DCR") == "DCR":
        return g
    split = node.op("Concat", [0, block * block, -1], g.op("Shape", start=2), axis=0)
    return node.reshape_to(g.op("Reshape", split).op("Transpose", perm=[0, 2, 1, 3, 4]))
