"""What becomes of each of a model's tensors, and why, as text."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ort_optim.autodiff import Forward, Gradients, Rows
from ort_optim.autodiff.criteria import Criterion
from ort_optim.ir import edges
from ort_optim.model import storage
from ort_optim.printing import shape_text, size_text, table


class Summary(str):
    """Text that also shows as such at a prompt."""

    def __repr__(self) -> str:
        return str(self)


def gradient_kinds(gradients: Gradients) -> dict[str, str]:
    def kind(g: object) -> str:
        if not isinstance(g, Rows):
            return "dense"
        padding = "" if g.padding_idx is None else f", padding_idx={g.padding_idx}"
        return ("sparse, pooled" if g.pooled else "sparse") + padding

    return {name: kind(g) for name, g in gradients.gradients.items()}


def tensor_roles(forward: Forward, kinds: Mapping[str, str]) -> dict[str, dict[str, Any]]:
    """Each tensor's role, with its kind of gradient (`kinds`, if trained) or else the reason."""
    roles, arrays = forward.roles, forward.weights | forward.constants
    body = [node for node in forward.model.graph.node if node.op_type != "Shape"]
    readers = Counter(name for node in body for name in set(edges.reads(node)))
    described = {}
    for name, array in arrays.items():
        if name in kinds:
            role, note = "trained", kinds[name]
        elif name in forward.training.statistics:
            role, note = "statistic", "a running statistic, moved by each step"
        elif name in roles.frozen:
            role, note = "frozen", roles.frozen[name]
        elif name in roles.constants:
            role, note = "constant", roles.constants[name]
        else:
            role, note = "unused", "the loss does not depend on it"
        described[name] = {
            "role": role,
            "note": note,
            "dtype": array.dtype.name,
            "shape": list(array.shape),
            "bytes": array.nbytes,
            "readers": readers[name],
        }
    return described


def layer_lines(forward: Forward, criteria: Sequence[Criterion] = ()) -> Iterator[str]:
    """The layers that train as one node each. All else trains operator by operator."""
    found = forward.training.layers()
    found.update(
        "CrossEntropy"
        for c in criteria
        if c.kind in ("cross_entropy", "next_token", "in_batch_softmax")
    )
    if found:
        yield from table("Whole layers", [(name, str(count)) for name, count in found.items()])


def lines(
    tensors: Mapping[str, Mapping[str, Any]],
    rules: Mapping[str, str] | None = None,
    state_bytes: int | None = None,
) -> Iterator[str]:
    """`rules` describes each trained tensor's rule, where there are any."""
    titles = {
        "trained": "Trained",
        "statistic": "Running statistics",
        "frozen": "Frozen",
        "unused": "Without a gradient",
        "constant": "Constant",
    }
    floats, memory = [dtype.name for dtype in storage.FLOATS], []
    for role, title in titles.items():
        members = {name: tensor for name, tensor in tensors.items() if tensor["role"] == role}
        rows = []
        for name, tensor in members.items():
            tied = role not in ("constant", "statistic") and tensor["readers"] > 1
            note = tensor["note"] + (f"; tied, with {tensor['readers']} readers" if tied else "")
            row = [name, tensor["dtype"], shape_text(tensor["shape"]), size_text(tensor["bytes"])]
            # Axes and sizes are no candidates for training, and a model has many.
            if tensor["dtype"] in floats or tensor["bytes"] > 1024:
                rows.append([*row, *([rules[name]] if rules and role == "trained" else []), note])
        if rows:
            yield from table(title, rows)
            memory.append((title.lower(), size_text(sum(t["bytes"] for t in members.values()))))
    if state_bytes is not None:
        memory.append(("optimizer state", size_text(state_bytes)))
    yield from table("Memory, without activations and gradients", memory)
