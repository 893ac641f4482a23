"""Registers the queued backends, and gives `torch.cpu` the streams and events of `torch.cuda`."""

import contextlib
import ctypes
import functools
import importlib.util
import threading
import time

import torch
import torch.distributed as dist

from stand_ins import ROWS, add_rows, build

_spec = importlib.util.spec_from_file_location("queued_native", build())
native = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(native)
_capturing = threading.Event()
# The rank's GPU is not GPU 0, which is the current one on every new thread (CUDA's guide, "Device
# Selection"). `strays` has the threads that used GPU 0, and so made a context there.
_selected = threading.local()
_ON_GPU_0 = -1
strays = set()
_context_lock = threading.Lock()


def set_device(device):
    _selected.own = True


@contextlib.contextmanager
def on_device(device):
    before, _selected.own = getattr(_selected, "own", False), True
    try:
        yield
    finally:
        _selected.own = before


def _is_own(device=None):
    if device is None and not getattr(_selected, "own", False):
        strays.add(threading.current_thread().name)
        return False
    return True


class Stream:
    def __init__(self, device=None, priority=0, stream_id=None):
        if stream_id is None:
            stream_id = native.new_stream(priority) if _is_own(device) else _ON_GPU_0
        self.stream_id = stream_id

    def __eq__(self, other):
        return self.stream_id == getattr(other, "stream_id", None)

    def __hash__(self):
        return self.stream_id

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event):
        event.wait(self)

    def wait_stream(self, stream):
        self.wait_event(stream.record_event())

    def query(self):
        return self.record_event().query()

    def synchronize(self):
        self.record_event().synchronize()


class Event:
    mark = None

    def __init__(self, enable_timing=False):
        pass

    def record(self, stream=None):
        self.mark = native.record((stream or current_stream()).stream_id)
        self.captured = _capturing.is_set()

    def wait(self, stream=None):
        if self.mark:
            native.follow((stream or current_stream()).stream_id, self.mark)

    def query(self):
        # A query from any thread spoils a capture (pytorch pull requests 104487 and 148594), and
        # an event that was captured has no state (CUDA's guide, "Prohibited and Unhandled
        # Operations").
        if _capturing.is_set() or (self.mark and self.captured):
            Graph.spoiled = True
            raise RuntimeError("operation not permitted when stream is capturing")
        if _context_lock.locked():
            # It waits for that lock with the GIL held, which its holder then waits for.
            ctypes.PyDLL(None).sleep(60)
        native.check()
        return not self.mark or self.mark.reached

    def synchronize(self):
        while _context_lock.locked():
            time.sleep(0.001)
        if self.mark:
            self.mark.wait()

    def elapsed_time(self, end_event):
        assert self.query()
        assert end_event.query()
        return 1000 * self.mark.until(end_event.mark)


class Graph:
    """Only the rules that hold during a capture: what is captured runs at once, and never again."""

    spoiled = False

    def capture_begin(self):
        Graph.spoiled = False
        _capturing.set()

    def capture_end(self):
        _capturing.clear()
        if Graph.spoiled:
            raise RuntimeError("operation failed due to a previous error during capture")


def current_stream(device=None):
    return Stream(stream_id=native.current_stream() if _is_own(device) else _ON_GPU_0)


@contextlib.contextmanager
def stream(stream):
    # At its end it selects the device that was current (torch/cuda/__init__.py, StreamContext).
    _is_own()
    previous = native.current_stream()
    native.set_stream(stream.stream_id if stream else previous)
    try:
        with on_device(stream):
            yield
    finally:
        native.set_stream(previous)


def _reads_values(name):
    """These reach memory with no operator. torch's C++ comes with no frame, so neither do they."""
    plain = getattr(torch.Tensor, name)

    def read(tensor, *args, **kwargs):
        # numpy(force=True) copies with the GIL held (torch/csrc/utils/tensor_numpy.cpp).
        native.await_values(tensor, kwargs.get("force", False))
        return plain(tensor, *args, **kwargs)

    setattr(torch.Tensor, name, _as_torchs(read))


def _resize(storage, size, plain=torch.UntypedStorage.resize_):
    """CUDA's allocator keeps freed memory valid for queued work. Here the host has to wait."""
    native.await_unused(storage)
    return plain(storage, size)


def _as_torchs(function):
    """Under this file's name, the kit would take the function for the user's own."""
    function.__code__ = function.__code__.replace(co_filename=torch.overrides.__file__)
    return function


def _make(name, store, rank, size, timeout):
    # No timeout ends a kernel: that is the watchdog's job, which the kit turns off.
    gloo = dist.ProcessGroupGloo(store, rank, size, dist.constants.default_pg_timeout)
    seconds = timeout.total_seconds()
    return native.backend(gloo, store, seconds, ROWS[name] == "nccl", name != "rewritten")


def _synchronize(device=None):
    native.synchronize()


def _load_kernel():
    """A first use of a kernel may wait for the device (CUDA's guide, "Lazy Loading"). Queries can
    then block (`finishedGPUExecutionInternal` in torch's ProcessGroupNCCL.cpp)."""
    with _context_lock:
        native.synchronize()


def _batch_isend_irecv(backend, ops, tensors, peers):
    """As ProcessGroupHCCL has it (torch_npu/distributed/distributed_c10d.py)."""
    backend._start_coalescing()
    for op, tensor, peer in zip(ops, tensors, peers, strict=True):
        getattr(backend, op.removeprefix("i"))([tensor], peer, 0)
    return backend._end_coalescing()


torch._C._distributed_c10d.Backend.batch_isend_irecv = _as_torchs(_batch_isend_irecv)
# torch gives this method to NCCL's class, and not to every backend's.
torch._C._distributed_c10d.Backend.get_error = functools.partialmethod(native.error)
native.install()
set_device("cpu")
add_rows()
for _name in ROWS:
    dist.Backend.register_backend(_name, functools.partial(_make, _name), devices="cpu")
for _name in ("tolist", "numpy", "cpu", "__reduce_ex__"):
    _reads_values(_name)
for _function in (_resize, _synchronize, Stream.synchronize, Event.synchronize, Event.record):
    _as_torchs(_function)
torch.UntypedStorage.resize_ = _resize
vars(torch.cpu).update(
    Stream=Stream,
    Event=Event,
    Graph=Graph,
    stream=stream,
    device=on_device,
    set_device=set_device,
    current_stream=current_stream,
    synchronize=_synchronize,
    # Keeps the stream busy for some seconds, as `torch.cuda._sleep` does for some cycles.
    occupy=native.occupy,
    load_kernel=_as_torchs(_load_kernel),
)
