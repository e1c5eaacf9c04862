"""Build the kernels in ways that ONNX Runtime cannot load, and run them on host.cpp."""

import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest
from contracts import contract_of, updated_tensors

import ort_optim as oo
from ort_optim.ir.recorder import element_type

CPUS = ["baseline", "avx2", "avx512", "neon", "cpu-sanitized"]
NATIVE = Path(__file__).parent / "kernels" / "native"
SOURCES = Path(__file__).parents[1] / "ort_optim" / "kernels" / "src"
SANITIZE = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
CPU = ["-DORT_OPTIM_ISA=baseline", *sorted(SOURCES.glob("cpu/*.cpp"))]
STAND_IN = [f"-I{NATIVE}", "-pthread", "-x", "c++", SOURCES / "cuda/backend.cu"]
HOSTS = {}


def require(*programs):
    for program in programs:
        if not shutil.which(program):
            pytest.skip(f"needs {program}")


def build(folder, compiler="g++", flags=(), sources=None):
    """The host and, at the same time, a library from `sources`."""
    require(compiler)
    common = [compiler, "-std=c++20", *flags, f"-I{SOURCES}"]
    commands = [[*common, NATIVE / "host.cpp", "-ldl", "-o", folder / "host"]]
    if sources:
        library = ["-shared", "-fPIC", SOURCES / "library.cpp", *sources]
        commands.append([*common, *library, "-o", folder / "library.so"])
    assert not any([job.wait() for job in [subprocess.Popen(c) for c in commands]])  # noqa: C419
    return [folder / "host", folder / "library.so"]


def each_on_one_process(targets):
    """So that it is built once."""
    return [pytest.param(t, marks=pytest.mark.xdist_group(t.partition("+")[0])) for t in targets]


def command_for(target, folders):
    """The command line of a host with the kernels that `target` names, and its environment."""
    if target not in HOSTS:
        HOSTS[target] = _host(target, folders.mktemp(target))
    return HOSTS[target]


def _host(target, folder):
    if target == "cpu-sanitized":
        return build(folder, flags=SANITIZE, sources=CPU), {}
    if target == "cuda-stand-in":
        return build(folder, flags=SANITIZE, sources=STAND_IN), {}
    if target == "neon":
        require("qemu-aarch64")
        command = build(folder, "aarch64-linux-gnu-g++", ["-O2"], CPU)
        return ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", *command], {}
    if target == "gpu":
        require("nvidia-smi")
        command, environment = [build(folder, "nvcc", ["-DON_GPU"])[0], oo.library_path("cuda")], {}
    else:
        command, environment = [build(folder)[0], oo.library_path()], {"ORT_OPTIM_ISA": target}
    probe = subprocess.run(command, input=b"", capture_output=True, env=os.environ | environment)
    if probe.returncode == 3 or b"no instruction set" in probe.stderr:
        pytest.skip(f"this machine cannot run {target}")
    return command, environment


def runner(model, command, environment):
    """A function from feeds to outputs, with each output bound onto its input."""
    contract = contract_of(model)
    aliases = {t["output"] or t["input"]: t["input"] for t in updated_tensors(contract)}
    declared = {
        v.name: v.type.tensor_type.elem_type for v in (*model.graph.value_info, *model.graph.output)
    }
    constants, lines = {}, []
    for node in model.graph.node:
        attributes = {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}
        if node.op_type == "Constant":
            constants[node.output[0]] = onnx.numpy_helper.to_array(attributes["value"])
            continue
        for name in node.output:
            lines.append(
                ["alias", name, aliases[name]]
                if name in aliases
                else ["output", name, declared[name]]
            )
        lines.append(_node(node.op_type, node.input, node.output, attributes))
    lines += [["print", name] for name in (*aliases, contract["status"])]

    def run(feeds):
        printed = _run(constants | feeds, lines, command, environment)
        outputs, offset = {}, 0
        for name, like in ((name, feeds[source]) for name, source in aliases.items()):
            outputs[name] = np.frombuffer(printed, like.dtype, like.size, offset).reshape(
                like.shape
            )
            offset += like.nbytes
        return outputs | {contract["status"]: np.frombuffer(printed[offset:], np.int64)[0]}

    return run


def call(host, op_type, inputs, shapes, **attributes):
    """One node's float32 outputs. A shape of None is a workspace."""
    feeds = {f"x{i}": np.asarray(array) for i, array in enumerate(inputs)}
    names = [f"y{i}" for i in range(len(shapes))]
    lines = [*(["output", name, 1] for name in names), _node(op_type, feeds, names, attributes)]
    shapes = [shape for shape in shapes if shape is not None]
    lines += [["print", name] for name in names[: len(shapes)]]
    floats = np.frombuffer(_run(feeds, lines, *host), np.float32)
    parts = np.split(floats, np.cumsum([np.prod(shape) for shape in shapes])[:-1])
    return [part.reshape(shape) for part, shape in zip(parts, shapes, strict=True)]


def _node(op_type, inputs, outputs, attributes):
    pairs = [f"{k} {v.decode() if isinstance(v, bytes) else v}" for k, v in attributes.items()]
    return ["node", op_type, *(x for part in (inputs, outputs, pairs) for x in (len(part), *part))]


def _run(feeds, lines, command, environment):
    script = b"".join(
        _line(["tensor", name, element_type(a.dtype), a.ndim, *a.shape, a.nbytes]) + a.tobytes()
        for name, a in feeds.items()
    )
    result = subprocess.run(
        command,
        input=script + b"".join(map(_line, lines)),
        capture_output=True,
        env=os.environ | {"ASAN_OPTIONS": "detect_leaks=0"} | environment,
    )
    assert result.returncode == 0, result.stderr.decode()
    return result.stdout


def _line(words):
    return " ".join(map(str, words)).encode() + b"\n"
