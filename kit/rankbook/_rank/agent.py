"""The part of rankbook on a rank that takes jobs and requests from the notebook.

Jobs run one after another on the main thread. The public methods that take no job are called on
the engine's control thread, which keeps answering while a job is blocked.
"""

import asyncio
import contextlib
import dataclasses
import os
import rlcompleter
import socket
import sys
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import psutil
import torch
import torch.distributed as dist
from tornado.ioloop import IOLoop

from rankbook._core.devices import BACKENDS
from rankbook._core.protocol import (
    Cell,
    Job,
    Outcome,
    Raised,
    RankSpec,
    Registry,
    State,
    Vitals,
    working_directory,
)
from rankbook._core.records import Channel, SequenceNumber
from rankbook._core.text import SCREENS, file_label, screen_line
from rankbook._rank import clock, errors, stacks
from rankbook._rank.compat.patches import patch
from rankbook._rank.compat.probes import supports
from rankbook._rank.debug.caught import Catches
from rankbook._rank.debug.debugger import Console
from rankbook._rank.debug.frames import Frames
from rankbook._rank.debug.readings import Readings
from rankbook._rank.debug.reloading import LocalModules
from rankbook._rank.debug.reruns import Reruns
from rankbook._rank.feature import RankFeature
from rankbook._rank.observer import CellDiscarded, Observer
from rankbook._rank.output import Capture
from rankbook._rank.reads import ReadLog
from rankbook._rank.recovery.descriptors import Reserve
from rankbook._rank.recovery.groups import Groups
from rankbook._rank.recovery.models import Models
from rankbook._rank.recovery.orphans import Orphans
from rankbook._rank.recovery.stopping import Stopper
from rankbook._rank.watch import thread_state
from rankbook._rank.watch.device_clock import DeviceClock
from rankbook._rank.watch.streams import Streams
from rankbook._rank.watch.watcher import Watcher

Reply = Callable[[Outcome], None]
_python_format = warnings.formatwarning


