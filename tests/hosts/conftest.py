"""The hosts, built and installed as a user would."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import onnxruntime
import pytest
from hosts.calls import through
from native_hosts import ARM64

ROOT = Path(__file__).parents[2]


def require(present, what):
    if not present:
        pytest.skip(f"needs {what}")
    return present


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="session")
def installed(tmp_path_factory):
    """A folder with the packed package installed in it, and the programs that test it."""
    require(shutil.which("npm"), "Node")
    folder = tmp_path_factory.mktemp("app")
    (folder / "package.json").write_text('{"type": "module"}')
    packed = run("npm", "pack", "--silent", ROOT / "hosts/js", cwd=folder).strip()
    run("npm", "install", "--prefer-offline", "--no-audit", f"./{packed}", cwd=folder)
    shutil.copytree(ROOT / "hosts/js/test", folder, dirs_exist_ok=True)
    return folder


@pytest.fixture(scope="session")
def chromium():
    """The environment in which the programs of `hosts/js/test` find it."""
    require((ROOT / "hosts/js/node_modules").is_dir(), "`npm ci --prefix hosts/js`")
    path = require(os.environ.get("CHROMIUM") or shutil.which("chromium"), "Chromium")
    return os.environ | {"CHROMIUM": path}


def as_a_release(library, folder):
    """`include` and `lib`, as in ONNX Runtime's archives."""
    headers = Path(os.environ.get("ORT_INCLUDE_DIR", ""))
    require((headers / "onnxruntime_c_api.h").is_file(), "ORT's C headers in ORT_INCLUDE_DIR")
    require(shutil.which("cmake"), "CMake")
    (folder / "include").symlink_to(headers)
    (folder / "lib").mkdir()
    for name in ("libonnxruntime.so", "libonnxruntime.so.1"):
        (folder / "lib" / name).symlink_to(library)
    return folder


def built(folder, release, *options):
    given = [f"-DCMAKE_PREFIX_PATH={release}", "-DORT_OPTIM_TESTS=ON"]
    if json_headers := os.environ.get("JSON_INCLUDE_DIR"):
        given.append(f"-DJSON_INCLUDE_DIR={json_headers}")
    run("cmake", "-S", ROOT / "hosts/cpp", "-B", folder, *given, *options)
    targets = ["replay"] if options else ["replay", "fuzz"]
    run("cmake", "--build", folder, "--parallel", "2", "--target", *targets)
    return folder


@pytest.fixture(scope="session")
def release(tmp_path_factory):
    libraries = list(Path(onnxruntime.__file__).parent.glob("capi/libonnxruntime.so.*"))
    require(libraries, "libonnxruntime.so in the onnxruntime wheel")
    return as_a_release(libraries[0], tmp_path_factory.mktemp("ort"))


@pytest.fixture(scope="session")
def cpp_build(release, tmp_path_factory):
    return built(tmp_path_factory.mktemp("cpp"), release)


@pytest.fixture(scope="session")
def node(installed):
    return through("node", "--liftoff-only", "in-node.js", cwd=installed)  # It starts sooner.


@pytest.fixture(scope="session")
def browser(installed, chromium):
    return through("node", ROOT / "hosts/js/test/chromium.js", installed, env=chromium)


@pytest.fixture(scope="session")
def proxy(installed, chromium):
    """A browser in which ORT runs in a worker of its own, by `ort.env.wasm.proxy`."""
    return through("node", ROOT / "hosts/js/test/chromium.js", installed, "proxy", env=chromium)


@pytest.fixture(scope="session")
def webgpu(installed, chromium):
    """A browser that trains on its software adapter."""
    return through("node", ROOT / "hosts/js/test/chromium.js", installed, "webgpu", env=chromium)


@pytest.fixture(scope="session")
def native_node(installed):
    # Its install script would fetch CUDA's provider.
    options = "--prefer-offline", "--no-audit", "--ignore-scripts"
    run("npm", "install", *options, "onnxruntime-node", cwd=installed)
    return through("node", "in-node.js", "native", cwd=installed)


@pytest.fixture(scope="session")
def cpp(cpp_build):
    # ONNX Runtime keeps some memory until the process ends.
    (cpp_build / "leaks").write_text("leak:libonnxruntime.so\n")
    leaks = {"LSAN_OPTIONS": f"suppressions={cpp_build / 'leaks'}:print_suppressions=0"}
    return through(cpp_build / "replay", env=os.environ | leaks)


@pytest.fixture(scope="session")
def arm64(tmp_path_factory):
    require(shutil.which("aarch64-linux-gnu-g++"), "g++-aarch64-linux-gnu")
    require(shutil.which("qemu-aarch64"), "qemu-user")
    openssl = require(os.environ.get("ARM64_OPENSSL"), "OpenSSL for arm64 in ARM64_OPENSSL")
    folder = tmp_path_factory.mktemp("arm64")
    run(
        sys.executable, "-m", "pip", "download", "--no-deps", "--only-binary", ":all:",
        "--platform", "manylinux_2_28_aarch64", f"onnxruntime=={onnxruntime.__version__}",
        cwd=folder,
    )  # fmt: skip
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
        name = next(name for name in wheel.namelist() if "/libonnxruntime.so." in name)
        release = as_a_release(wheel.extract(name, folder), tmp_path_factory.mktemp("ort"))
    built(folder, release, *ARM64, f"-DOPENSSL_ROOT_DIR={openssl}")
    # ONNX Runtime crashes while it loads if it reads an x86 machine's /proc/cpuinfo.
    (release / "proc").mkdir()
    core = "processor : {}\nCPU implementer : 0x41\nCPU architecture : 8\nCPU part : 0xd08\n"
    core += "CPU variant : 0x0\nCPU revision : 3\n\n"
    (release / "proc/cpuinfo").write_text("".join(map(core.format, range(os.cpu_count()))))
    for path in Path("/usr/aarch64-linux-gnu/lib").iterdir():
        (release / "lib" / path.name).symlink_to(path)
    return through("qemu-aarch64", "-cpu", "cortex-a72", "-L", release, folder / "replay")


def pytest_generate_tests(metafunc):
    """Each host is built once, by the one process that runs its tests."""
    if "host" in metafunc.fixturenames:
        names = getattr(metafunc.function, "hosts", ("node", "cpp"))
        groups = [pytest.mark.xdist_group(n if n in ("cpp", "arm64") else "js") for n in names]
        params = [
            pytest.param(name, marks=group) for name, group in zip(names, groups, strict=True)
        ]
        metafunc.parametrize("host", params, indirect=True)


@pytest.fixture
def host(request, tmp_path):
    """From a list of calls to their results."""
    replay = request.getfixturevalue(request.param)
    return lambda calls: replay(calls, tmp_path)
