"""A network that has only loopback, for the servers that tests start."""

import contextlib
import ctypes
import fcntl
import functools
import os
import socket
import struct
import sys

import pytest

_NETWORK, _SET_FLAGS, _UP_AND_LOOPBACK = 0x40000000, 0x8914, 0x49

QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Ray then asks no public address for its own.
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
}


def _current():
    return os.open("/proc/thread-self/ns/net", os.O_RDONLY)


@functools.cache
def _namespaces():
    """This one and ours. There is one for the process, since gRPC's threads outlive a test."""
    libc, outer = ctypes.CDLL(None, use_errno=True), _current()
    if libc.unshare(_NETWORK):
        pytest.skip("needs a network of its own: run the tests as root, or under `unshare -rn`")
    with socket.socket() as handle:
        fcntl.ioctl(handle, _SET_FLAGS, struct.pack("16sH22x", b"lo", _UP_AND_LOOPBACK))
    return libc, outer, _current()


@contextlib.contextmanager
def only_loopback():
    """For this thread, and the threads and processes that it starts."""
    if sys.platform != "linux":
        pytest.skip("needs Linux's network namespaces")
    libc, outer, ours = _namespaces()
    with pytest.MonkeyPatch.context() as patch:
        for name, value in QUIET.items():
            patch.setenv(name, value)
        assert libc.setns(ours, _NETWORK) == 0
        try:
            yield
        finally:
            libc.setns(outer, _NETWORK)
