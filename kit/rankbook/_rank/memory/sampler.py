"""Samples a rank's memory while a cell runs."""

import contextlib
import ctypes
import functools
import time
from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import psutil
import torch

from rankbook._core.findings import Kind
from rankbook._core.protocol import Cell, Raised
from rankbook._core.records import MAX_SAMPLES, LiveTensor, MemorySample, Usage
from rankbook._rank import clock, events, stacks
from rankbook._rank.compat import tensors
from rankbook._rank.compat.probes import supports
from rankbook._rank.memory.tracker import Tracker
from rankbook._rank.observer import Observer
from rankbook._rank.watch.pending_call import PendingCall

if TYPE_CHECKING:
    from rankbook._rank.agent import Agent

FLAT = 1 << 14
_MALLINFO = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"


class _Mallinfo(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_size_t) for name in _MALLINFO.split())


_mallinfo = getattr(ctypes.CDLL(None), "mallinfo2", None)
if _mallinfo:
    _mallinfo.restype = _Mallinfo
_sampler: "Sampler | None" = None
# How many have been put into modules so far.
_parameters = [0]


def _count_parameter(*_: Any) -> None:
    _parameters[0] += 1


@functools.cache
def count_parameters() -> None:
    events.parameter_added.subscribe(_count_parameter)


def sampler_for(agent: "Agent", cell: Cell) -> "Sampler":
    tracker = Tracker(agent.device) if cell.options.memory and supports("memory") else None
    agent.watcher.prompt_release = tracker is not None
    sampler = Sampler(agent.device, tracker)
    sampler.wanted = cell.options.memory or any(f.warning == Kind.LEAK for f in agent.features)
    if agent.watching:
        count_parameters()
    return sampler


def current() -> MemorySample:
    """The four figures of the running cell, now."""
    if _sampler is None:
        raise RuntimeError("Memory is read on a rank: call this in a %%px cell.")
    if not _sampler.exact:
        raise RuntimeError(
            "torch keeps no memory counters for the CPU. Run this again with `--memory`, "
            "which counts its tensors."
        )
    return _sampler.read()


def free(device: torch.device) -> int | None:
    if device.type == "cpu":
        return int(psutil.virtual_memory().available)
    try:
        return int(torch.get_device_module(device.type).mem_get_info(device)[0])
    except RuntimeError:  # Some devices do not report it.
        return None


