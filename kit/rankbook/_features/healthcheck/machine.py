"""One machine's part in `rankbook check`: it starts the ranks, and relays what machine 0 says.

Events go to the command as JSON lines. This process may block in torch's store, so the command
supervises it. It touches no device and starts no thread, since it forks the ranks.
"""

import contextlib
import itertools
import json
import multiprocessing
import os
import platform
import socket
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from rankbook._core import devices, network
from rankbook._features.healthcheck import on_rank, rendezvous
from rankbook._features.healthcheck.coordinator import START_SECONDS, Coordinator
from rankbook._features.healthcheck.rendezvous import STAGE, MachineInfo
from rankbook._features.healthcheck.spec import Attempt, CheckError, Spec
from rankbook._rank.launch import services
from rankbook._version import __version__


class MachineCheck:
    def __init__(self, spec: Spec, events: int) -> None:
        self.spec, self.events = spec, events
        self.context: Any = multiprocessing.get_context("fork" if spec.fork else "spawn")
        self.workers: dict[str, Any] = {}
        self.store: Any = None
        self.published = 0

    def tell(self, event: str, **fields: Any) -> None:
        os.write(self.events, json.dumps({"event": event, **fields}).encode() + b"\n")

    def run(self) -> None:
        try:
            info = self._introduce()
            if self.spec.machine == 0:
                self._lead(info)
            else:
                self._follow(info)
        except CheckError as error:
            _fail(self.tell, *error.args)
        except dist.DistError as error:
            self.tell("lost", text=str(error).partition("\n")[0])

    def _start(self, function: Callable[..., None], *args: Any) -> Any:
        process = self.context.Process(target=function, args=args)
        process.start()
        return process

    def _choose_devices(self) -> tuple[devices.DevicePlan, dict[str, str]]:
        """The devices, and the versions of what drives them."""
        spec = self.spec
        self.tell("step", name="devices", seconds=max(spec.timeout, START_SECONDS))
        answer, asked = self.context.Pipe(duplex=False)
        self._start(_probe, asked)
        asked.close()
        try:
            versions, machine = answer.recv()
        except EOFError:
            text = "torch failed while it counted the devices. Try --verbose to see its output."
            raise CheckError("devices", text) from None
        self.tell("versions", versions=versions)
        obstacles = [o.reason for o in devices.options(machine) if o.backend == spec.backend]
        if obstacles and all(obstacles):
            text = f"{spec.backend} cannot run here: {obstacles[0]}."
            raise CheckError("devices", f"{text}\nWithout --backend, the check takes one that can.")
        device = "cpu" if spec.backend in devices.DEVICE_TYPES["cpu"].backends else None
        try:
            plan = devices.choose(spec.ranks or None, spec.backend or None, device, machine)
        except devices.TooFewDevicesError as error:
            raise CheckError("devices", f"{error.problem} Try fewer --ranks.") from None
        except ValueError as error:
            raise CheckError("devices", str(error)) from None
        if plan.shared and not spec.may_share:
            text = f"--num-gpus is {spec.ranks}, but torch sees {len(set(plan.devices))}."
            raise CheckError("devices", f"{text}\nTo let ranks share a device, use --ranks.")
        if plan.note:
            self.tell("note", text=plan.note)
        return plan, versions

    def _introduce(self) -> MachineInfo:
        """Choose this machine's devices and network interface."""
        spec = self.spec
        plan, versions = self._choose_devices()
        spec.ranks, spec.backend, spec.device = len(plan.devices), plan.backend, plan.device
        self.tell("step", name=STAGE, seconds=spec.timeout)
        self.family, spec.address = rendezvous.resolve(spec)
        # If there is no route, the rendezvous says so.
        with contextlib.suppress(OSError):
            interface = network.interface_towards(spec.address, self.family)
            for backend in devices.BACKENDS.values():
                if interface and backend.interface_variable:
                    os.environ.setdefault(backend.interface_variable, interface)
        return {
            "machine": spec.machine,
            "machines": spec.machines,
            "ranks": spec.ranks,
            "backend": spec.backend,
            "host": socket.gethostname(),
            "interface": os.environ.get(devices.BACKENDS[plan.backend].interface_variable, ""),
            "devices": plan.devices,
            "shared": plan.shared,
            "versions": versions,
        }

    def _lead(self, info: MachineInfo) -> None:
        spec = self.spec
        with rendezvous.listen(spec, self.family) as listener:
            spec.port = listener.getsockname()[1]
            self._start(rendezvous.serve_store, listener)
        self.tell("step", name=STAGE, seconds=spec.timeout + START_SECONDS)
        self.store = dist.TCPStore(spec.address, spec.port)
        infos = rendezvous.await_others(self.store, info, spec)
        try:
            rendezvous.agree(infos, spec)
        except CheckError as error:
            _fail(self._publish, *error.args)
        else:
            self._publish("machines", machines=sorted(infos, key=lambda info: info["machine"]))
            for note in rendezvous.differences(infos):
                self._publish("note", text=note)
            ok, text = Coordinator(spec, self.store, self._publish, self._note_exits).run()
            self._publish("end", ok=ok, text=text)
        # The store ends with this machine, so the others need a moment to read the end.
        deadline = time.monotonic() + min(spec.timeout, 5)
        while self.store.add("left", 0) < len(infos) - 1 and time.monotonic() < deadline:
            time.sleep(0.02)

    def _follow(self, info: MachineInfo) -> None:
        rendezvous.await_host(self.spec)
        self.tell("step", name=STAGE, seconds=self.spec.timeout)
        self.store = dist.TCPStore(self.spec.address, self.spec.port)
        heartbeat = f"machine/{self.spec.machine}"
        self.store.add(heartbeat, 1)
        place = rendezvous.arrive(self.store, info)
        for number in itertools.count():
            while not self.store.check([f"event/{number}"]):
                self.store.add(heartbeat, 1)
                self._note_exits()
                time.sleep(0.02)
            event = json.loads(self.store.get(f"event/{number}"))
            if event["event"] == "machines" and place >= len(event["machines"]):
                text = f"The check at {self.spec.url} began without this machine, with the "
                text += f"{len(event['machines'])} it expected. Give all the same --num-machines."
                raise CheckError(STAGE, text)
            self._handle(**event)
            if event["event"] == "end":
                with contextlib.suppress(dist.DistError):
                    self.store.add("left", 1)
                return

    def _publish(self, event: str, **fields: Any) -> None:
        self.store.set(f"event/{self.published}", json.dumps({"event": event, **fields}))
        self.published += 1
        self._handle(event, **fields)

    def _handle(self, event: str, **fields: Any) -> None:
        self.tell(event, **fields)
        if event == "machines":
            self.spec.shared = any(info["shared"] for info in fields["machines"])
        if event != "attempt":
            return
        for worker in self.workers.values():
            worker.kill()
        attempt = Attempt(**fields)
        self.workers = {
            f"{attempt.number}/exit/{number}": self._start(
                on_rank.serve, self.spec, attempt, number
            )
            for number in self.spec.ranks_on(self.spec.machine)
        }

    def _note_exits(self) -> None:
        for key, worker in list(self.workers.items()):
            if worker.exitcode is not None:
                self.store.set(key, str(self.workers.pop(key).exitcode))


def _fail(tell: Callable[..., None], stage: str, text: str, ranks: Any = ()) -> None:
    tell("stage", name=stage, ok=False, text=text, ranks=ranks)
    tell("end", ok=False, text=f"Failed at the {stage} stage.")


def _probe(pipe: Any) -> None:
    machine = services.look_at_machine()
    own = {"rankbook": __version__, "Python": platform.python_version()}
    pipe.send((own | devices.versions(torch), machine))
