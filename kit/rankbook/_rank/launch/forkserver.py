"""The fork server imports torch once, starts a lab's other processes, and ends them with it.

It reads commands from stdin and writes events to stdout, one JSON object a line. It must not
touch a device or start a thread, or forking would be unsafe.

A forked process keeps its parent's hash seed. For each further seed, the first fork server starts
a second one, and passes commands and events on.
"""

import contextlib
import faulthandler
import gc
import importlib
import json
import os
import select
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from rankbook._confine import sandbox
from rankbook._core.processes import Sweeper
from rankbook._core.protocol import BOARD_BYTES, ServerSpec, working_directory
from rankbook._core.remote import Remote, RemoteModule
from rankbook._core.wire import JsonLines
from rankbook._rank.launch import startup
from rankbook._rank.launch.crash_log import OutputFiles, nameless_file

Command = dict[str, Any]
_services = RemoteModule("rankbook._rank.launch.services")
_engine = RemoteModule("rankbook._rank.launch.engine")


class Second(NamedTuple):
    """A fork server with another hash seed."""

    process: "subprocess.Popen[bytes]"
    output: int
    lines: JsonLines
    # Its stderr, which is of interest only if it ends.
    log: int


class ForkServer:
    def __init__(self, settings: ServerSpec, board: int | None) -> None:
        """A second fork server is given the first one's `board`."""
        self.first = board is None
        self.seconds: dict[int, Second] = {}
        self.settings = settings
        self.children: dict[int, str] = {}
        # Kept so that subprocess does not reap them before `reap` does.
        self.spawned: list[subprocess.Popen[bytes]] = []
        self.events = os.dup(1)
        os.dup2(2, 1)
        self.wake, self.waker = os.pipe()
        self.files: dict[int, OutputFiles] = {}
        self.board = nameless_file() if board is None else board
        self.private = [self.events, self.wake, self.waker]
        if settings["hash_seeds"]:
            del os.environ["PYTHONHASHSEED"]
        if not self.first:
            return
        # Written out now, since a page that finds no room when it is first touched is a SIGBUS.
        if not hasattr(os, "memfd_create"):
            os.write(self.board, bytes(BOARD_BYTES))
        # For when this process is killed while the notebook lives on, and is not looking.
        self.sweeper = Sweeper(Path(settings["folder"]), os.getpid())

    def serve(self) -> None:
        os.set_blocking(self.waker, False)
        signal.set_wakeup_fd(self.waker, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.signal(signal.SIGTERM, lambda *_: self.end())
        self.ensure_folders()
        for seed in self.settings["hash_seeds"][1:] if self.settings["fork"] else ():
            self.start_second(seed)
        self.warm_up()
        lines = JsonLines()
        while True:
            self.reap()
            pipes = {each.output: each for each in self.seconds.values()}
            ready, _, _ = select.select([0, self.wake, *pipes], [], [])
            for pipe in pipes.keys() & ready:
                self.relay(pipes[pipe])
            if self.wake in ready:
                os.read(self.wake, 4096)
            if 0 in ready:
                if not (data := os.read(0, 1 << 16)):
                    return
                for command in lines.feed(data):
                    self.handle(command)

    def warm_up(self) -> None:
        # Importing the debugger would cost every start 0.1 s, and an engine cannot use it.
        sys.modules["debugpy"] = None  # type: ignore[assignment]
        # A machine that has joined a lab runs only ranks.
        if self.settings["address"]:
            self.load("ipyparallel.controller.app")
            self.launch("controller", _services.controller, {})
        for module in ("launch.engine", "cell", "jobs", "values"):
            self.load(f"rankbook._rank.{module}")
        for module in self.settings["modules"]:
            self.load(module)
        # Every kernel imports these as it starts.
        for module in ("core.completerlib", "core.oinspect", "extensions.storemagic"):
            self.load(f"IPython.{module}")
        for module in ("ipykernel.debugger", "tornado.platform.asyncio"):
            self.load(module)
        del sys.modules["debugpy"]
        if self.settings["fork"]:
            startup.preload(self.settings)
        # Frozen objects are never scanned, so their pages stay shared with the ranks.
        gc.freeze()
        if self.settings["address"]:
            self.launch("store", _services.store, {})
        if self.first:
            self.launch("probe", _services.probe, {})

    def load(self, module: str) -> None:
        if self.settings["fork"]:
            importlib.import_module(module)

    def handle(self, command: Command) -> None:
        if "kill" in command:
            for pid, name in self.children.items():
                if name == command["kill"]:
                    os.kill(pid, signal.SIGKILL)
            for second in self.seconds.values():
                _send(second.process, command)
            return
        self.ensure_folders()
        seed = command["hash_seed"]
        if self.settings["fork"] and seed not in (None, *self.settings["hash_seeds"][:1]):
            second = self.seconds.get(seed) or self.start_second(seed)
            _send(second.process, command | {"folder": self.settings["folder"]})
        else:
            self.launch(command["name"], _engine.serve, command, OutputFiles.new())

    def start_second(self, seed: int) -> Second:
        log = nameless_file()
        process = subprocess.Popen(
            [sys.executable, *sys.orig_argv[1:]],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            bufsize=0,
            pass_fds=[self.board],
            env=os.environ | {"PYTHONHASHSEED": str(seed)},
        )
        assert process.stdin
        assert process.stdout
        self.private += [log, process.stdin.fileno(), process.stdout.fileno()]
        own = {"address": None, "hash_seeds": [seed], "board": self.board}
        _send(process, {**self.settings, **own})
        self.seconds[seed] = Second(process, process.stdout.fileno(), JsonLines(), log)
        return self.seconds[seed]

    def relay(self, second: Second) -> None:
        data = os.read(second.output, 1 << 16)
        for event in second.lines.feed(data):
            self.tell(**event)
        if not data:
            os.write(2, os.pread(second.log, 1 << 20, 0))
            self.tell(name="helper", code=second.process.wait())
            self.end()

    def ensure_folders(self) -> None:
        """An engine needs a working directory and the lab's folder, and either may be deleted."""
        if not working_directory():
            os.chdir(tempfile.gettempdir())
        folder = Path(self.settings["folder"])
        with contextlib.suppress(OSError):
            folder.mkdir(0o700, parents=True, exist_ok=True)
            if folder.lstat().st_uid != os.getuid():  # Another user has taken the name.
                self.settings["folder"] = tempfile.mkdtemp(prefix="rankbook-")

    def launch(
        self, name: str, function: Remote, own: Command, files: OutputFiles | None = None
    ) -> None:
        spec: Any = {**self.settings, **own, "function": [function.module, function.name]}
        spec |= {"files": files, "board": self.board}
        if not self.settings["fork"]:
            seed = (
                {} if spec.get("hash_seed") is None else {"PYTHONHASHSEED": str(spec["hash_seed"])}
            )
            process = subprocess.Popen(
                [sys.executable, *sys.orig_argv[1:]],
                stdin=subprocess.PIPE,
                stderr=files.stderr if files else None,
                pass_fds=[self.board, *(files or ())],
                env=os.environ | seed | spec.get("env", {}),
            )
            assert process.stdin
            with process.stdin:
                _send(process, spec)
            self.spawned.append(process)
            pid = process.pid
        elif (pid := os.fork()) == 0:
            signal.set_wakeup_fd(-1)
            for number in (signal.SIGCHLD, signal.SIGTERM):
                signal.signal(number, signal.SIG_DFL)
            for descriptor in self.private:
                os.close(descriptor)
            for others in self.files.values():
                others.close()
            _become(spec)
        self.children[pid] = name
        if files:
            self.files[pid] = files
        self.tell(name=name, pid=pid)

    def reap(self) -> None:
        for pid in list(self.children):
            ended, status = os.waitpid(pid, os.WNOHANG)
            if not ended:
                continue
            name, crash_log = self.children.pop(pid), {}
            if files := self.files.pop(pid, None):
                crash_log = files.read()
                files.close()
            self.tell(name=name, code=os.waitstatus_to_exitcode(status), **crash_log)
            if name in ("controller", "store"):
                # Nothing could stop or recover the ranks any more.
                self.end()

    def tell(self, **event: Any) -> None:
        data = json.dumps(event).encode() + b"\n"
        while data:
            data = data[os.write(self.events, data) :]

    def end(self) -> None:
        # A second entry could wait for ever for a lock that the first holds.
        signal.signal(signal.SIGTERM, lambda *_: None)
        # A child that is still alive could write a file after the folder has been emptied.
        with contextlib.suppress(OSError):
            for second in self.seconds.values():
                second.process.terminate()
            for pid in self.children:
                os.kill(pid, signal.SIGKILL)
            for pid in self.children:
                os.waitpid(pid, 0)
        if not self.first:
            os._exit(1)
        for second in self.seconds.values():
            # Not Popen.wait: this may be a signal's handler, inside a call that holds its lock.
            with contextlib.suppress(ChildProcessError):
                os.waitpid(second.process.pid, 0)
        self.sweeper.folder = Path(self.settings["folder"])
        self.sweeper.finish()
        # The group also holds the controller's heart monitor and whatever the ranks started.
        os.killpg(os.getpid(), signal.SIGKILL)


def _send(process: "subprocess.Popen[bytes]", command: Command) -> None:
    """If the process has ended, that is noticed in another way."""
    assert process.stdin
    with contextlib.suppress(BrokenPipeError):
        process.stdin.write(json.dumps(command).encode() + b"\n")


def _become(spec: Any) -> NoReturn:
    gc.enable()
    try:
        with Path(os.devnull).open("rb") as nothing:
            os.dup2(nothing.fileno(), 0)
        Remote(*spec["function"])(spec)
    except BaseException as error:
        startup.give_up(error, spec)
    os._exit(0)


def main() -> None:
    faulthandler.enable()
    sandbox.enter()
    # Unbuffered, so that the commands after the first line stay in the pipe for `serve`.
    spec = json.loads(open(0, "rb", buffering=0, closefd=False).readline())  # noqa: SIM115
    if "function" in spec:
        _become(spec)
    forkserver = ForkServer(spec, spec.get("board"))
    try:
        forkserver.serve()
    except BaseException as error:
        startup.explain(error, spec)
    finally:
        forkserver.end()
