"""`Step`: one node that checks, gates and updates every parameter whose rule has a kernel.

It stands for the calls of `checks.py` and `update.py`, and writes its inputs. So it has no outputs
for weights or state, and only a runtime that has the kernels records it.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from ort_optim.graph import checks, update
from ort_optim.graph.contract import DOMAIN
from ort_optim.graph.params import Param
from ort_optim.recorder import Tensor
from ort_optim.rules import Rule
from ort_optim.rules.operators import operator_attributes, operator_name

STEP = "Step"
ON_THE_HOST = "Lookup"  # Only a library that works in the host's memory has this, and takes loans.
_PRODUCTS = ("MatrixProduct", "NarrowProduct")


@dataclass(frozen=True)
class Parameter:
    """One parameter of the `Step` operator.

    A `gradient` without tensors is lent: see `kernels/loans.py`. With a `column`, its values are
    those from there on in a wider matrix.
    """

    param: Param
    group: int
    tensors: dict[str, Tensor]  # The weights, then the state.
    outputs: dict[str, Tensor]  # Empty if `Step` updates them.
    gradient: dict[str, Tensor]
    gradient_is_input: bool
    column: int | None = None


def lent(parameters: Mapping[str, Parameter]) -> list[tuple[str, str]]:
    """The arrays of a loan in order: each one's parameter, and its role unless it is dense."""
    arrays = []
    for name, p in ((name, p) for name, p in parameters.items() if not p.gradient):
        has = {"offsets": p.param.gradient == "pooled", "weights": p.param.weighted}
        roles = [role for role in checks.GRADIENT_ROLES if has.get(role, True)]
        arrays += [(name, role) for role in ([""] if p.param.gradient == "dense" else roles)]
    return arrays


def _squares(values: Tensor, writers: Mapping[str, onnx.NodeProto]) -> Tensor | None:
    """If one of our products writes a gradient, it also takes the sum of its squares."""
    node = writers.get(values.name)
    while node is not None and node.op_type in ("Identity", "Reshape", "Transpose"):
        node = writers.get(node.input[0])
    if node is None or node.op_type not in _PRODUCTS:
        return None
    if not any(item.name == "measured" for item in node.attribute):
        node.output.append(values.recorder.claim("squares"))
        node.attribute.append(onnx.helper.make_attribute("measured", 1))
    return values.recorder.tensor(node.output[-1], np.float32)


def step(
    status: Tensor,
    scalars: Sequence[Tensor],
    rules: Sequence[Rule],
    overrides: Sequence[Tensor | None],
    reports: Sequence[Tensor],
    ticket: Tensor,
    parameters: Mapping[str, Parameter],
    options: checks.StepOptions,
) -> list[Tensor]:
    """Write `status`. Returns the factor for every gradient, and then values of no further use.

    `scalars` are step, loss_scale, seed, and each group's rate and momentum. A group may
    have `overrides`.
    """
    inputs, count = [*scalars, *reports, ticket], 0
    recorder, sums = status.recorder, dict[str, Tensor]()
    writers = {node.output[0]: node for node in recorder.nodes}
    attributes: dict[str, Any] = {"finite": options.finite, "clip_norm": options.clip_norm or 0.0}
    for number, (name, p) in enumerate(parameters.items()):
        if p.outputs:
            continue
        inputs += [t for t in (overrides[p.group], *p.tensors.values()) if t is not None]
        inputs += [p.gradient[role] for role in checks.GRADIENT_ROLES if role in p.gradient]
        own = {"number": number, "group": p.group, "salt": update.salt(name)}
        own |= {"lent": 1} if not p.gradient else {} if p.column is None else {"column": p.column}
        is_checked = p.gradient and options.finite and not options.norm
        if is_checked and (squares := _squares(p.gradient["values"], writers)) is not None:
            inputs.append(sums.setdefault(squares.name, squares))
            own["measured"] = 1
        if p.param.gradient != "dense":
            own |= {"sparse": True, **checks.indexed_attributes(p.param)}
        attributes |= {f"parameter{count}.{key}": value for key, value in own.items()}
        count += 1
    for index, rule in enumerate(rules):
        shared = {"rule": operator_name(rule), **operator_attributes(rule)}
        shared |= update.option_attributes(options, overrides[index] is not None)
        attributes |= {f"group{index}.{key}": value for key, value in shared.items()}
    outputs = [recorder.fresh(name, np.float32) for name in ("scale", "runs", "sums")]
    sizes = {"groups": len(rules), "reports": len(reports), "parameters": count}
    recorder.node(STEP, inputs, [status, *outputs], domain=DOMAIN, **attributes, **sizes)
    return [*outputs, *sums.values()]
