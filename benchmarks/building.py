"""The time from a model of 1,000 parameters to the end of its first step."""

from __future__ import annotations

import time

import numpy as np
import onnx

import ort_optim as oo

LAYERS, WIDTH = 500, 8


def model() -> onnx.ModelProto:
    layers = (f"z{i} = Gemm (x{i}, w{i}, b{i}) x{i + 1} = Tanh (z{i})" for i in range(LAYERS))
    proto = onnx.parser.parse_model(f"""<ir_version: 9, opset_import: ["" : 18]>
        deep (float[n, {WIDTH}] x0) => (float[n, {WIDTH}] x{LAYERS}) {{ {" ".join(layers)} }}""")
    for i in range(LAYERS):
        for name, array in (("w", np.eye(WIDTH, dtype="f")), ("b", np.zeros(WIDTH, "f"))):
            proto.graph.initializer.append(onnx.numpy_helper.from_array(array, f"{name}{i}"))
    return proto


def build(threads: int) -> None:
    proto, x = model(), np.ones((4, WIDTH), "f")
    for kernels in ("fused", "portable"):
        start = time.perf_counter()
        oo.Trainer(proto, oo.AdamW(), kernels=kernels, threads=threads).step({"x0": x}, x)
        seconds = time.perf_counter() - start
        verdict = "met" if seconds < 3 else "MISSED"
        print(f"1,000 parameters, {kernels}: ready in {seconds:.1f} s  [target 3 s: {verdict}]")
