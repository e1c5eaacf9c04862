"""ORT's attention operators, and rotary embeddings, in the primitives that `recognition/` reads.

A node with an input or an option that is not read here is left as it is.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

import numpy as np

from ort_optim.model import layers
from ort_optim.model.body import Check, View
from ort_optim.recorder import Tensor, count_up_to, split

_OPTIONS = {"num_heads", "scale", "mask_filter_value", "unidirectional"}
_GROUPED = {"num_heads", "kv_num_heads", "scale", "causal", "local_window_size", "softcap"}
_GROUPED |= {
    "do_rotary",
    "sliding_window_cache",
    "rotary_interleaved",
    "qk_norm_epsilon",
    "q_norm_epsilon",
    "k_norm_epsilon",
}
_SWAP = [0, 2, 1, 3]  # Between [batch, positions, heads, width] and heads first.
_ZERO, _HIDDEN = np.float32(0), np.float32(np.finfo(np.float32).min / 2)  # Two may be added.


def attention(node: View) -> list[Tensor] | None:
    """Spell out `Attention`, which has its own projection to queries, keys and values."""
    if not _is_plain(node, range(6), {*_OPTIONS, "qkv_hidden_sizes"}) or not _takes_mask(node, 3):
        return None
    joined = node.x.op("MatMul", node.input(1))
    joined = joined + node.input(2) if node.has(2) else joined
    parts = split(joined, 3, node.attributes.get("qkv_hidden_sizes"))
    past = [node.input(4).op("Gather", np.int64(i)) for i in range(2 * node.has(4))]
    y, *cache = _with_masks(node, parts, past, node.optional(3), node.optional(5))
    return [y, node.op("Concat", *(x.op("Unsqueeze", [0]) for x in cache), axis=0)]


def multi_head_attention(node: View) -> list[Tensor] | None:
    """Its keys and values may have their heads first already, and then take no bias."""
    ranks = [len(node.known_dims(i) or ()) if node.has(i) else 0 for i in range(3)]
    is_plain = _is_plain(node, range(8), _OPTIONS) and _takes_mask(node, 4)
    if ranks not in ([3, 3, 3], [3, 4, 4]) or not is_plain:
        return None
    parts = node.inputs[:3]
    if node.has(3):
        sizes = node.op("Concat", *(x.op("Shape", start=2) for x in parts), axis=0)
        biases = split(node.input(3), 3, sizes if ranks[1] == 3 else None)
        parts = [x + own if r == 3 else x for x, own, r in zip(parts, biases, ranks, strict=True)]
    past = [node.input(i) for i in (6, 7) if node.has(i)]
    return _with_masks(node, parts, past, node.optional(4), node.optional(5))


def _with_masks(
    node: View, parts: list[Tensor], past: list[Tensor], mask: Tensor | None, bias: Tensor | None
) -> list[Tensor]:
    """The result, the keys and the values. `mask` has lengths, or is 0 at hidden keys."""
    options, rank = node.attributes, node.body.shapes.rank
    queries, *cache = (
        x.cast(np.float32) if rank(x.name) == 4 else _heads_first(x, options["num_heads"])
        for x in parts
    )
    for index, earlier in enumerate(past):
        cache[index] = earlier.cast(np.float32).op("Concat", cache[index], axis=2)
    rows, columns = (x.op("Shape", start=2, end=3) for x in (queries, cache[0]))
    masks, places = [] if bias is None else [bias.cast(np.float32)], count_up_to(columns)
    if mask is not None:
        axes = rank(mask.name) or 1
        mask = mask.cast(np.int64).op("Unsqueeze", [1, 2, 3][: 4 - axes])
        fill = np.float32(options.get("mask_filter_value", -1e4))
        masks.append((mask > (places if axes == 1 else 0)).where(_ZERO, fill))
    if options.get("unidirectional"):
        own = count_up_to(rows) + (columns - rows if past else 0)
        masks.append((places <= own.op("Unsqueeze", [1])).where(_ZERO, _HIDDEN))
    return _attended(node, queries, cache, masks)


def group_query_attention(node: View) -> list[Tensor] | None:
    options, features = node.attributes, (node.known_dims() or ("",))[-1]
    is_simple = node.has(1) and not node.has(3) and not options.get("do_rotary")
    is_sized = isinstance(features, int)
    if not _is_plain(node, {*range(11), 14, 15}, _GROUPED) or not (is_sized or is_simple):
        return None
    counts = [options["num_heads"], options["kv_num_heads"], options["kv_num_heads"]]
    width = int(features) // (counts[0] if node.has(1) else sum(counts)) if is_sized else -1
    parts = node.inputs[:3] if node.has(1) else split(node.x, 3, [n * width for n in counts])
    parts = [_heads_first(x, count, width) for x, count in zip(parts, counts, strict=True)]
    for index in (index for index in (0, 1) if node.has(14 + index)):
        epsilon = options.get(f"{'qk'[index]}_norm_epsilon", options.get("qk_norm_epsilon", 1e-6))
        scale = node.input(14 + index).cast(np.float32)
        parts[index] = layers.norms.rms_norm(parts[index], scale, epsilon)

    batch, rows = (node.x.op("Shape", start=axis, end=axis + 1) for axis in (0, 1))
    earlier = node.input(6).cast(np.int64).op("Reshape", [1]) - rows
    if options.get("sliding_window_cache"):
        message = (
            "a cache that keeps only a window of tokens must be empty; export the model to use it"
        )
        node.body.checks.append(Check((earlier.sum() > 0).name, node.y.name, ValueError, message))
    own, places, real = _positions(node, rows, earlier)
    if options.get("do_rotary"):
        at = node.input(9) if node.has(9) else own
        tables = [node.input(index).op("Gather", at).cast(np.float32) for index in (7, 8)]
        half = (node.known_dims(7) or ("",))[-1]
        if not isinstance(half, int):
            return None
        for index in (0, 1):
            interleaved = options.get("rotary_interleaved")
            parts[index] = _rotated(parts[index], tables, half, 2 * half < width, interleaved)
    for index in (1, 2) if node.has(3) else ():
        # A cache may have room to spare, or be empty with a width of 0.
        sizes = batch.op("Concat", counts[1:2], earlier, [width], axis=0)
        past = node.input(2 + index).cast(np.float32).op("Slice", [0], earlier, [2])
        parts[index] = past.op("Reshape", sizes, allowzero=1).op("Concat", parts[index], axis=2)

    seen, places = (x.op("Unsqueeze", [1, 2]) for x in (real, places))
    own = own.op("Unsqueeze", [1, 3])
    if options.get("causal", 1):
        seen &= places <= own
    if (window := options.get("local_window_size", -1)) > 0:
        seen &= places > own - window
    masks = [node.input(10).cast(np.float32)] if node.has(10) else []
    return _attended(node, parts[0], parts[1:], [*masks, seen.where(_ZERO, _HIDDEN)])


def _positions(node: View, rows: Tensor, earlier: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For each sample: where its queries stand, where its keys do, and which keys are no padding.

    The operator takes lengths, and so knows only padding at the end. Where those are sums of a
    mask, we read the mask itself, which may have its padding at the start.
    """
    less_one = node.source(5, "Sub", past=("Identity", "Cast", "Reshape", "Squeeze"))
    one = less_one.constant(1) if less_one else None
    total = less_one.source(0, "ReduceSum") if less_one and np.all(one == 1) else None
    new, old = (count_up_to(size).op("Unsqueeze", [0]) for size in (rows, earlier))
    if total and len(total.known_dims() or ()) == 2:
        real = total.x.op("Reshape", node.x.op("Shape", end=1).op("Concat", rows + earlier, axis=0))
        return new + earlier, old.op("Concat", new + earlier, axis=1), real.cast(np.int64) > 0
    lengths = node.input(5).cast(np.int64).op("Reshape", [-1, 1]) + 1
    starts = (earlier > 0).where(lengths - rows, 0)
    old, new = old + 0 * starts, new + starts
    return new, old.op("Concat", new, axis=1), (old < starts).op("Concat", new < lengths, axis=1)


