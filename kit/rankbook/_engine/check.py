"""One machine's part in `rankbook check`: it starts the ranks, and relays what machine 0 says.

Events go to the command as JSON lines. This process may block in torch's store, so the command
keeps watch over it. It touches no device and starts no thread, since it forks the ranks.
"""

import contextlib
import itertools
import json
import multiprocessing
import os
import platform
import socket
import tempfile
import time
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from rankbook import _devices
from rankbook._engine import check_meeting as meeting
from rankbook._engine import check_rank, services
from rankbook._engine.check_judge import START_SECONDS, Judge
from rankbook._engine.check_meeting import STAGE, Spec
from rankbook._engine.check_steps import CheckError


class Machine:
    def __init__(self, spec: Spec, events: int) -> None:
        self.spec, self.events = spec, events
        self.context: Any = multiprocessing.get_context("fork" if spec["fork"] else "spawn")
        self.workers: dict[str, Any] = {}
        self.store: Any = None
        self.published = 0

    def tell(self, event: str, **fields: Any) -> None:
        os.write(self.events, json.dumps({"event": event, **fields}).encode() + b"\n")

    def run(self) -> None:
        try:
            card = self._introduce()
            (self._follow if self.spec["machine"] else self._lead)(card)
        except CheckError as error:
            _fail(self.tell, *error.args)
        except dist.DistError as error:
            self.tell("lost", text=str(error).partition("\n")[0])

    def _start(self, function: Callable[..., None], *args: Any) -> Any:
        process = self.context.Process(target=function, args=args)
        process.start()
        return process

    def _introduce(self) -> Spec:
        """Settle what this machine will do. Returns the card that it shows the others."""
        spec = self.spec
        self.tell("step", name="devices", seconds=max(spec["timeout"], START_SECONDS))
        answer, asked = self.context.Pipe(duplex=False)
        self._start(_probe, asked)
        asked.close()
        try:
            found, machine = answer.recv()
        except EOFError:
            text = "torch failed while it counted the devices. Try --verbose for its last words."
            raise CheckError("devices", text) from None
        self.tell("versions", versions=found)
        on_cpu = spec["backend"] in _devices.DEVICE_TYPES["cpu"].backends
        try:
            plan = _devices.choose(
                spec["ranks"], spec["backend"], "cpu" if on_cpu else None, machine
            )
        except ValueError as error:
            text, cut, _ = str(error).partition(" Try start(")
            raise CheckError("devices", text + (cut and " Try a lower --num-gpus.")) from None
        if plan.note:
            self.tell("note", text=plan.note)
        self.tell("step", name=STAGE, seconds=spec["timeout"])
        self.family, spec["address"] = meeting.resolve(spec)
        spec.update(ranks=len(plan.devices), backend=plan.backend, device=plan.device)
        if route := meeting.interface(self.family, spec["address"]):
            for backend in _devices.BACKENDS.values():
                if backend.interface_variable:
                    os.environ.setdefault(backend.interface_variable, route)
        return {
            **{key: spec[key] for key in ("machine", "machines", "ranks", "backend")},
            "host": socket.gethostname(),
            "interface": os.environ.get(_devices.BACKENDS[plan.backend].interface_variable, ""),
            "devices": plan.devices,
            "versions": found,
        }

    def _lead(self, card: Spec) -> None:
        spec = self.spec
        with meeting.listen(spec, self.family) as listener:
            spec["port"] = listener.getsockname()[1]
            self._start(meeting.host, listener)
        self.tell("step", name=STAGE, seconds=spec["timeout"] + START_SECONDS)
        self.store = dist.TCPStore(spec["address"], spec["port"])
        cards = meeting.await_others(self.store, card, spec)
        try:
            meeting.agree(cards, spec)
        except CheckError as error:
            _fail(self._publish, *error.args)
        else:
            self._publish("machines", machines=sorted(cards, key=lambda card: card["machine"]))
            for note in meeting.differences(cards):
                self._publish("note", text=note)
            ok, text = Judge(spec, self.store, self._publish, self._tend).run()
            self._publish("end", ok=ok, text=text)
        # The store goes with this machine, so the others need a moment to read the end.
        deadline = time.monotonic() + min(spec["timeout"], 5)
        while self.store.add("left", 0) < len(cards) - 1 and time.monotonic() < deadline:
            time.sleep(0.02)

    def _follow(self, card: Spec) -> None:
        meeting.await_host(self.spec)
        self.tell("step", name=STAGE, seconds=self.spec["timeout"])
        self.store = dist.TCPStore(self.spec["address"], self.spec["port"])
        heart = f"machine/{self.spec['machine']}"
        self.store.add(heart, 1)
        place = meeting.arrive(self.store, card)
        for number in itertools.count():
            while not self.store.check([f"event/{number}"]):
                self.store.add(heart, 1)
                self._tend()
                time.sleep(0.02)
            event = json.loads(self.store.get(f"event/{number}"))
            if event["event"] == "machines" and place >= len(event["machines"]):
                text = f"The check at {self.spec['url']} began without this machine, with the "
                text += f"{len(event['machines'])} it expected. Give all the same --num-machines."
                raise CheckError(STAGE, text)
            self._obey(event)
            if event["event"] == "end":
                with contextlib.suppress(dist.DistError):
                    self.store.add("left", 1)
                return

    def _publish(self, event: str, **fields: Any) -> None:
        self.store.set(f"event/{self.published}", json.dumps({"event": event, **fields}))
        self.published += 1
        self._obey({"event": event, **fields})

    def _obey(self, event: Spec) -> None:
        self.tell(**event)
        if event["event"] != "attempt":
            return
        for worker in self.workers.values():
            worker.kill()
        first = self.spec["machine"] * self.spec["ranks"]
        self.workers = {
            f"{event['number']}/exit/{rank}": self._start(check_rank.serve, self.spec, event, rank)
            for rank in range(first, first + self.spec["ranks"])
        }

    def _tend(self) -> None:
        for key, worker in list(self.workers.items()):
            if worker.exitcode is not None:
                self.store.set(key, str(self.workers.pop(key).exitcode))


def _fail(tell: Callable[..., None], stage: str, text: str, ranks: Any = ()) -> None:
    tell("stage", name=stage, ok=False, text=text, ranks=ranks)
    tell("end", ok=False, text=f"Failed at the {stage} stage.")


def _probe(pipe: Any) -> None:
    with tempfile.TemporaryDirectory() as folder:
        services.probe({"folder": folder})
        machine = _devices.Machine(*json.loads(Path(folder, "probe.json").read_text()))
    own = {"rankbook": version("rankbook"), "Python": platform.python_version()}
    pipe.send((own | _devices.versions(torch), machine))
