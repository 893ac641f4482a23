"""The kit's presence on a rank: it takes jobs and questions from the notebook.

Jobs run one after another on the main thread. The public methods that take no job are called on
the engine's control thread, which keeps answering while a job is blocked.
"""

import asyncio
import builtins
import contextlib
import dataclasses
import getpass
import importlib
import os
import rlcompleter
import signal
import socket
import sys
import threading
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NoReturn

import psutil
import torch
import torch.distributed as dist
from tornado.ioloop import IOLoop

from rankbook._core.devices import BACKENDS
from rankbook._core.protocol import Group, Job, Outcome, Raised, State, Vitals
from rankbook._core.records import Call, Channel, Slot
from rankbook._features.memory.on_rank.sampler import Sampler, count_parameters
from rankbook._features.warnings.hazard.on_rank import Hazards
from rankbook._features.warnings.nonfinite.on_rank import Nonfinites
from rankbook._rank import clock, compat, errors, stacks
from rankbook._rank.compat import tensors
from rankbook._rank.debug.debugger import Console
from rankbook._rank.debug.frames import Frames
from rankbook._rank.debug.reloading import LocalModules
from rankbook._rank.output import Capture
from rankbook._rank.recovery.groups import Groups
from rankbook._rank.recovery.models import Models
from rankbook._rank.watch import thread_state
from rankbook._rank.watch.device_clock import DeviceClock
from rankbook._rank.watch.pending_call import Stopped
from rankbook._rank.watch.streams import Streams
from rankbook._rank.watch.watcher import Watcher

Reply = Callable[[Outcome], None]


