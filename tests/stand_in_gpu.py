"""A GPU made of host memory, so that the Python side of the CUDA path runs on any machine.

It replaces NVIDIA's driver and ORT's CUDA provider, and nothing of the package. Work on a stream
happens only when something waits for it, so a missing wait gives a wrong number. It shows nothing
about the CUDA kernels, ORT's placement of nodes, or speed.
"""

import copy
import ctypes
import itertools
import threading
import weakref
from collections import defaultdict
from types import SimpleNamespace

import numpy as np
import onnxruntime

from ort_optim import kernels
from ort_optim.autodiff import precision
from ort_optim.devices import cuda, cuda_driver, ort
from ort_optim.ir import nodes
from ort_optim.rules import RULES
from ort_optim.rules.operators import operator_name
from ort_optim.runtime import selection

PROVIDER = "CUDAExecutionProvider"
CARDS, LARGEST_ALLOCATION = 2, 1 << 32
OUT_OF_MEMORY = 2
CUDAS_OWN = ("CheckGradient", "CoalesceGradient", "Gate", "Step", "LookupBags", "SoftmaxGradient")


class Driver:
    """The driver's entry points. Each returns 0, or a code for an error."""

    def __init__(self):
        self.allocations = {}  # By address: the memory, and its card.
        self.queues = defaultdict(list)
        self.sessions = []
        self._events, self._handles = {}, itertools.count(100)
        self._thread = threading.local()

    @property
    def contexts(self):
        return self._thread.__dict__.setdefault("stack", [])

    def card_of(self, pointer):
        for start, (memory, card) in list(self.allocations.items()):
            if start <= pointer < start + memory.size:
                return card
        return None

    def allocate(self, nbytes, card):
        memory = np.full(nbytes, 0xFF, np.uint8)
        self.allocations[memory.ctypes.data] = memory, card
        return memory.ctypes.data

    def finish(self, stream):
        while self.queues[stream]:
            self.queues[stream].pop(0)()

    def _give(self, result, value):
        result._obj.value = value
        return 0

    def _enqueue(self, stream, work):
        assert self.contexts, "no context is current"
        self.queues[stream].append(work)
        return 0

    def cuInit(self, flags):
        return 0

    def cuGetErrorString(self, code, text):
        return self._give(text, b"out of memory")

    def cuDeviceGetCount(self, result):
        return self._give(result, CARDS)

    def cuDeviceGet(self, result, index):
        return self._give(result, index)

    def cuDeviceGetName(self, text, length, card):
        text.value = b"Stand-in"
        return 0

    def cuDevicePrimaryCtxRetain(self, result, card):
        return self._give(result, card + 1)

    def cuCtxPushCurrent_v2(self, context):
        self.contexts.append(context)
        return 0

    def cuCtxPopCurrent_v2(self, result):
        return self._give(result, self.contexts.pop())

    def cuStreamCreate(self, result, flags):
        assert self.contexts, "no context is current"
        return self._give(result, next(self._handles))

    cuEventCreate = cuStreamCreate

    def cuStreamDestroy_v2(self, handle):
        return 0

    cuEventDestroy_v2 = cuStreamDestroy_v2

    def cuStreamSynchronize(self, stream):
        assert self.contexts, "no context is current"
        self.finish(stream)
        return 0

    def cuEventRecord(self, event, stream):
        self._events[event] = stream
        return 0

    def cuStreamWaitEvent(self, stream, event, flags):
        other = self._events[event]
        return self._enqueue(stream, lambda: self.finish(other))

    def cuMemAlloc_v2(self, result, nbytes):
        if nbytes > LARGEST_ALLOCATION:
            return OUT_OF_MEMORY
        return self._give(result, self.allocate(nbytes, self.contexts[-1] - 1))

    def cuMemFree_v2(self, pointer):
        for stream in [stream for stream in self.queues if stream >= 100]:
            self.finish(stream)
        self.allocations.pop(pointer, None)
        return 0

    def cuMemsetD8Async(self, pointer, value, nbytes, stream):
        return self._enqueue(stream, lambda: ctypes.memset(pointer, value, nbytes))

    def cuMemcpyAsync(self, target, source, nbytes, stream):
        # As with the real driver, host memory is done with when the call returns.
        if self.card_of(source) is None:
            source = ctypes.string_at(source, nbytes)
        self._enqueue(stream, lambda: ctypes.memmove(target, source, nbytes))
        if self.card_of(target) is None:
            self.finish(stream)
        return 0

    def cuPointerGetAttribute(self, result, attribute, pointer):
        return self._give(result, self.card_of(pointer))


class Array:
    """Another library's GPU array, with a stream of its own."""

    STREAM = 7

    def __init__(self, driver, values, card=0):
        values = np.asarray(values)
        pointer = driver.allocate(max(values.nbytes, 1), card)
        self.driver, self.card, self.read_only = driver, card, False
        self.memory = np.ndarray(values.shape, values.dtype, driver.allocations[pointer][0])
        self.memory[...], self.shape = values, values.shape

    @property
    def __cuda_array_interface__(self):
        address = self.memory.ctypes.data, self.read_only
        return self.memory.__array_interface__ | {"data": address, "stream": self.STREAM}

    def fill_later(self, value):
        self.driver.queues[self.STREAM].append(lambda: self.memory.fill(value))

    def astype(self, dtype):
        self.driver.finish(self.STREAM)
        return Array(self.driver, self.memory.astype(dtype), self.card)

    def ravel(self):
        return self

    def reshape(self, shape):
        return self


