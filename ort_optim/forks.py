"""Put things right in a forked child, which has none of its parent's other threads."""

from __future__ import annotations

import ctypes
import os
import sys
import weakref
from typing import Any, Protocol


class Watcher(Protocol):
    def after_fork(self) -> None: ...


_watchers: weakref.WeakSet[Watcher] = weakref.WeakSet()
_threaded: weakref.WeakSet[Any] = weakref.WeakSet()


def watch(watcher: Watcher) -> None:
    _watchers.add(watcher)


def never_free_in_a_child(owner: Any) -> None:
    """For an object whose destructor would wait for its threads, or call into CUDA."""
    _threaded.add(owner)


def _in_child() -> None:
    for owner in list(_threaded):
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(owner))  # Exit, too, leaves it alone then.
    for watcher in list(_watchers):
        watcher.after_fork()
    if "onnxruntime" in sys.modules and sys.platform == "linux":
        _skip_inherited_destructors()


def _skip_inherited_destructors() -> None:
    """At exit, ORT 1.32 waits for ever on its telemetry thread, which a child does not have.

    Exit handlers run newest first. So once Python has finished, C's streams are flushed, and the
    process ends with its status before it reaches the parent's handlers.
    """
    libc = ctypes.CDLL(None)
    if hasattr(libc, "on_exit"):
        libc.on_exit(libc["_exit"], None)
        libc["__cxa_atexit"](libc.fflush, None, None)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_in_child)
