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
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NoReturn

import psutil
import torch
import torch.distributed as dist
from tornado.ioloop import IOLoop

from rankbook._engine import clock, errors, internals, stacks, whereabouts
from rankbook._engine.debugger import Console
from rankbook._engine.flight import Stopped
from rankbook._engine.frames import Frames
from rankbook._engine.groups import Groups
from rankbook._engine.hazards import Hazards
from rankbook._engine.internals import tensors
from rankbook._engine.meeting import Meetings
from rankbook._engine.memory import Sampler, count_parameters
from rankbook._engine.models import Models
from rankbook._engine.nonfinite import Nonfinites
from rankbook._engine.output import Capture
from rankbook._engine.reloading import LocalModules
from rankbook._engine.timing import DeviceClock
from rankbook._engine.watcher import Watcher
from rankbook._protocol import Group, Job, Outcome, Raised, State, Vitals
from rankbook._records import Channel, Slot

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
        self._armed = False
        self._next_signal = 0.0

        self.groups = Groups(spec)
        watcher = self.watcher = Watcher(spec["rank"], self.groups)
        self.meetings = Meetings(watcher)
        self.watching = spec["watch"] and internals.supports("watch")
        self.models: Models | None = None
        self.hazards: Hazards | None = None
        self.nonfinites: Nonfinites | None = None
        self.clock: DeviceClock | None = None
        if self.watching:
            watcher.install()
            self.groups.watch(self.meetings.before)
            count_parameters()
            self.models = Models(watcher)
            self.hazards = None if "hazard" in self.ignore else Hazards(watcher)
            self.nonfinites = None if "nonfinite" in self.ignore else Nonfinites()
            self.clock = None if self.device.type == "cpu" else DeviceClock(self.device)
            watcher.observers += filter(None, (self.clock, self.nonfinites, self.hazards))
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
        on_stream = self.clock.unfinished() if self.clock else []
        with stacks.other_threads() as frames:
            whereabouts.locate(state, frames, self.watcher, on_stream, job is not None)
        whereabouts.look_up(state, self.watcher, channels, slots)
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
        names = whereabouts.partial_names(self.watcher, self.namespace)
        self.watcher.stopping.set()
        self._next_signal = 0.0
        return names

    def stop(self) -> None:
        """Stop the running job. Sent again and again until it has ended."""
        watcher = self.watcher
        # A blocked rank is given the time to raise by itself: a signal that arrived during the
        # unwinding could land in the `__exit__` of one of the user's contexts.
        self._next_signal = self._next_signal or time.monotonic() + 0.15
        unfinished = any(flight.call.end is None for flight in list(watcher.flights.values()))
        on_stream = self.clock is not None and self.clock.unfinished()
        if watcher.waiting or (self.job and (unfinished or on_stream or watcher.exempt)):
            watcher.broken = True
            self.groups.cut()
        if self.job and time.monotonic() >= self._next_signal:
            self._next_signal = time.monotonic() + 1
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)

    def resume(self) -> tuple[list[Group], int]:
        """Take jobs again. Returns the groups that are registered, and how many were ever made."""
        self.paused = False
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
            function = getattr(importlib.import_module(f"rankbook._engine.{module}"), name)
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
            if self._armed:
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
        return dataclasses.replace(errors.explain(error), step=self.watcher.step)

    def await_peers(self) -> None:
        """Wait for what the cell's calls returned without waiting for."""
        if self.clock:
            self.clock.drain(self.watcher)
        self.meetings.await_outsiders(self.groups.spec["world_size"])

    def gather(self, outcome: Outcome) -> None:
        """Fill in what a cell recorded."""
        watcher = self.watcher
        sound = not (watcher.broken or (outcome.raised and self.clock))
        outcome.calls = list(watcher.calls)
        outcome.dropped = watcher.seq - len(outcome.calls)
        outcome.unfinished = any(call.end is None for call in outcome.calls) or bool(
            outcome.raised and (self.meetings.last or (self.clock and self.clock.unfinished()))
        )
        self.meetings.last = None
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
