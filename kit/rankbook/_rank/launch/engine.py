"""Turns a process into one rank: an ipyparallel engine that runs rankbook's agent."""

import faulthandler
import functools
import importlib
import json
import logging
import os
import random
import signal
from collections.abc import Callable
from importlib.metadata import requires
from typing import Any

import ipyparallel
import numpy as np
import numpy.random  # NumPy would load it on first use, once per rank.
import torch
import zmq
from ipyparallel.engine.app import IPEngine
from traitlets.config import Config

from rankbook._core import wire
from rankbook._core.devices import DEVICE_TYPES
from rankbook._core.protocol import REPLY, REQUEST, Outcome, RankSpec, working_directory
from rankbook._rank import errors
from rankbook._rank.agent import Agent
from rankbook._rank.compat.kernel import serve_control
from rankbook._rank.compat.patches import patch
from rankbook._rank.launch import startup
from rankbook._rank.launch.crash_log import OutputFiles
from rankbook._rank.output import Capture


class _Engine(IPEngine):  # type: ignore[misc]
    """Requests come by the control channel, whose thread answers while the main one is blocked."""

    spec: RankSpec
    capture: Capture
    alarm: startup.Alarm

    def load_config_file(self) -> None:
        """The machine's IPython settings are for its notebooks: Colab's load Colab into a shell."""

    def parse_command_line(self, argv: Any = None) -> None:
        """There is none, and building the parser takes an eighth of an engine's start."""

    async def register(self) -> None:
        await super().register()
        if REQUEST not in self.kernel.control_handlers:
            wanted = next(r for r in requires("rankbook") or () if r.startswith("ipyparallel"))
            raise RuntimeError(
                f"ipyparallel {ipyparallel.__version__} started the engine without rankbook's "
                f"hook. Install the release that rankbook was made for:\n"
                f'  {self.spec["pip"]} install "{wanted.replace(">=", "==")}"'
            )

    def redirect_output(self, iopub_socket: Any) -> None:
        """Called once the kernel exists, before it takes its first message."""
        kernel = self.kernel
        self.capture.attach(kernel)
        rank = Agent(self.spec, kernel.shell, self.capture, self.loop)

        def handle(stream: Any, ident: Any, message: dict[str, Any]) -> None:
            request = message["content"]

            def send(data: list[Any], content: dict[str, Any] = request) -> None:
                answer = wire.message(REPLY, content, data)
                # Past the stream's queue, which would take several turns of its loop.
                kernel.session.send_raw(stream.socket, answer, copy=False, ident=ident)
                # A send may swallow the signal that a request has come.
                if stream.socket.get(zmq.EVENTS) & zmq.POLLIN:
                    stream.io_loop.add_callback(stream.flush)

            def failed(error: Exception) -> list[Any]:
                raised = errors.explain(error)
                return wire.frames(Outcome(request["token"], raised=raised, unfinished=True))

            def reply(outcome: Outcome) -> None:
                # Once both threads have answered, the rank has started.
                self.alarm.disarm()
                try:
                    data = wire.frames(outcome)
                except Exception as error:
                    data = failed(error)
                kernel.control_thread.io_loop.add_callback(send, data)

            try:
                name, args = wire.unframe(message["buffers"])
                if name == "submit":
                    rank.submit(args[0], reply)
                else:
                    send(wire.frames(getattr(rank, name)(*args)))
            except Exception as error:
                if self.alarm.loggers:
                    raise
                if request["name"] == "submit":
                    send(failed(error))
                elif request["name"] == "poll":
                    send(wire.frames(errors.explain(error)), request | {"name": "blind"})
                else:
                    raise

        serve_control(kernel, REQUEST, handle)


def serve(spec: RankSpec) -> None:
    files = OutputFiles(*spec["files"])
    capture = Capture(files)
    _enable_crash_log(files.notes)
    if spec["own_threads"]:
        del os.environ["OMP_NUM_THREADS"]
    os.environ.update(spec["defaults"] | dict(os.environ) | spec["env"])
    kind = spec["device"].partition(":")[0]
    if spec["visible"]:
        os.environ.update(DEVICE_TYPES[kind].showing(spec["visible"], os.environ))
    startup.preload(spec)
    if spec["own_threads"]:
        torch.set_num_threads(int(os.environ["OMP_NUM_THREADS"]))
    with startup.advising(
        f"{spec['device']} cannot be used. Run `rankbook check` in a terminal to test the devices, "
        'or start with device="cpu".'
    ):
        if package := DEVICE_TYPES[kind].package:
            importlib.import_module(package)
        if kind != "cpu":
            torch.get_device_module(kind).set_device(torch.device(spec["device"]))

    config = Config(
        ProfileDir={"location": spec["folder"]},
        IPEngine={"id": spec["rank"], "enable_nanny": False, "max_heartbeat_misses": 0},
        Session={"session": spec["name"]},
        HistoryManager={"enabled": False},
    )
    engine = _Engine.instance(config=config, log_level="ERROR", timeout=600)
    engine.connection_info_env = json.dumps(spec["connection"])
    # Its default is the directory in which ipyparallel was imported, which may be gone by now.
    engine.work_dir = working_directory()
    engine.spec, engine.capture = spec, capture
    engine.initialize([])
    engine.alarm = startup.Alarm(spec, engine.log, *map(logging.getLogger, ("tornado", "asyncio")))
    seed = spec["seed"] + spec["rank"]
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.manual_seed(seed)
    engine.start()


def _enable_crash_log(descriptor: int) -> None:
    """Have the Python stack written there when this process dies."""
    faulthandler.enable(descriptor)
    pid = os.getpid()

    def announced(function: Callable[..., Any], fatal: Callable[..., bool]) -> Callable[..., Any]:
        @functools.wraps(function)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if os.getpid() == pid and fatal(*args):
                faulthandler.dump_traceback(descriptor)
            return function(*args, **kwargs)

        return wrapper

    # No handler sees these two ways out.
    patch("os", "_exit", announced(os._exit, lambda *_: True))
    patch("os", "kill", announced(os.kill, lambda to, sent: to == pid and sent == signal.SIGKILL))
    _Engine.init_signal = lambda _: faulthandler.register(signal.SIGTERM, descriptor, chain=True)
    # A DataLoader worker that crashes must not write here.
    os.register_at_fork(after_in_child=faulthandler.disable)
