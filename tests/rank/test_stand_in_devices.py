"""The device table against stand-ins for hardware that is absent.

A stand-in offers only what every vendor's module has. That is checked here against torch.cuda and
torch.xpu; torch_npu cannot be installed, and its names were read from torch_npu/npu/__init__.py
and streams.py.
"""

import contextlib
import inspect
import sys
import threading
import types

import pytest
import torch

from rankbook._core.devices import BACKENDS, DEVICE_TYPES, choose
from rankbook._core.protocol import State
from rankbook._core.records import Call, Channel, SequenceNumber
from rankbook._diagnose import deadlock
from rankbook._rank import clock
from rankbook._rank.launch import services
from rankbook._rank.memory.sampler import Sampler
from rankbook._rank.memory.tracker import Tracker
from rankbook._rank.recovery.waits import Waits
from rankbook._rank.watch.device_clock import DeviceClock
from rankbook._rank.watch.pending_call import PendingCall, Stopped
from rankbook._rank.watch.streams import Streams

ACCELERATORS = [name for name in DEVICE_TYPES if name != "cpu"]


class StandIn:
    """A device with one stream, which has run the first `done` events, 2 ms apart."""

    def __init__(self):
        self.recorded, self.done, self.resets = 0, 0, 0
        device = self

        class Event:
            def __init__(self, enable_timing=False):
                assert enable_timing

            def record(self, stream=None):
                self.number = device.recorded = device.recorded + 1

            def query(self):
                return self.number <= device.done

            def synchronize(self):
                device.done = self.number

            def elapsed_time(self, end_event):
                assert end_event.query()
                return 2.0 * (end_event.number - self.number)

        self.Event = Event

    class Stream:
        stream_id = 7

        def __init__(self, device=None, priority=0):
            pass

    def is_available(self):
        return True

    def device_count(self):
        return 2

    def current_stream(self, device=None):
        return self.Stream()

    def stream(self, stream):
        return contextlib.nullcontext()

    def device(self, device):
        return contextlib.nullcontext()

    def memory_stats(self, device=None):
        kinds = [
            f"{k}_bytes.all.{w}" for k in ("allocated", "reserved") for w in ("current", "peak")
        ]
        return dict(zip(kinds, (1, 2, 3, 4), strict=True))

    def mem_get_info(self, device=None):
        return 5, 9

    def reset_peak_memory_stats(self, device=None):
        self.resets += 1


@pytest.mark.parametrize("real", [torch.cuda, torch.xpu], ids=["cuda", "xpu"])
def test_the_stand_in_agrees_with_torch(real):
    fake = StandIn()
    pairs = [(fake, real), (fake.Event, real.Event)]
    for ours, theirs in pairs:
        for name, function in inspect.getmembers(ours, inspect.isroutine):
            if not name.startswith("_"):
                wanted = inspect.signature(getattr(theirs, name)).parameters
                assert list(inspect.signature(function).parameters) == list(wanted), name
    assert "enable_timing" in inspect.signature(real.Event).parameters
    assert "priority" in inspect.signature(real.Stream).parameters
    assert hasattr(getattr(real, DEVICE_TYPES[real.__name__[6:]].graph), "capture_begin")
    assert hasattr(torch.Stream, "stream_id")
    assert callable(real.Stream.query)
    assert callable(real.set_device)
    assert callable(real.memory_allocated)


@pytest.fixture(params=ACCELERATORS)
def device(request, monkeypatch):
    fake, absent = StandIn(), types.SimpleNamespace(is_available=lambda: False)
    monkeypatch.setattr(
        torch, "get_device_module", lambda k: fake if k == request.param else absent
    )
    if package := DEVICE_TYPES[request.param].package:
        module = types.ModuleType(package)
        module.__spec__ = object()
        monkeypatch.setitem(sys.modules, package, module)
    fake.type = request.param
    return fake


def test_detection_and_choice(device, monkeypatch):
    backend = DEVICE_TYPES[device.type].backends[0]
    monkeypatch.setattr(torch.distributed, "is_backend_available", ("gloo", backend).__contains__)
    plan = choose(None, None, None, services.look_at_machine())
    assert (plan.backend, plan.devices) == (backend, (f"{device.type}:0", f"{device.type}:1"))


def test_memory_comes_from_the_allocator(device):
    sample = Sampler(device, Tracker(device)).read()
    figures = sample.allocated, sample.max_allocated, sample.reserved, sample.max_reserved
    assert (figures, sample.free, device.resets) == ((1, 2, 3, 4), 5, 1)
    assert Sampler(device, None).exact
    assert device.resets == 1


def queue(device, *observers):
    call = Call(0, 1, "all_reduce", "default", (0, 1), device=f"{device.type}:0")
    call._sequence = SequenceNumber(Channel("default"), 0)
    pending = PendingCall(
        call, [], [], BACKENDS[DEVICE_TYPES[device.type].backends[0]], on_device=True
    )
    for stage in ("starting", "issued", "ended", "released"):
        for observer in observers:
            getattr(observer, stage)(pending)
    return call


def test_times_come_from_events(device, monkeypatch):
    timer = DeviceClock(device)
    call = queue(device, timer)
    device.done = 3
    monkeypatch.setattr(clock, "now", lambda: 100.0)
    timer.finish_cell((), stuck=False)
    assert (call.stream, call.start, call.end) == (7, 99.996, 99.998)


def test_a_queued_call_that_a_peer_skipped_is_a_hang_and_can_be_left(device):
    timer = DeviceClock(device)
    streams = Streams(timer)
    call, behind = queue(device, timer, streams), queue(device, timer, streams)
    assert streams.position(()) == ([], [])
    device.done = 1
    assert streams.position(()) == ([call], [behind])
    channel = call._sequence.channel
    states = {0: State(1, maybe=[call], counts={channel: 1})}
    assert deadlock.stuck(states | {1: State(counts={channel: 0})}, {0, 1}, ()) == {0: call}
    assert deadlock.stuck(states | {1: State(counts={channel: 1})}, {0, 1}, ()) == {}

    waits = Waits(threading.Event())
    waits.stopping.set()
    with pytest.raises(Stopped):
        streams.drain(waits)