class Agent:
    def __init__(self, spec: RankSpec, shell: Any, capture: Capture, loop: IOLoop) -> None:
        self.shell, self.capture, self.loop = shell, capture, loop
        self.device = torch.device(spec["device"])
        self.names: dict[str, Any] = {"torch": torch, "dist": dist, "device": self.device}
        self.names |= {"rank": spec["rank"], "local_rank": spec["local_rank"]}
        self.names["world_size"] = spec["world_size"]
        self.namespace: dict[str, Any] = shell.user_ns
        self.namespace.update(self.names)
        self.queue: deque[tuple[Job, Reply]] = deque()
        self.job: Job | None = None
        self.place: tuple[str, list[str]] = "", []
        self.features: Sequence[RankFeature] = ()
        # By their features' names: the observers of every cell, and those of the running one.
        self.installed: dict[str, Observer] = {}
        self.observers: dict[str, Observer] = {}
        # After a failure no queued job starts, or its calls could pair with abandoned ones.
        self.paused = False

        # Enough for a default group, and for the files that rankbook opens as it recovers.
        self.reserve = Reserve(spec["world_size"] + 16)
        self.groups = Groups(spec)
        watcher = self.watcher = Watcher(spec["rank"], self.groups)
        self.watching = spec["watch"] and supports("watch")
        self.models = Models(watcher)
        # The last exception was an observer's way to end the cell.
        self.discarded = False
        self.orphans = Orphans(self.groups)
        self.streams: Streams | None = None
        backend = BACKENDS[spec["backend"]]
        # rankbook sets the rank's device, and binds no group to it.
        warnings.filterwarnings("ignore", r"barrier\(\): using the device under current context")
        if self.watching:
            watcher.install()
            self.models.install()
            if backend.queued or self.device.type != "cpu":
                watcher.clock = DeviceClock(self.device)
                watcher.clock.watch_captures()
                self.streams = Streams(watcher.clock)
                watcher.observers = [watcher.clock, self.streams]
        aborting = self.streams if backend.recovery == "abort" else None
        self.stopper = Stopper(watcher, aborting, self.models.steps)
        self.frames = Frames(self.namespace, self.names)
        self.confirm = self.frames.confirmed.append
        self.catches = Catches(lambda: watcher.step)
        self.catches.install()
        # Behind a call that is stuck on a stream, a tensor's values would never come.
        readable = not self.streams or self.device.type != "cpu"
        readings = Readings(watcher, self.frames, self.catches, readable)
        self.trail, self.read_forks = readings.trail, readings.read
        self.reruns = Reruns(self.namespace, self.names)
        self.modules = LocalModules()
        self.console = Console(watcher.stopping)
        self.answer, self.adjust_clock = self.console.answer, clock.adjust
        # Where addresses have no names, joining the store warns; that is no part of the first cell.
        capture.take()
        patch("builtins", "input", _refuse_input)
        patch("getpass", "getpass", _refuse_input)
        patch("warnings", "formatwarning", _format_warning)
        if not spec["remote"]:
            ReadLog(spec["folder"]).install()
        # IPython sets it, and libraries such as Lightning then refuse to run distributed.
        vars(sys).pop("ps1", None)

    def install(self, features: Sequence[RankFeature]) -> None:
        self.features = features
        for feature in features if self.watching else ():
            if observer := feature.install(self):
                self.installed[type(feature).__name__] = observer
                self.watcher.observers += [observer]

    def submit(self, job: Job, reply: Reply) -> None:
        self.queue.append((job, reply))
        self.loop.add_callback(self._work)
        IOLoop.current().call_later(0.1, self._tick, job)

    def _tick(self, job: Job) -> None:
        """Keep output files small and memory curves going, even when nobody is asking."""
        if self.job is job:
            self.capture.collect()
            for observer in self.observers.values():
                observer.tick()
        if self.job is job or any(queued is job for queued, _ in list(self.queue)):
            IOLoop.current().call_later(0.1, self._tick, job)

    def poll(self, channels: set[Channel], sequences: set[SequenceNumber]) -> State:
        queued, job = bool(self.queue) and not self.paused, self.job
        state = State(job.id if job else None, active=queued and not job)
        with stacks.other_threads() as frames:
            behind = thread_state.locate(state, frames, self.watcher, self.streams)
        thread_state.look_up(state, self.watcher, behind, channels, sequences)
        state.prompt = self.console.prompt
        state.active = state.active or state.prompt is not None
        if job and _is_cell(job):
            state.outputs = self.capture.take()
        state.records = {name: observer.progress() for name, observer in self.observers.items()}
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
        registry = self.groups.describe()
        groups = registry.groups if registry else []
        return Vitals(socket.gethostname(), os.getpid(), self.job is not None, memory, groups)

    def prepare_abort(self) -> list[str]:
        """A stop is coming. Returns the variables that it may leave half written.

        Every rank prepares before any is stopped, because one rank's abort reaches its peers.
        """
        self.paused = True
        self.reserve.release()
        while self.queue:
            job, reply = self.queue.popleft()
            reply(Outcome(job.id, stopped=True))
        try:
            self.stopper.note_losses()
            lost = list(self.streams.lost.values()) if self.streams else []
            return thread_state.partial_names(self.watcher, lost, self.namespace)
        except Exception:  # Looking at the user's objects may run the user's code.
            return []
        finally:
            self.stopper.prepare_abort()

    def stop(self, abort: bool) -> bool:
        """Stop the running job. Sent again and again until it has ended on every rank.

        Returns whether the groups are lost. If one rank's are, `abort` tells all: an abort may
        wait for those of the others.
        """
        self.stopper.stop(self.job is not None, abort)
        return self.watcher.broken

    def resume(self) -> Registry | None:
        """Take jobs again."""
        self.paused = False
        self.stopper.resume()
        self.loop.add_callback(self._work)
        return self.groups.describe()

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
        loop = asyncio.get_running_loop()
        # As under torchrun, the user's code may start an event loop of its own.
        asyncio._set_running_loop(None)
        try:
            watcher.start_job()
            self.frames.settle()
            self._follow(job.place)
            if _is_cell(job):
                self.reserve.fill()
            with self._noting_models(job, outcome):
                outcome.value = job.function(self, outcome, *job.args)
        except BaseException as error:
            outcome.raised = outcome.raised or self.explain(error)
            if _is_cell(job):
                # It came from the bookkeeping, which may not have seen a call that is still open.
                outcome.unfinished = True
                with contextlib.suppress(Exception):
                    outcome.outputs = self.capture.take()
        finally:
            asyncio._set_running_loop(loop)
        if outcome.raised or _is_cell(job):
            self._note_device_error(outcome)
        if watcher.stopping.is_set() and outcome.raised:
            outcome.raised, outcome.stopped = None, True
        outcome.broken = watcher.broken or not dist.is_initialized()
        return outcome

    def _note_device_error(self, outcome: Outcome) -> None:
        """The job fails with it, also if the program has caught it or has not come across it."""
        device = self.watcher.clock
        if not (device and device.has_failed() and device.error):
            return
        self.watcher.broken = True
        raised = outcome.device_error = errors.explain(device.error, depth=0)
        if own := outcome.raised:
            # cuBLAS and NCCL report it in words of their own.
            line = raised.text.partition("\n")[0]
            text = own.text if line in own.text else f"{own.text}\n{line}"
            raised = dataclasses.replace(own, text=text, transport=False)
        outcome.raised = raised

    @contextlib.contextmanager
    def _noting_models(self, job: Job, outcome: Outcome) -> Iterator[None]:
        if noting := _is_cell(job):
            self.models.begin_cell(job.id, self.namespace)
        yield
        if noting:
            discarded = outcome.raised and self.discarded
            outcome.trained = self.models.end_cell(outcome) and not discarded

    def _follow(self, place: tuple[str, list[str]]) -> None:
        """Follow the notebook's directory and path when they change, not when the rank's do."""
        directory, path = place
        if directory and (directory != self.place[0] or not working_directory()):
            # It may have just been deleted, or be on another machine.
            with contextlib.suppress(OSError):
                os.chdir(directory)
        # Another machine has a Python of its own.
        if path != self.place[1] and not self.groups.spec["remote"]:
            sys.path[:] = path
        self.place = place

    @contextlib.contextmanager
    def interruptible(self) -> Iterator[None]:
        try:
            with self.stopper.interruptible():
                yield
        finally:
            if self.console.asked:
                # A debugger that was left with `next` would step on into rankbook.
                sys.settrace(None)

    def explain(self, error: BaseException) -> Raised:
        self.stopper.armed = False
        self.reserve.release()
        self.models.note_failure(error)
        self.discarded = isinstance(error, CellDiscarded)
        raised = errors.examine(error)
        # After a transport failure that raised nowhere, any error is a consequence of it.
        transport = raised.transport or bool(self.watcher.failure)
        return dataclasses.replace(raised, step=self.watcher.step, transport=transport)


def _is_cell(job: Job) -> bool:
    return bool(job.args) and isinstance(job.args[0], Cell)


def _format_warning(
    message: Warning | str, category: type[Warning], filename: str, lineno: int, line: Any = None
) -> str:
    if stacks.owner(filename) == "kit" and (place := stacks.place(sys._getframe()))[0]:
        # torch's C++ code names the innermost frame, which may be a mode of rankbook's.
        filename, lineno = place
    text = _python_format(message, category, filename, lineno, line)
    shown = f"{file_label(filename)}, line {screen_line(filename, lineno)}"
    return text.replace(f"{filename}:{lineno}", shown, 1) if filename in SCREENS else text


def _refuse_input(*_: Any, **__: Any) -> NoReturn:
    raise RuntimeError(
        "A rank has no keyboard, so it cannot ask for input. Ask in an ordinary cell, and send "
        'the answer with lab["answer"] = input().'
    )