class Binding:
    def __init__(self, driver, card, binding):
        self.driver, self.card, self.real, self.addresses = driver, card, binding, {}
        self.allocated = []  # Whether each output that ORT allocates is on the card.

    def _on_host(self, name, device, index, dtype, shape, pointer):
        assert (device, index) == ("cuda", self.card)
        assert self.driver.card_of(pointer) == self.card, f"{name} is not in the card's memory"
        self.addresses[name] = pointer, tuple(shape)
        return name, "cpu", 0, dtype, shape, pointer

    def bind_input(self, *place):
        self.real.bind_input(*self._on_host(*place))

    def bind_output(self, name, device, *place):
        if len(place) > 1:
            return self.real.bind_output(*self._on_host(name, device, *place))
        assert (device, *place) in [("cpu",), ("cuda", self.card)]
        self.allocated.append(device == "cuda")
        self.real.bind_output(name, "cpu")

    def clear_binding_outputs(self):
        self.allocated.clear()
        self.real.clear_binding_outputs()

    def get_outputs(self):
        pairs = zip(self.real.get_outputs(), self.allocated, strict=True)
        return [Output(self, value) if on_card else value for value, on_card in pairs]

    def __getattr__(self, name):
        return getattr(self.real, name)


class Output:
    """An `OrtValue` in the card's memory."""

    def __init__(self, binding, value):
        driver, values = binding.driver, ort.array_of(value)
        self.shape, self.element_type = value.shape, value.element_type
        self.pointer = driver.allocate(max(values.nbytes, 1), binding.card)
        ctypes.memmove(self.pointer, values.ctypes.data, values.nbytes)
        weakref.finalize(self, driver.cuMemFree_v2, self.pointer)

    def device_name(self):
        return "cuda"

    def data_ptr(self):
        return self.pointer


class Session:
    """Runs on the CPU provider. A capture keeps its addresses, and first runs three times."""

    def __init__(self, driver, real, options):
        self.driver, self.real, self.captures = driver, real, {}
        self.card = int(options.get("device_id", 0))
        self.stream = int(options["user_compute_stream"])
        self.capturing = options["enable_cuda_graph"] == "1"
        driver.sessions.append(options)

    def get_providers(self):
        return [PROVIDER, *self.real.get_providers()]

    def get_input_memory_infos(self):
        return [SimpleNamespace(name="Cuda") for _ in self.real.get_inputs()]

    def get_provider_graph_assignment_info(self):
        return []

    def io_binding(self):
        return Binding(self.driver, self.card, self.real.io_binding())

    def run_with_iobinding(self, binding):
        assert self.driver.contexts[-1] == self.card + 1
        self.driver.finish(self.stream)
        runs, thread = 1, threading.current_thread()
        if self.capturing and thread not in self.captures:
            runs, self.captures[thread] = 3, dict(binding.addresses)
        assert not self.capturing or self.captures[thread] == binding.addresses
        for _ in range(runs):
            self.real.run_with_iobinding(binding.real)

    def __getattr__(self, name):
        return getattr(self.real, name)


def overflow_in_float16(monkeypatch):
    """ORT's CPU provider computes float16 as float32. Make its products overflow as a GPU's do."""

    def with_casts(tape, body, sources, dtype):
        recorder, narrow = tape.recorder, set()

        def rewrite():
            for node in real(tape, body, sources, dtype):
                recorder.nodes.append(node := nodes.copy(node))
                narrow.update(node.output if node.op_type in ("MatMul", "Gemm") else ())
                if node.op_type == "Cast" and node.input[0] in narrow:
                    name, y = node.output[0], recorder.fresh("product", np.float32)
                    node.output[0], limited = y.name, (abs(y) > 65504).where(np.inf, y)
                    recorder.node("Identity", [limited], [recorder.tensor(name, np.float32)])

        return recorder.aside(rewrite)[0]

    real = precision.with_casts
    monkeypatch.setattr(precision, "with_casts", with_casts)


def install(monkeypatch):
    """Yields the driver, with `device="cuda"` leading to it."""
    driver, real, load = Driver(), onnxruntime.InferenceSession, kernels.load

    def open_session(model, options=None, providers=None, **others):
        if not providers or providers[0][0] != PROVIDER:
            return real(model, options, providers, **others)
        on_cpu = real(model, options, ["CPUExecutionProvider"], **others)
        return Session(driver, on_cpu, providers[0][1])

    def finalize(owner, release):
        """What outlives the test must not be released through the real driver."""
        return weakref.finalize(owner, lambda: cuda_driver._library is library and release())

    def library():
        return driver

    monkeypatch.setattr(cuda, "weakref", SimpleNamespace(finalize=finalize))
    monkeypatch.setattr(cuda_driver, "_library", library)
    monkeypatch.setattr(onnxruntime, "InferenceSession", open_session)
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [PROVIDER])
    monkeypatch.setattr(onnxruntime, "preload_dlls", lambda: None, raising=False)
    shared = copy.copy(load("cpu"))  # With only the operators that the CUDA library has too.
    rules = {operator_name(kind()) for kind in RULES.values()}
    vars(shared)["operators"] = frozenset({*CUDAS_OWN, *rules})
    monkeypatch.setattr(kernels, "load", lambda device: load("cpu") if device == "cpu" else shared)
    yield driver
    cuda._require_provider.cache_clear()
    selection._automatic.cache_clear()
