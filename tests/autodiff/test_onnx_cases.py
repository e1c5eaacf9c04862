"""The standard's own case for each operator: our gradient against the slope that ORT shows."""

import warnings

import numpy as np
import onnx
import pytest
from autodiff.harness import Step, normal, session
from onnx import helper, numpy_helper

from ort_optim.model.parameters import SETTINGS

FLOAT = onnx.TensorProto.FLOAT
# These are refused. The last has a constant mask that hides a whole row, and gives a NaN.
LEFT = ("test_loop", "test_range", "test_scan_sum", "test_ai_onnx_ml_array_feature")
LEFT += ("test_attention_local_window_gqa_rank4_mask",)
RANDOM = ("training_dropout", "bernoulli")


def cases():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        found = collect_testcases()
    return [c for c in found if "expanded" not in c.name and not any(r in c.name for r in RANDOM)]


def with_a_loss(case):
    """Its inputs become initializers, and the floats among them train."""
    model, (inputs, outputs) = onnx.ModelProto(), case.data_sets[0]
    model.CopyFrom(case.model)
    graph, node = model.graph, model.graph.node[0]
    settings = {name for i, name in enumerate(node.input) if i in SETTINGS.get(node.op_type, ())}
    settings = settings if node.op_type != "DequantizeLinear" else ()
    tensors = [value.type.HasField("tensor_type") for value in (*graph.input, *graph.output)]
    if not all(tensors) or graph.output[0].type.tensor_type.elem_type != FLOAT:
        return None
    weights = {}
    for value, given in zip(graph.input, inputs, strict=True):
        is_proto = isinstance(given, onnx.TensorProto)
        graph.initializer.append(given if is_proto else numpy_helper.from_array(np.array(given)))
        graph.initializer[-1].name = value.name
        if value.type.tensor_type.elem_type == FLOAT and value.name not in settings:
            array = numpy_helper.to_array(graph.initializer[-1])  # Many lie on a kink.
            array = np.array(array + 0.02 * np.abs(normal(*array.shape, seed=2)) + 0.005, "f")
            weights[value.name] = array
            graph.initializer[-1].CopyFrom(numpy_helper.from_array(array, value.name))
    weights = {name: a for name, a in weights.items() if a.size and np.isfinite(a).all()}
    y = (
        outputs[0]
        if not isinstance(outputs[0], onnx.TensorProto)
        else numpy_helper.to_array(outputs[0])
    )
    if not (weights and y.size and np.isfinite(y).all()):
        return None
    return model, weights, np.array(normal(*y.shape), np.float32)


def slopes(runtime, weights, upstream, name, direction):
    """Backward and forward differences. They differ at a kink."""
    step = 1e-3 * max(np.abs(weights[name]).mean(), 0.5)
    ends = [
        weights | {name: np.array(weights[name] + s * direction, "f")} for s in (-step, 0, step)
    ]
    values = [np.sum(runtime.run(None, own)[0] * upstream, dtype=float) for own in ends]
    return np.diff(values) / step


def outcome(case):
    """ "" if all gradients agree, or None if the case has nothing to compare."""
    if (found := with_a_loss(case)) is None:
        return None
    model, weights, upstream = found
    model.ir_version = min(max(model.ir_version, 4), 10)
    try:
        runtime = session(model)
        [y, *_] = runtime.run(None, {})
    except Exception:  # ORT lacks the operator.
        return None
    if y.shape != upstream.shape or not np.isfinite(y).all():  # ORT is wrong, or out of range.
        return None
    graph, y = model.graph, model.graph.output[0].name
    graph.node.append(helper.make_node("Mul", [y, "upstream"], ["weighted"]))
    graph.node.append(helper.make_node("ReduceSum", ["weighted"], ["total"], keepdims=0))
    del graph.input[:], graph.output[:]
    graph.input.append(helper.make_tensor_value_info("upstream", FLOAT, upstream.shape))
    graph.output.append(helper.make_tensor_value_info("total", FLOAT, []))
    if not any(item.domain == "" for item in model.opset_import):
        model.opset_import.append(helper.make_opsetid("", 18))
    try:
        gradients = Step(model, "total", trainable=list(weights))({"upstream": upstream})[1]
    except ValueError as error:
        if "nothing to train" not in str(error):
            return str(error)
        gradients = {}
    for name, array in weights.items():
        direction = np.array(normal(*array.shape, seed=1), np.float32)
        ours = np.sum(gradients.get(name, 0) * direction, dtype=float)
        low, high = sorted(slopes(runtime, weights, upstream, name, direction))
        room = 0.02 * max(abs(ours), 1) + (high - low)
        if (np.isfinite(room) and not low - room <= ours <= high + room) or np.isnan(ours):
            return f"the slope along {name} is {low:.4g} to {high:.4g}, and we give {ours:.4g}"
    return ""


@pytest.mark.slow
def test_the_standards_cases():
    outcomes = {case.name: own for case in cases() if (own := outcome(case)) is not None}
    failed = {name: own for name, own in outcomes.items() if own}
    assert {name: own for name, own in failed.items() if not name.startswith(LEFT)} == {}
    assert len(outcomes) - len(failed) >= 710