class Sampler(Observer):
    """With a tracker, the cell asked for memory. Without, it gets what is cheap to read."""

    # The fraction of a plain cell's time that sampling may take, after the first few milliseconds.
    budget = 0.02
    # The rest are left for the peak and the moments around it.
    most = MAX_SAMPLES - 50

    def __init__(self, device: torch.device, tracker: Tracker | None) -> None:
        global _sampler  # noqa: PLW0603
        _sampler = self
        self.device, self.tracker = device, tracker
        self.module: Any = None if device.type == "cpu" else torch.get_device_module(device.type)
        self.exact = bool(self.module or tracker)
        self.process = psutil.Process() if tracker else None
        self.samples: list[MemorySample] = []
        self.visits: Counter[tuple[str, int, str, bool]] = Counter()
        self.seq = self.peak = self.ticks = 0
        self.stride, self.wanted = 1, True
        # Not while the tensors that exist already are being counted, nor after the code.
        self.ticking = False
        self.largest: list[LiveTensor] = []
        # While a plain cell's memory does not change, it is sampled less often.
        self.flat = False
        self.parameters, self.backward = _parameters[0], -1
        self.began, self.spent = time.monotonic(), 0.0
        if self.module and tracker:
            self.module.reset_peak_memory_stats(device)

    def read(self) -> MemorySample:
        now = clock.now()
        if self.module:
            stats = self.module.memory_stats(self.device)
            figures = [
                stats.get(f"{kind}_bytes.all.{when}", 0)
                for kind in ("allocated", "reserved")
                for when in ("current", "peak")
            ]
            return MemorySample(now, *figures, free=free(self.device) if self.tracker else None)  # type: ignore[misc]
        if self.tracker and self.process:
            stacks.await_readers()
            resident = self.process.memory_info().rss
            self.peak = max(self.peak, resident)
            with (ledger := self.tracker.ledger).lock:
                return MemorySample(clock.now(), ledger.allocated, ledger.peak, resident, self.peak)
        heap = _mallinfo() if _mallinfo else _Mallinfo()
        used = heap.uordblks + heap.hblkhd
        self.peak = max(self.peak, used)
        return MemorySample(now, used, self.peak, 0, 0)

    @contextlib.contextmanager
    def around(self) -> Iterator[None]:
        with self.tracker.tracking() if self.tracker else contextlib.nullcontext():
            if self.tracker:
                self.take()
                self.ticking = True
            yield

    def progress(self) -> list[MemorySample]:
        samples = self.samples if self.tracker else []
        return samples and [*samples[: -1 : len(samples) // 100 + 1], samples[-1]]

    def leaving(self, names: dict[str, Any], raised: Raised | None) -> None:
        tracker, full = self.tracker, bool(raised and raised.out_of_memory)
        self.ticking = False
        if tracker or self.samples or full:
            self.take()
        if full and tracker is None:
            tracker = Tracker(self.device)
            tracker.find_live()
        self.largest = tracker.largest(names) if tracker else []

    def record(self, raised: Raised | None, readable: bool) -> Usage:
        # Too few samples show no growth, and asking costs more than a small cell does.
        capacity = free(self.device) if len(self.samples) > 4 else None
        breakdown = self.tracker.breakdown() if self.tracker else None
        return Usage(self.samples, self.exact, capacity, self.largest, breakdown)

    def starting(self, pending: PendingCall) -> None:
        if not self.wanted:
            return
        call, via = pending.call, pending.call._via
        self.seq += 1
        # Whether a repeat of this call means another iteration. Memory is expected to grow while a
        # model is being built, a pipeline fills, or a library works through a model's layers.
        building, self.parameters = self.parameters != _parameters[0], _parameters[0]
        if building or call.op in ("send", "recv"):
            loops = False
        elif via.backward:
            earlier, self.backward = self.backward, tensors.backward_pass()
            loops = earlier != self.backward
        else:
            loops = not via.library
        site = call.file, call.line, call.op, loops
        visit = self.visits[site] = self.visits[site] + 1
        # No curve is drawn of the heap, so the calls within an iteration are sampled less often.
        rarely = 7 if not (loops or self.exact) else 8 if self.flat and visit > 16 else 1
        if (visit - 1) % (self.stride * rarely):
            return
        # glibc walks its free lists for this, which can take tens of milliseconds.
        if self.tracker or self.spent < 0.01 + self.budget * (time.monotonic() - self.began):
            start = time.thread_time()
            sample = self.take(call.file, call.line)
            sample._op, sample._visit, sample._loops = call.op, visit, loops
            self.spent += time.thread_time() - start
            if not self.tracker and len(self.samples) > 1:
                self.flat = abs(sample.allocated - self.samples[-2].allocated) < FLAT

    def tick(self) -> None:
        self.ticks += 1
        if self.ticking and self.ticks % self.stride == 0:
            with stacks.main_thread() as main:
                place = stacks.place(main)
                del main
            self.take(*place)._visit = self.ticks + 1

    def take(self, file: str = "", line: int = 0) -> MemorySample:
        if len(self.samples) >= self.most:
            self._thin()
        sample = self.read()
        sample._seq, sample._file, sample._line = self.seq, file, line
        self.samples.append(sample)
        return sample

    def _thin(self) -> None:
        """Keep every other visit of each site, and the highest sample."""
        self.stride *= 2
        first, *rest = self.samples
        top = max(rest, key=lambda sample: sample.allocated)
        kept = [s for s in rest if s is top or (s._visit - 1) % self.stride == 0]
        self.samples = [first, *kept[-(self.most * 3 // 4) :]]
