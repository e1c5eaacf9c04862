"""Read and replace files that are open elsewhere, which only Windows minds.

There, a file can be renamed only if all who have it open allow that, and Python's `open` does not.
"""

from __future__ import annotations

import ctypes
import errno
import os
import stat
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from io import BufferedReader
from pathlib import Path

PATIENCE = 5.0  # In seconds. Virus scanners and indexers open each new file for a moment.
_PAUSE = 0.02

if sys.platform != "win32":

    def reading(path: str | Path) -> BufferedReader:
        """Open a file, which a save may replace meanwhile without harm to either."""
        return open(path, "rb")

    def require_replaceable(path: Path) -> None:
        """Raise `PermissionError` if someone holds on to this file."""

    def replace(source: Path, target: Path) -> None:
        os.replace(source, target)

    def remove(path: Path) -> None:
        os.unlink(path)

else:
    import msvcrt
    from ctypes.wintypes import DWORD, HANDLE, LPCWSTR, LPVOID

    _READ, _DELETE, _ALLOW_ALL, _EXISTING = 0x80000000, 0x10000, 7, 3
    _SHARING_VIOLATION = 32
    _create_file = ctypes.WinDLL("kernel32", use_last_error=True).CreateFileW
    _create_file.argtypes = LPCWSTR, DWORD, DWORD, LPVOID, DWORD, DWORD, HANDLE
    _create_file.restype = ctypes.c_ssize_t

    def reading(path: str | Path) -> BufferedReader:
        return open(path, "rb", opener=lambda name, _: _open_to_read(name))

    def require_replaceable(path: Path) -> None:
        with suppress(FileNotFoundError):
            _patiently(lambda: os.close(_open(str(path), _DELETE)), path)

    def replace(source: Path, target: Path) -> None:
        _patiently(lambda: _replace(source, target), target)

    def remove(path: Path) -> None:
        """Also one that is read-only, or mapped. It goes when its last reader lets go."""
        os.chmod(path, stat.S_IWRITE)
        os.close(os.open(path, os.O_RDONLY | os.O_TEMPORARY))

    def _open(name: str, access: int) -> int:
        if (handle := _create_file(name, access, _ALLOW_ALL, None, _EXISTING, 0, None)) == -1:
            code = ctypes.get_last_error()
            raise OSError(None, ctypes.FormatError(code), name, code)
        return msvcrt.open_osfhandle(handle, os.O_RDONLY | os.O_NOINHERIT)

    def _open_to_read(name: str) -> int:
        """The name may be missing only because `_replace` is between its two renames."""
        for _ in range(25):
            with suppress(FileNotFoundError):
                return _open(name, _READ)
            time.sleep(_PAUSE)
        return _open(name, _READ)

    def _replace(source: Path, target: Path) -> None:
        try:
            os.replace(source, target)
        except PermissionError:
            if not target.exists():
                raise
            # A file that is being read cannot be overwritten, but it can make way.
            os.rename(target, aside := source.with_suffix(".old"))
            try:
                os.rename(source, target)
            except BaseException:
                os.rename(aside, target)
                raise
            with suppress(OSError):
                remove(aside)

    def _patiently(attempt: Callable[[], None], path: Path) -> None:
        deadline = time.monotonic() + PATIENCE
        while time.monotonic() < deadline:
            try:
                return attempt()
            except PermissionError as error:
                if error.winerror != _SHARING_VIOLATION:
                    raise
            time.sleep(_PAUSE)
        raise PermissionError(
            errno.EACCES, f"Windows cannot replace {path.name!r} while a program has it open"
        )
