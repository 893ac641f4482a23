"""The thread that looks where the rank is, and writes. No other thread waits for the disk."""

import _thread
import contextlib
import faulthandler
import mmap
import os
import signal
import socket
import sys
import threading
import time
from pathlib import Path

import psutil
import torch
import torch.distributed as dist

from rankbook._core.protocol import Raised, State
from rankbook._features.recording.folder import file_name
from rankbook._features.recording.format import FORMAT, MARK, Json, dump_raised, machine
from rankbook._features.recording.on_rank.journal import Journal
from rankbook._features.recording.on_rank.recorder import MAX_EARLY_WRITES, JobRecorder
from rankbook._features.recording.on_rank.tail import Tail
from rankbook._rank import clock, errors, stacks
from rankbook._rank.compat import world
from rankbook._rank.compat.dispatcher import Request
from rankbook._rank.watch import thread_state
from rankbook._rank.watch.watcher import in_child

PERIOD = 0.25
# Seconds that a process's exit waits for the last line.
_EXIT_TIMEOUT = 3.0
# Where launchers put a rank's number and the job's size, before there is a group to ask.
_RANK_VARIABLES = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
)


class Writer:
    def __init__(self, recorder: JobRecorder, folder: Path) -> None:
        self.recorder, self.folder, self.pid = recorder, folder, os.getpid()
        self.journal = Journal(clock.now())
        self.done = threading.Event()
        self.tail: Tail | None = None
        if hasattr(os, "memfd_create"):
            with contextlib.suppress(OSError):
                self.tail = Tail(folder, self.journal.began)
        self.raised: Raised | None = None
        # Memory that forked children share, for the error of a call that can never end.
        self.from_child = mmap.mmap(-1, 1024)
        self.ending: Json = {}
        self.stale_error = id(getattr(sys, "last_value", None))
        # What has not changed, and since when.
        self.seen, self.still = -1, (object(), 0.0)
        env = os.environ
        self.about = {
            "began": self.journal.began,
            "script": sys.argv[0] if sys.argv else "",
            "torch": str(torch.__version__),
            "host": socket.gethostname(),
            "machine": machine(),
            "pid": self.pid,
            "born": psutil.Process().create_time(),
            "parent": os.getppid(),
            "job": " ".join(env.get(name, "-") for name in ("TORCHELASTIC_RUN_ID", "SLURM_JOB_ID")),
            "restart": env.get("TORCHELASTIC_RESTART_COUNT", "0"),
            "tail": self.tail is not None,
        }

    def start(self, first: bool) -> None:
        """Unless it is the `first`, this is a forked child, with its parent's handlers."""
        # A script may list the threads that `threading` knows, and wait for them all.
        _thread.start_new_thread(self._run, ())
        # Both write the stack into the file as the process dies, and then let it die as before.
        if not (first and faulthandler.is_enabled()):
            faulthandler.enable(self.journal.descriptor)
        if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            # The signal may reach a thread that runs no Python, and has no stack of its own.
            descriptor = self.journal.descriptor
            faulthandler.register(signal.SIGTERM, descriptor, all_threads=True, chain=True)

    def _run(self) -> None:
        recorder, last = self.recorder, False
        while recorder.on and not last:
            last = bool(self.ending)
            with recorder.guarded():
                self._write(last)
            if not last:
                if not recorder.wake.wait(PERIOD):
                    recorder.early_writes = min(recorder.early_writes + PERIOD, MAX_EARLY_WRITES)
                recorder.wake.clear()
        if not last:
            self.journal.remark({"abandoned": True})
        if self.tail:
            self.tail.append_to("")
        recorder.on = False
        self.done.set()

    def note(self, error: BaseException | None) -> None:
        while isinstance(error, SystemExit) and error.code and error.__context__:
            error = error.__context__
        if error is None or (isinstance(error, SystemExit) and not error.code) or self.raised:
            return
        with self.recorder.guarded():
            self.raised = errors.examine(error)
            self.raised.transport |= isinstance(error, dist.DistStoreError)
        self.recorder.wake.set()

    def finish(self, error: BaseException | None, code: object = 0, unknown: bool = False) -> None:
        """`code` is that of `os._exit`. With `unknown`, an unseen SystemExit ended the script."""
        if self.pid != os.getpid() or self.ending or not self.recorder.on:
            return
        self.note(error or self._unhandled())
        stack = stacks.describe(sys._getframe()) if code else []
        doubt = {"exit_unknown": True} if unknown and not self.raised else {}
        self.ending = {"exit": code if isinstance(code, int) else 1, "stack": stack} | doubt
        self.recorder.wake.set()
        self.done.wait(_EXIT_TIMEOUT)

    def _unhandled(self) -> BaseException | None:
        """Python keeps it here, whatever `sys.excepthook` is. So does an interactive session."""
        error = getattr(sys, "last_value", None)
        return None if id(error) == self.stale_error or hasattr(sys, "ps1") else error

    def forked(self) -> None:
        """In a child, such as a DataLoader's worker, whose crash is not the rank's."""
        recorder, inherited = self.recorder, world.registered()
        with Path(os.devnull).open("wb") as nowhere:
            os.dup2(nowhere.fileno(), self.journal.descriptor, inheritable=False)
        if self.tail:
            os.close(self.tail.pipe)
            self.tail = recorder.tail = None

        def on_inherited(request: Request) -> None:
            if request.group in inherited and dist.get_backend(request.group) != "fake":
                recorder.on_inherited = None
                self.from_child.write(in_child(request.operator.op).encode())

        if recorder.on:
            recorder.on, recorder.on_inherited = False, on_inherited

    def _write(self, last: bool) -> None:
        recorder = self.recorder
        if not (header := self._header()):
            return
        self.note(self._unhandled())
        recorder.catch_up()
        progress = recorder.progress
        state, still = self._locate() if progress == self.seen and not last else ({}, 0.0)
        if self.tail:
            self.tail.turn()
        fresh = [recorder.log.popleft() for _ in range(len(recorder.log))]
        self.seen = recorder.progress
        if self.seen != progress:
            state, still = {}, 0.0
        raised = self.raised or (
            None if last and not self.ending["exit"] else recorder.leaving_with
        )
        if error := self.from_child[:].rstrip(b"\0"):
            state["child"] = error.decode(errors="replace")
        if raised:
            state["raised"] = dump_raised(raised)
        state |= {"left": recorder.left, "step": recorder.step} | (self.ending if last else {})
        name = file_name(header["rank"], self.pid, self.journal.began)
        always = {"time": round(clock.now(), 6), "still": round(still, 2)}
        samples = recorder.sampler.samples
        self.journal.write(self.folder / name, header, fresh, samples, state, always)
        if self.tail:
            self.tail.append_to(name)

    def _header(self) -> Json | None:
        """None while nothing says which rank this is."""
        header, env = dict(self.journal.header), os.environ
        if self.recorder.rank_and_size:
            header["rank"], header["world_size"] = self.recorder.rank_and_size
        elif not header:
            given = ((env.get(rank, ""), env.get(size, "")) for rank, size in _RANK_VARIABLES)
            if not (found := next((s for s in given if all(map(str.isdecimal, s))), None)):
                return None
            header["rank"], header["world_size"] = map(int, found)
        now = {"run": self.recorder.token, "device": self.recorder.sampler.device.type}
        return {MARK: FORMAT} | header | self.about | now

    def _locate(self) -> tuple[Json, float]:
        """Where the threads and the device are, and for how long they have stood still there."""
        recorder = self.recorder
        state = State(job=0 if threading.main_thread().is_alive() else None)
        try:
            with stacks.other_threads() as frames:
                behind = thread_state.locate(state, frames, recorder, recorder.streams)
        except OSError:
            return {}, 0.0  # A thread has ended this very moment.
        now = time.monotonic()
        if state.active or state.progress != self.still[0]:
            self.still = (object() if state.active else state.progress), now
        calls = {"waits": state.waits, "maybe": state.maybe, "behind": behind}
        found: Json = {key: [call.seq for call in own[:2000]] for key, own in calls.items()}
        found |= {"stack": state.stack[-50:], "threads": state.threads[:20]}
        found |= {"parked": state.parked, "may_wake": state.may_wake}
        return {key: value for key, value in found.items() if value}, now - self.still[1]
