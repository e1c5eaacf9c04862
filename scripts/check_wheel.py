"""Check that a wheel's library suits the platform that its name promises, for scripts/wheels."""

from __future__ import annotations

import hashlib
import json
import re
import struct
import subprocess
import sys
import zipfile
from pathlib import Path

import lief

SOURCES = Path(__file__).parents[1] / "ort_optim/kernels/src"
# C++'s `new` and `delete`, and the linker's own.
ALWAYS_EXPORTED = re.compile(r"_Z(nw|na|dl|da)|_mh_dylib_header|__dso_handle")
WINDOWS_OWN = re.compile(r"KERNEL32\.dll|api-ms-win-crt-[a-z]+-l1-1-0\.dll")


def main(wheel: Path) -> None:
    tag = wheel.stem.partition("-")[2].partition("-")[2]
    platform = tag.removeprefix("py3-none-")
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
        [description] = (name for name in names if name.endswith(".dist-info/WHEEL"))
        tags = re.findall(r"Tag: (\S+)", archive.read(description).decode())
        libraries = [name for name in names if name.endswith((".so", ".dylib", ".dll"))]
        suffix = {"man": "so", "mac": "dylib", "win": "dll"}[platform[:3]]
        expect("its tags", tags, [f"py3-none-{platform}"])
        expect("its libraries", libraries, [f"ort_optim/kernels/libort_optim_cpu.{suffix}"])
        data = archive.read(libraries[0])

    if platform.startswith("manylinux"):
        exports = check_linux(wheel, platform, data)
    elif platform.startswith("macosx"):
        exports = check_macos(platform, data)
    else:
        exports = check_windows(platform, data)
    text = "".join(path.read_text("utf-8") for path in SOURCES.rglob("*.cpp"))
    marked = re.findall(r"^ORT_OPTIM_EXPORT [^(]*?(\w+)\(", text, re.MULTILINE)
    own = [name for name in exports if not ALWAYS_EXPORTED.match(name)]
    expect("its exports", sorted(own), sorted(marked))
    print(f"{wheel}: ok")


def expect(what: str, found: object, wanted: object) -> None:
    if found != wanted:
        sys.exit(f"{sys.argv[1]}: {what} should be {wanted}, not {found}")


def check_linux(wheel: Path, platform: str, data: bytes) -> list[str]:
    """Returns the exports, as do the checks of the other systems."""
    command = [sys.executable, "-m", "auditwheel", "show", "--json", str(wheel)]
    report = json.loads(subprocess.check_output(command))
    # auditwheel gives the oldest glibc that would do, and that may be older than was promised.
    oldest, minor = report["overall_tag"], int(platform.split("_")[2])
    fits = re.sub(r"(?<=manylinux_2_)\d+", lambda n: str(max(int(n[0]), minor)), oldest)
    expect("its platform, by auditwheel,", fits, platform)
    expect("the libraries that it lacks", list(report["external_libs"]), [])
    library = lief.ELF.parse(data)
    return [symbol.name for symbol in library.exported_symbols]


def check_windows(platform: str, data: bytes) -> list[str]:
    library = lief.PE.parse(data)
    expect("its platform", f"win_{library.header.machine.name.lower()}", platform)
    lacking = [own.name for own in library.imports if not WINDOWS_OWN.fullmatch(own.name)]
    expect("the libraries that it needs and Windows lacks", lacking, [])
    return [entry.name for entry in library.get_export().entries]


def check_macos(platform: str, data: bytes) -> list[str]:
    architectures = lief.MachO.parse(data)
    [library] = architectures
    version, processor = library.build_version, library.header.cpu_type.name.lower()
    system = version.platform.name.lower()
    expect("its platform", "{}x_{}_{}_{}".format(system, *version.minos[:2], processor), platform)
    linked = [own.name for own in library.libraries]
    wanted = ["@rpath/libort_optim_cpu.dylib", "/usr/lib/libSystem.B.dylib"]
    expect("its own name and the libraries that it needs", linked, wanted)
    unbound = [b.symbol.name for b in library.bindings if b.library_ordinal < 0]
    expect("the symbols that no library gives it", unbound, [])
    # macOS on arm64 runs only signed code.
    expect("the number of its signatures", int(library.has_code_signature), 1)
    expect("its pages that fail the signature", unsigned(data, library.code_signature), [])
    return [symbol.name.removeprefix("_") for symbol in library.exported_symbols]


def unsigned(data: bytes, signature: lief.MachO.CodeSignature) -> list[int]:
    """A signature starts with a directory, which has the SHA-256 of each page before it."""
    blob = bytes(signature.content)
    directory = blob[struct.unpack_from(">I", blob, 16)[0] :]
    [start], page = struct.unpack_from(">I", directory, 16), 1 << directory[39]
    code = data[: signature.data_offset]
    return [
        i
        for i, at in enumerate(range(0, len(code), page))
        if hashlib.sha256(code[at : at + page]).digest() != directory[start + 32 * i :][:32]
    ]


if __name__ == "__main__":
    lief.logging.disable()
    main(Path(sys.argv[1]))
