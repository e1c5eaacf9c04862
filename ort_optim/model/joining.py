"""Make one model of an encoder's file and a decoder's, and take it apart again."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, MutableMapping
from typing import Any

import numpy as np
import onnx
from onnx import helper

from ort_optim import arguments, bounded_json
from ort_optim.ir import edges, nodes
from ort_optim.model import notes, roles, storage, writing
from ort_optim.model.lowering import opset_of
from ort_optim.names import listed

PARTS = ("encoder", "decoder")
_PARTS_KEY = "ort_optim.parts"
_STATES = "encoder_hidden_states"


def joined(encoder: storage.Source, decoder: storage.Source) -> onnx.ModelProto:
    """One model, in which the encoder's first output is the decoder's `encoder_hidden_states`.

    Its inputs have the names that Hugging Face gives a whole model's: those of the encoder, and
    `decoder_input_ids`. A matrix that both files hold, as a shared embedding, trains as one.
    """
    (first, own), (second, arrays) = map(storage.load, (encoder, decoder))
    if opset_of(first.opset_import) != opset_of(second.opset_import):
        raise ValueError("the encoder and the decoder must be exported at the same opset")
    for model, weights in ((first, own), (second, arrays)):
        notes.settle(model, weights, roles.settled(model, weights))
    inputs = [
        [v.name for v in m.graph.input if v.name not in w]
        for m, w in ((first, own), (second, arrays))
    ]
    if _STATES not in inputs[1]:
        raise ValueError(f"the decoder has no input {_STATES!r}, only {listed(inputs[1])}")

    # The encoder's file leaves out its own place in the model, which the decoder's may show.
    places = (re.match(r"([\w.]*?)decoder\.", name) for name in arrays)
    prefix = next((place[1] for place in places if place), "") + "encoder."
    if any(name.startswith(prefix) for name in own):  # Unless it has been a part before.
        taken = {*arrays, *nodes.every_name(second.graph)}
        inner = {n: prefix + n if n in taken else n for n in (*own, *nodes.every_name(first.graph))}
        prefix = ""
    else:
        inner = {name: prefix + name for name in (*own, *nodes.every_name(first.graph))}
    inner |= {name: name for name in inputs[0]} | _shared(own, arrays)
    outer = {
        name: f"decoder_{name}" for name in ("input_ids", "attention_mask") if name in inputs[1]
    }
    outer[_STATES] = inner[first.graph.output[0].name]
    if "attention_mask" in inputs[0]:
        outer["encoder_attention_mask"] = "attention_mask"
    facts = {
        part: {
            "names": {new: old for old, new in names.items() if old in (*given, *results)},
            "inputs": [names.get(name, name) for name in given],
            "outputs": [names.get(name, name) for name in results],
        }
        for part, model, names, given in zip(
            PARTS, (first, second), (inner, outer), inputs, strict=True
        )
        if (results := [value.name for value in model.graph.output])
    }
    _rename(first.graph, inner, prefix)
    _rename(second.graph, outer)

    graph, fed = second.graph, {outer[_STATES], *inputs[0]}
    declared = [
        *(v for v in first.graph.input if v.name not in arrays),
        *(v for v in graph.input if v.name not in fed),
    ]
    both = onnx.GraphProto(node=[*first.graph.node, *graph.node], input=declared)
    del graph.node[:], graph.input[:]
    graph.MergeFrom(both)
    graph.value_info.extend([*first.graph.output, *first.graph.value_info])
    graph.initializer.extend(first.graph.initializer)
    arrays = {inner[name]: array for name, array in own.items()} | arrays
    graph.initializer.extend(storage.to_proto(*item) for item in arrays.items())
    domains = {item.domain for item in second.opset_import}
    second.opset_import.extend(item for item in first.opset_import if item.domain not in domains)
    second.functions.extend([item for item in first.functions if item not in second.functions])
    second.metadata_props.add(key=_PARTS_KEY, value=json.dumps(facts))
    return second


def _shared(own: Mapping[str, np.ndarray], others: Mapping[str, np.ndarray]) -> dict[str, str]:
    """For each of the first matrices that is also among the others, its name there."""
    return {
        name: other
        for name, array in own.items()
        if array.ndim == 2 and array.dtype in storage.FLOATS and (array[:2] != array[:1, :1]).any()
        for other, twin in others.items()
        if (twin.shape, twin.dtype) == (array.shape, array.dtype)
        if np.array_equal(twin[:2], array[:2]) and np.array_equal(twin, array)
    }


def _rename(graph: onnx.GraphProto, names: Mapping[str, str], prefix: str = "") -> None:
    """In place. Nodes' names, and notes that name modules, get the `prefix`."""
    for own in edges.graphs(graph):
        values: list[Any] = [*own.input, *own.output, *own.value_info, *own.initializer]
        for value in values:
            value.name = names.get(value.name, value.name)
            notes.put_inside(value, prefix)
        for node in own.node:
            for side in (node.input, node.output):
                side[:] = [names.get(name, name) for name in side]
            node.name = node.name and prefix + node.name
            notes.put_inside(node, prefix)


def keep_part(model: onnx.ModelProto, part: str, *tensors: MutableMapping[str, Any]) -> None:
    """Leave one of the two, with its own names for inputs and outputs, in place."""
    entries = {entry.key: entry.value for entry in model.metadata_props}
    if _PARTS_KEY not in entries:
        raise ValueError("part= is for a model that ort_optim.joined has made")
    facts = bounded_json.parse(entries.pop(_PARTS_KEY))[arguments.choice("part", part, PARTS)]
    helper.set_model_props(model, entries)
    graph, names = model.graph, facts["names"]
    declared = {value.name: value for value in (*graph.value_info, *graph.input)}
    given = onnx.GraphProto(input=[declared[name] for name in facts["inputs"]])
    nodes.replace_all(graph, [n for n in graph.node if n.output[0] not in facts["inputs"]])
    writing.keep_outputs(model, facts["outputs"], *tensors)
    given.input.extend(value for value in graph.input if value.name not in facts["inputs"])
    del graph.input[:]
    graph.MergeFrom(given)
    _rename(graph, names)
    notes.set_lora_scales(
        model,
        {n: x for n, x in notes.lora_scales(model).items() if any(n in own for own in tensors)},
    )