def _is_plain(node: View, inputs: Collection[int], options: Collection[str]) -> bool:
    """Whether it has no other inputs and options than these, and does not give its scores."""
    unset: list[object] = [0, -1, "NONE", []]
    return (
        all(index in inputs for index, name in enumerate(node.proto.input) if name)
        and all(name in options for name, value in node.attributes.items() if value not in unset)
        and not any(node.proto.output[3:])
    )


def _takes_mask(node: View, index: int) -> bool:
    return not node.has(index) or len(node.known_dims(index) or ()) in (1, 2, 3)


def _heads_first(x: Tensor, count: int, width: int = -1) -> Tensor:
    return x.cast(np.float32).op("Reshape", [0, 0, count, width]).op("Transpose", perm=_SWAP)


def _attended(
    node: View, queries: Tensor, cache: Sequence[Tensor], masks: Sequence[Tensor]
) -> list[Tensor]:
    """The result, and then `cache`: the keys and the values."""
    options, heads = node.attributes, node.attributes["num_heads"]
    (keys, values), shared = cache, options.get("kv_num_heads", heads)
    if shared != heads:
        keys, values = (
            x.op("Unsqueeze", [2]).op("Expand", [heads // shared, 1, 1]).op("Reshape", sizes)
            for x in cache
            for sizes in [node.op("Concat", [0, heads], x.op("Shape", start=2), axis=0)]
        )
    width = queries.op("Shape", start=3).cast(np.float32)
    scale = options.get("scale") or width.sqrt().op("Reciprocal")
    scores = queries.op("MatMul", keys.op("Transpose", perm=[0, 1, 3, 2])) * scale
    if cap := options.get("softcap"):
        scores = (scores / cap).op("Tanh") * cap
    for mask in masks:
        scores += mask
    y = scores.op("Softmax", axis=-1).op("MatMul", values).op("Transpose", perm=_SWAP)
    y = y.op("Reshape", node.x.op("Shape", end=2).op("Concat", [-1], axis=0))  # Whatever the masks.
    return [x.cast(node.x.dtype) for x in (y, *cache)]


def rotary_embedding(node: View) -> Tensor | None:
    """Rotate [batch, heads, positions, width], or [batch, positions, features]."""
    at, *caches = (1, 2, 3) if node.proto.domain else (3, 1, 2)  # ORT's order, or ONNX's.
    dims, half = node.known_dims() or (), (node.known_dims(caches[0]) or ("",))[-1]
    options, rank = node.attributes, len(node.known_dims(at) or ()) if node.has(at) else None
    if len(dims) < 3 or not isinstance(half, int) or rank == 0:
        return None
    if options.get("is_packed_batching") or options.get("scale", 1) != 1:
        return None
    x, is_partial = node.x, options.get("rotary_embedding_dim")
    if len(dims) == 3:
        heads = [options["num_heads"], -1] if is_partial else [-1, 2 * half]
        x = x.op("Reshape", [0, 0, *heads]).op("Transpose", perm=_SWAP)
    tables = [node.input(index) for index in caches]
    if rank:  # With one axis, it is the first position.
        after = count_up_to(x.op("Shape", start=2, end=3)) if rank == 1 else None
        positions = node.input(at) if after is None else node.input(at) + after
        tables = [own.op("Gather", positions) for own in tables]
    y = _rotated(x, tables, half, is_partial, options.get("interleaved"))
    return y.op("Transpose", perm=_SWAP).op("Reshape", [0, 0, -1]) if len(dims) == 3 else y


def _rotated(
    x: Tensor, tables: Sequence[Tensor], half: int, is_partial: object, interleaved: object
) -> Tensor:
    """`x` has its heads first, and the cosines and sines are [..., positions, half]."""
    cos, sin = (own.op("Concat", own, axis=-1).op("Unsqueeze", [-3]) for own in tables)
    rest = x.op("Slice", [2 * half], [2**63 - 1], [3])
    x = x.op("Slice", [0], [2 * half], [3]) if is_partial else x
    y = layers.attention.rotary_embedding(_dealt(x, 2) if interleaved else x, cos, sin)
    y = _dealt(y, half) if interleaved else y
    return y.op("Concat", rest, axis=-1) if is_partial else y


def _dealt(x: Tensor, piles: int) -> Tensor:
    """The last axis, dealt onto so many piles, which then follow one another."""
    x = x.op("Reshape", [0, 0, 0, -1, piles]).op("Transpose", perm=[0, 1, 2, 4, 3])
    return x.op("Reshape", [0, 0, 0, -1])
