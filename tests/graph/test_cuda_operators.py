"""Every node of a portable graph that touches tensor data has a CUDA kernel."""

from dataclasses import replace

import numpy as np
import onnx
import onnx.inliner
import onnxruntime
import pytest
from cases import KINDS, RULES
from onnx import TensorProto

import ort_optim as oo

# From "Operators implemented by CUDAExecutionProvider" in ONNX Runtime's docs/OperatorKernels.md,
# at commit 008eeb96a1e2e8d5c23519a81a837f52b54d384b: the rows that cover opset 18, for the types
# that we use.
FLOATS = {"FLOAT", "FLOAT16"}
NUMBERS = FLOATS | {"INT32", "INT64"}
ANY = NUMBERS | {"BFLOAT16", "BOOL"}
CUDA_KERNELS = {
    op_type: types
    for op_types, types in [
        ("And Or Not", {"BOOL"}),
        ("Floor", FLOATS),
        ("Exp Sqrt", FLOATS | {"BFLOAT16"}),
        ("Clip", FLOATS | {"INT64"}),
        ("ReduceProd", FLOATS | {"INT32"}),
        ("Range", {"FLOAT", "INT32", "INT64"}),
        ("Abs CumSum Greater GreaterOrEqual Less LessOrEqual Pow ReduceMin TopK", NUMBERS),
        ("Equal", NUMBERS | {"BOOL"}),
        ("Add Sub Mul Div Mod Neg Max Min ReduceSum Where", NUMBERS | {"BFLOAT16"}),
        ("Cast Concat ConstantOfShape Expand Gather Identity Reshape Shape Slice", ANY),
        ("ScatterElements ScatterND Squeeze Unsqueeze", ANY),
    ]
    for op_type in op_types.split()
}


def problems(graph):
    """`host` holds constants and what follows from shapes alone, which ORT keeps on the CPU."""
    types = {v.name: v.type.tensor_type for v in (*graph.input, *graph.value_info, *graph.output)}
    host = set()
    for node in graph.node:
        attributes = {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}
        makes_data = node.op_type in ("ConstantOfShape", "Range")
        if node.op_type == "Shape" or (host.issuperset(node.input) and not makes_data):
            host.update(node.output)
            continue
        data = types[node.input[1 if node.op_type == "Where" else 0]]
        kind = TensorProto.DataType.Name(data.elem_type)
        if kind not in CUDA_KERNELS.get(node.op_type, ()):
            yield f"{node.op_type}({kind})"
        if attributes.get("reduction", b"none") != b"none" and kind not in FLOATS:
            yield f"{node.op_type}({kind}) with a reduction"


def flattened(model):
    return onnx.shape_inference.infer_shapes(onnx.inliner.inline_local_functions(model)).graph


@pytest.mark.filterwarnings("ignore:the graph uses")
@pytest.mark.parametrize("rule", RULES)
def test_every_data_node_has_a_cuda_kernel(rule):
    rule = RULES[rule]
    if isinstance(rule, oo.EnsembleRowwiseAdagrad) and rule.step_start:
        rule = replace(rule, slow_dtype="bfloat16")
    specs = [*KINDS.values(), {"gradient": "rows"}]
    params = {
        f"{i}{dtype}{shape}": oo.Param(shape, dtype=dtype, **spec)
        for i, spec in enumerate(specs)
        for dtype, shape in [("float32", ["r", "c"]), ("float16", [9]), ("bfloat16", [9, 2, 3])]
    }
    for options in ({"nonfinite": "allow"}, {"clip_norm": 1, "clip_value": 1, "loss_scale": True}):
        assert list(problems(flattened(oo.build_graph(params, rule, **options)))) == []


def test_the_check_sees_a_missing_kernel():
    model = onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["" : 18]>
        g (int64[n] x, bool[n] b) => (int64[m] y, bool[n] c) {y = Unique(x) c = Where(b, b, b)}
    """)
    assert list(problems(flattened(model))) == ["Unique(INT64)", "Where(BOOL)"]


def test_no_running_sum_is_as_long_as_the_batch():
    """CUDA's `CumSum` is quadratic in the length of its axis."""
    entries = 2**21
    model = oo.build_graph({"t": oo.Param((9,), "pooled")}, oo.SGD())
    model = onnx.inliner.inline_local_functions(model)
    sums = [node for node in model.graph.node if node.op_type == "CumSum"]
    model.graph.output.extend(onnx.ValueInfoProto(name=node.output[0]) for node in sums)

    feeds = {
        "learning_rate": np.array(1, np.float32), "step": np.array(1), "t": np.zeros(9, np.float32),
        "t.grad.indices": np.zeros(entries, np.int64), "t.grad.offsets": np.array([0, entries]),
        "t.grad.values": np.ones(1, np.float32),
    }  # fmt: skip
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), providers=["CPUExecutionProvider"]
    )
    table, _, *results = session.run(None, feeds)
    assert table[0] == -entries
    assert max(result.shape[-1] for result in results) == 128