class Agent:
    def __init__(self, spec: dict[str, Any], shell: Any, capture: Capture, loop: IOLoop) -> None:
        self.shell, self.capture, self.loop = shell, capture, loop
        self.device = torch.device(spec["device"])
        self.ignore = set(spec["ignore"])
        self.names: dict[str, Any] = {"torch": torch, "dist": dist, "device": self.device}
        self.names |= {name: spec[name] for name in ("rank", "world_size", "local_rank")}
        self.namespace: dict[str, Any] = shell.user_ns
        self.namespace.update(self.names)
        self.queue: deque[tuple[Job, Reply]] = deque()
        self.job: Job | None = None
        self.place: tuple[str, list[str]] = "", []
        self.sampler: Sampler | None = None
        # After a failure no queued job starts, or its calls could pair with abandoned ones.
        self.paused = False
        self._armed = self._cut = False
        self._next_signal = self._unwound = 0.0

        self.groups = Groups(spec)
        watcher = self.watcher = Watcher(spec["rank"], self.groups)
        self.watching = spec["watch"] and compat.supports("watch")
        self.models: Models | None = None
        self.hazards: Hazards | None = None
        self.nonfinites: Nonfinites | None = None
        self.clock: DeviceClock | None = None
        self.streams: Streams | None = None
        backend = BACKENDS[spec["backend"]]
        self.aborts = self.watching and backend.recovery == "abort"
        # The kit sets the rank's device, and binds no group to it.
        warnings.filterwarnings("ignore", r"barrier\(\): using the device under current context")
        if self.watching:
            watcher.install()
            if backend.queued or self.device.type != "cpu":
                self.clock = watcher.clock = DeviceClock(self.device)
                self.clock.watch_captures()
                self.streams = Streams(self.clock)
            count_parameters()
            self.models = Models(watcher)
            self.hazards = None if "hazard" in self.ignore else Hazards(watcher)
            self.nonfinites = None if "nonfinite" in self.ignore else Nonfinites(self.clock)
            observers = self.clock, self.streams, self.nonfinites, self.hazards
            watcher.observers += filter(None, observers)
        self.frames = Frames(self.namespace, set(self.names))
        self.modules = LocalModules()
        self.console = Console(watcher.stopping)
        self.answer, self.adjust_clock = self.console.answer, clock.adjust
        # Where addresses have no names, joining the store warns; that is no part of the first cell.
        capture.take()
        builtins.input = getpass.getpass = _refuse_input

    def submit(self, job: Job, reply: Reply) -> None:
        self.queue.append((job, reply))
        self.loop.add_callback(self._work)
        IOLoop.current().call_later(0.1, self._tick, job)

    def _tick(self, job: Job) -> None:
        """Keep output files small and memory curves going, even when nobody is asking."""
        if self.job is job:
            self.capture.collect()
            if (sampler := self.sampler) and sampler.tracker:
                with stacks.main_thread() as main:
                    place = stacks.place(main)
                del main
                sampler.tick(*place)
        if self.job is job or any(queued is job for queued, _ in list(self.queue)):
            IOLoop.current().call_later(0.1, self._tick, job)

    def poll(self, channels: set[Channel], slots: set[Slot]) -> State:
        queued, job = bool(self.queue) and not self.paused, self.job
        state = State(job.id if job else None, active=queued and not job)
        with stacks.other_threads() as frames:
            behind = thread_state.locate(state, frames, self.watcher, self.streams)
        thread_state.look_up(state, self.watcher, behind, channels, slots)
        state.prompt = self.console.prompt
        state.active = state.active or state.prompt is not None
        if job and job.function == "cell:run":
            state.outputs = self.capture.take()
        if (sampler := self.sampler) and sampler.tracker and (samples := sampler.samples):
            state.memory = [*samples[: -1 : len(samples) // 100 + 1], samples[-1]]
        return state

    def complete(self, text: str) -> list[str]:
        completer = rlcompleter.Completer(self.namespace)
        with contextlib.suppress(Exception):  # An attribute's getter may raise anything.
            matches = (completer.attr_matches if "." in text else completer.global_matches)(text)
            return [match.rstrip("(): ") for match in matches]
        return []

    def vitals(self) -> Vitals:
        if self.device.type == "cpu":
            memory = psutil.Process().memory_full_info().uss
        else:
            memory = torch.get_device_module(self.device.type).memory_allocated(self.device)
        groups = self.groups.describe()[0] if self.watching else []
        return Vitals(socket.gethostname(), os.getpid(), self.job is not None, memory, groups)

    def brace(self) -> list[str]:
        """A stop is coming. Returns the variables that it may leave half written.

        Every rank is braced before any is stopped, because one rank's cut reaches its peers.
        """
        self.paused = True
        while self.queue:
            job, reply = self.queue.popleft()
            reply(Outcome(job.id, stopped=True))
        if self.streams and self.aborts:
            self.streams.note_losses()
        lost = list(self.streams.lost.values()) if self.streams else []
        names = thread_state.partial_names(self.watcher, lost, self.namespace)
        self._next_signal, self._unwound = 0.0, time.monotonic() + 1
        self.watcher.stopping.set()
        return names

    def stop(self, cut: bool) -> bool:
        """Stop the running job. Sent again and again until it has ended on every rank.

        Returns whether the groups are lost. If one rank's are, `cut` tells all: an abort may wait
        for those of the others.
        """
        watcher, now = self.watcher, time.monotonic()
        # A blocked rank is given the time to raise by itself: a signal that arrived during the
        # unwinding could land in the `__exit__` of one of the user's contexts.
        self._next_signal = self._next_signal or now + 0.15
        if self.streams and self.aborts:
            self.streams.note_losses()
        on_stream = bool(self.streams and self.streams.lost)
        unfinished = any(pending.call.end is None for pending in watcher.pending_calls)
        cut = cut or bool(watcher.waiting or (self.job and (unfinished or on_stream)))
        cut = cut or bool(self.job and watcher.exempt)
        if on_stream and not self._cut:
            # The signal goes first, so that a blocked item() raises before its value is used.
            self._next_signal = now
        if self.job and now >= self._next_signal:
            self._next_signal = now + 1
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)
        if cut:
            watcher.broken = self._cut = True
            self.groups.cut()
            watcher.waits.cancel()
        return watcher.broken

    def resume(self) -> tuple[list[Group], int]:
        """Take jobs again. Returns the groups that are registered, and how many were ever made."""
        self.paused = self._cut = False
        if self.streams:
            self.streams.lost = {}
        self.watcher.stopping.clear()
        self.loop.add_callback(self._work)
        return self.groups.describe() if self.watching else ([], 0)

    def _work(self) -> None:
        while self.queue and not self.paused:
            # Set before the job leaves the queue, so that a poll never finds the rank idle.
            self.job, reply = self.queue[0]
            try:
                self.queue.popleft()
            except IndexError:
                break
            outcome = self._run(self.job)
            self.paused = self.paused or bool(outcome.raised or outcome.stopped or outcome.broken)
            reply(outcome)
        self.job = None

    def _run(self, job: Job) -> Outcome:
        watcher, outcome = self.watcher, Outcome(job.id)
        watcher.start_job()
        if self.models:
            self.models.steps.clear()
        loop = asyncio.get_running_loop()
        # As under torchrun, the user's code may start an event loop of its own.
        asyncio._set_running_loop(None)
        try:
            self._follow(job.place)
            module, name = job.function.split(":")
            function = getattr(importlib.import_module(f"rankbook._rank.{module}"), name)
            if module in ("cell", "jobs"):
                outcome.value = function(self, outcome, *job.args)
            else:
                with self.interruptible(), self._unwatched():
                    outcome.value = function(self.namespace, *job.args)
        except BaseException as error:
            outcome.raised = self.explain(error)
        finally:
            asyncio._set_running_loop(loop)
        if watcher.stopping.is_set() and outcome.raised:
            outcome.raised, outcome.stopped = None, True
        outcome.broken = watcher.broken or not dist.is_initialized()
        return outcome

    def _follow(self, place: tuple[str, list[str]]) -> None:
        """Follow the notebook's directory and path when they change, not when the rank's do."""
        directory, path = place
        # Another machine has a Python of its own, and may not have the directory.
        remote = self.groups.spec["remote"]
        if directory != self.place[0] and (not remote or Path(directory).is_dir()):
            os.chdir(directory)
        if path != self.place[1] and not remote:
            sys.path[:] = path
        self.place = place

    @contextlib.contextmanager
    def _unwatched(self) -> Iterator[None]:
        self.watcher.exempt = True
        try:
            with tensors.plain_functions():
                yield
        finally:
            self.watcher.exempt = False

    @contextlib.contextmanager
    def interruptible(self) -> Iterator[None]:
        """Only inside may a stop raise: elsewhere it would cut the kit's own bookkeeping short."""

        def on_signal(*_: object) -> None:
            # A stop that is already unwinding must not be cut short by another.
            unwinding = isinstance(sys.exception(), Stopped) and time.monotonic() < self._unwound
            committed = threading.get_ident() in self.watcher.waits.committed
            if self._armed and not (committed or unwinding):
                raise Stopped

        signal.signal(signal.SIGINT, on_signal)
        self._armed = True
        try:
            if self.watcher.stopping.is_set():
                raise Stopped
            yield
        finally:
            self._armed = False
            if self.console.asked:
                # A debugger that was left with `next` would step on into the kit.
                sys.settrace(None)

    def explain(self, error: BaseException) -> Raised:
        self._armed = False
        raised = errors.explain(error)
        # What follows a failure that its caller did not hear of comes from that failure.
        transport = raised.transport or bool(self.watcher.failure)
        return dataclasses.replace(raised, step=self.watcher.step, transport=transport)

    @contextlib.contextmanager
    def awaiting_peers(self) -> Iterator[None]:
        """At the end, wait for what the cell's calls returned without waiting for."""
        watcher = self.watcher
        try:
            yield
        except Exception:
            # Had the host not run ahead of a call that never ends, it would not have raised.
            if self.streams and not watcher.broken:
                self.streams.drain(watcher.waits)
            raise
        if watcher.failure:
            watcher.check_sound()
        if self.streams:
            self.streams.drain(watcher.waits)
        watcher.meetings.await_outsiders(self.groups.spec["world_size"])

    def read_device(self, outcome: Outcome) -> Call | None:
        """Collect what the device has finished. Returns the first awaited call that is lost."""
        if not (self.streams and self.clock):
            return None
        watcher, lost = self.watcher, self.streams.lost
        if outcome.raised and self.aborts and (watcher.stopping.is_set() or watcher.broken):
            self.streams.note_losses()
        if not lost:
            watcher.notice_ends(sys.maxsize)
        unfinished = {*lost, *(entry.call for entry in self.streams.unfinished())}
        self.clock.finish_cell(unfinished, stuck=bool(outcome.raised and unfinished))
        for call in unfinished:
            call.end = None
        watcher.broken = watcher.broken or bool(lost)
        return next((call for call, entry in list(lost.items()) if entry.awaited), None)

    def gather(self, outcome: Outcome) -> None:
        """Fill in what a cell recorded."""
        watcher = self.watcher
        outcome.calls = list(watcher.calls)
        outcome.dropped = watcher.seq - len(outcome.calls)
        outcome.unfinished = any(call.end is None for call in outcome.calls) or bool(
            outcome.raised and watcher.meetings.last
        )
        watcher.meetings.last = None
        # Reading a device's memory behind an unfinished call could wait for ever.
        sound = not (watcher.broken or (outcome.raised and self.clock and outcome.unfinished))
        if self.hazards:
            outcome.notices = self.hazards.finish_cell(outcome.raised is None)
        if self.nonfinites:
            outcome.nonfinite = self.nonfinites.finish_cell(sound)
        if self.models and "divergence" not in self.ignore and (sound or not self.clock):
            outcome.replicas = self.models.replicas(self.namespace)
        if self.models and outcome.raised is None:
            self.models.settle()
        if self.watching:
            self.groups.sweep()
        outcome.outputs = self.capture.take()


def _refuse_input(*_: Any, **__: Any) -> NoReturn:
    raise RuntimeError(
        "A rank has no keyboard, so it cannot ask for input. Ask in an ordinary cell, and send "
        'the answer with lab["answer"] = input().'
    )
