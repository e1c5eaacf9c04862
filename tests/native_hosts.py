"""Build the kernels in ways that ONNX Runtime cannot load, and run them on host.cpp."""

import hashlib
import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest
from contracts import contract_of, updated_tensors

import ort_optim as oo
from ort_optim.recorder import element_type

CPUS = ["baseline", "avx2", "avx512", "neon", "cpu-sanitized"]
ROOT = Path(__file__).parents[1]
NATIVE, SOURCES = ROOT / "tests/kernels/native", ROOT / "ort_optim/kernels/src"
SANITIZE = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
CPU = ["-DORT_OPTIM_ISA=baseline", *sorted(SOURCES.glob("cpu/*.cpp"))]
STAND_IN = [f"-I{NATIVE}", "-pthread", "-x", "c++", SOURCES / "cuda/backend.cu"]
ARM64 = ["-DCMAKE_SYSTEM_NAME=Linux", "-DCMAKE_SYSTEM_PROCESSOR=aarch64"]
ARM64.append("-DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++")
HOSTS = {}


def require(*programs):
    for program in programs:
        if not shutil.which(program):
            pytest.skip(f"needs {program}")


def compiled(folder, compiler, *arguments):
    """What that command writes. It is kept in `ORT_OPTIM_BUILD_CACHE`, by a hash of the sources."""
    require(compiler)
    command = [compiler, "-std=c++20", f"-I{SOURCES}", *arguments]
    files = sorted(path for own in (SOURCES, NATIVE) for path in own.rglob("*") if path.is_file())
    inputs = [str(command).encode(), subprocess.check_output([compiler, "--version"])]
    name = hashlib.sha256(b"".join(inputs + [path.read_bytes() for path in files])).hexdigest()
    path = Path(os.environ.get("ORT_OPTIM_BUILD_CACHE", folder), name)
    if not path.exists():
        subprocess.run([*command, "-o", draft := f"{path}.{os.getpid()}"], check=True)
        os.replace(draft, path)
    return path


def host_program(folder, compiler="g++", flags=()):
    return compiled(folder, compiler, *flags, NATIVE / "host.cpp", "-ldl")


def sanitized(folder, sources):
    library = compiled(
        folder, "g++", *SANITIZE, "-shared", "-fPIC", SOURCES / "library.cpp", *sources
    )
    return [host_program(folder, flags=SANITIZE), library]


def with_wide_instructions(folder):
    """The source for AVX-512 and AMX, with plain loops in place of those instructions."""
    if "avx2" not in Path("/proc/cpuinfo").read_text():
        pytest.skip("this machine cannot run avx2")
    flags = ["-mavx2", "-mf16c", "-Wno-psabi", "-include", NATIVE / "wide_instructions.h"]
    library = compiled(folder, "g++", *flags, "-shared", "-fPIC", SOURCES / "library.cpp", *CPU)
    return [host_program(folder), library]


def for_arm64(folder):
    """By the package's own build, whose objects the C++ host for arm64 then finds in the cache."""
    require("cmake", "qemu-aarch64")
    host = host_program(folder, "aarch64-linux-gnu-g++")
    for arguments in (
        ["-S", ROOT, "-B", folder, "-DCMAKE_BUILD_TYPE=Release", *ARM64],
        ["--build", folder],
    ):
        subprocess.run(["cmake", *arguments], env=os.environ | {"ORT_OPTIM_CUDA": "0"}, check=True)
    return ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", host, folder / "libort_optim_cpu.so"]


def each_on_one_process(targets):
    """So that it is built once. Those that are not the installed library's are slow."""

    def marks(target):
        group = pytest.mark.xdist_group("arm64" if target == "neon" else target)
        return [group] if target in CPUS[:3] else [group, pytest.mark.slow]

    return [pytest.param(target, marks=marks(target.partition("+")[0])) for target in targets]


def command_for(target, folders):
    """The command line of a host with the kernels that `target` names, and its environment."""
    if target not in HOSTS:
        HOSTS[target] = _host(target, folders.mktemp(target))
    return HOSTS[target]


def _host(target, folder):
    if target == "cpu-sanitized":
        return sanitized(folder, CPU), {}
    if target == "avx512-stand-in":
        return with_wide_instructions(folder), {}
    if target == "cuda-stand-in":
        return sanitized(folder, STAND_IN), {}
    if target == "neon":
        return for_arm64(folder), {}
    if target == "gpu":
        require("nvidia-smi")
        command, environment = (
            [host_program(folder, "nvcc", ["-DON_GPU"]), oo.library_path("cuda")],
            {},
        )
    else:
        command, environment = [host_program(folder), oo.library_path()], {"ORT_OPTIM_ISA": target}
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
    if lent := contract.get("lent"):
        names = [f"lent/{role}/{name}" for name, role in lent["arrays"]]
        lines.append(["lend", len(names), *names])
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
