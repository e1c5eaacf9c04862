"""Cut tables out of a model's graphs: their lookups take row numbers from inputs of their own.

Whoever holds such a table may then bind any array of rows in its place. Row -1 must be zeros,
and gets no gradient.
"""

from __future__ import annotations

import copy
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np
import onnx
from onnx import helper

from ort_optim.ir import nodes
from ort_optim.model.body import Check
from ort_optim.model.recovery import Forward
from ort_optim.model.sites import Site, Sites


def checks_of_ids(forward: Forward, sites: Sequence[Site]) -> list[Check]:
    """The checks from `check_ids` and `check_bounds`, which mean nothing for raw ids."""
    outputs = {output for site in sites for output in site.outputs}
    return [c for c in forward.checks if c.guarded in outputs and c.kind is not ValueError]


def cut(sites: Sites, padding: Mapping[str, int | None], unchecked: Collection[Check]) -> Forward:
    """Without the tables in `padding`, which says what their padding rows will be called."""
    forward, recorder = sites.forward, sites.body.recorder
    chosen = {o: site for table in padding for site in sites.tables[table] for o in site.outputs}
    training, model = forward.training, copy.deepcopy(forward.model)

    def shaped(site: Site) -> str:
        shape = recorder.tensor(site.indices, np.int64).op("Shape")
        return recorder.tensor(site.rows, np.int64).op("Reshape", shape, allowzero=1).name

    made = {site: recorder.aside(lambda: shaped(site)) for site in dict.fromkeys(chosen.values())}  # noqa: B023
    added = [helper.make_tensor_value_info(s.rows, onnx.TensorProto.INT64, [None]) for s in made]

    def rewritten(graph: onnx.GraphProto) -> onnx.GraphProto:
        body, seen = [], set()
        for node in graph.node:
            if (site := chosen.get(node.output[0])) is not None:
                body += [] if site in seen else made[site][0]
                node.input[1] = made[site][1]
                seen.add(site)
                if node.op_type == "GatherND":
                    body += _as_gather(sites, node)
            body.append(node)
        nodes.name_all(body)
        nodes.replace_all(graph, body)
        for value in graph.input:
            if value.name in padding:
                value.type.tensor_type.shape.dim[0].dim_param = f"{value.name}.rows"
        graph.input.extend(added)
        return graph

    rewritten(model.graph)
    indices = {(site.table, site.indices): name for site, (_, name) in made.items()}
    bags = {
        pooled: replace(bag, indices=indices.get((bag.table, bag.indices), bag.indices))
        for pooled, bag in training.bags.items()
    }
    tables = {output: site.table for output, site in chosen.items()}
    tables |= {pooled: bag.table for pooled, bag in bags.items() if bag.table in padding}
    rows = {o: padding[tables[o]] if o in tables else row for o, row in training.padding.items()}
    training = replace(
        training,
        graph=rewritten(copy.deepcopy(training.graph)),
        bags=bags,
        padding={output: row for output, row in rows.items() if row is not None},
        outside=frozenset(padding),
        found_from={site.rows: site.inputs for site in made},
    )
    checks = tuple(check for check in forward.checks if check not in unchecked)
    inputs = (*forward.inputs, *added)
    return replace(forward, model=model, inputs=inputs, training=training, checks=checks)


def _as_gather(sites: Sites, node: onnx.NodeProto) -> list[onnx.NodeProto]:
    """Change a `GatherND` of rows in place. Returns the nodes that must come before it."""
    recorder = sites.body.recorder
    before, rows = recorder.aside(
        lambda: recorder.tensor(node.input[1], np.int64).op("Squeeze", [-1])
    )
    node.op_type, node.input[1] = "Gather", rows.name
    del node.attribute[:]
    return before
