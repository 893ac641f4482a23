"""Machine 0's part in `rankbook check`: it starts each step, keeps the time and names faults."""

import json
import time
from collections.abc import Callable
from dataclasses import replace
from itertools import groupby

import torch.distributed as dist

from rankbook._core.devices import BACKENDS, DEVICE_TYPES
from rankbook._features.healthcheck import faults
from rankbook._features.healthcheck.spec import Attempt, Spec
from rankbook._features.healthcheck.steps import CheckState, CheckStep, passed, steps

# Starting a process and opening a device can take far longer than any exchange.
START_SECONDS = 60


class Coordinator:
    """`publish` sends an event to every machine. `note_exits` reports this one's dead ranks."""

    def __init__(
        self,
        spec: Spec,
        store: dist.Store,
        publish: Callable[..., None],
        note_exits: Callable[[], None],
    ) -> None:
        self.spec, self.store, self.publish, self.note_exits = spec, store, publish, note_exits
        self.ranks = range(spec.world_size)
        self.attempts = 0
        self.lost_machine = False
        # For each heartbeat: its last value, and when that was first seen.
        self.beats: dict[str, tuple[bytes, float]] = {}

    def run(self) -> tuple[bool, str]:
        backend, device = self.spec.backend, self.spec.device
        stage, fault = self.attempt(backend, device, {})
        if fault is None:
            limit = "\nRanks shared a device, so the links between devices were not checked."
            return True, f"Passed: {backend} on {device} works.{limit * self.spec.shared}"
        lines = [f"Failed: {backend} on {device}, at the {stage} stage."]
        # A collective that hangs involves every rank. Pairs can show which link is to blame.
        if not fault.ranks and stage not in ("devices", "rendezvous"):
            _, fault = self.attempt(backend, device, {}, only_pairs=True)
            if fault is None:
                lines.append("Every pair of ranks can exchange data.")
        if fault and fault.pairs:
            lines.append(faults.failed_pairs(fault.pairs))
        # The settings for sharing already keep to plain sockets.
        for env in () if self.lost_machine or self.spec.shared else BACKENDS[backend].workarounds:
            setting = " ".join(f"{name}={value}" for name, value in env.items())
            if self.attempt(backend, device, env)[1] is None:
                lines.append(f"It passes with {setting}: set that for your job.")
            else:
                lines.append(f"It also fails with {setting}.")
        plain = DEVICE_TYPES["cpu"].backends[0]
        if backend != plain and not self.lost_machine:
            if self.attempt(plain, "cpu", {})[1] is None:
                lines.append(f"{plain} on cpu passes, so suspect {backend} or the devices.")
            else:
                lines.append(f"{plain} on cpu fails too, so suspect the machines or the network.")
        return False, "\n".join(lines)

    def attempt(
        self, backend: str, device: str, env: dict[str, str], only_pairs: bool = False
    ) -> tuple[str, faults.Fault | None]:
        """Fresh ranks go through the stages. Returns the last one reached, and what went wrong."""
        self.attempts += 1
        # A read of several keys waits until all of them exist.
        for key in self._keys("state", "beat", "exit"):
            self.store.set(key, "")
        attempt = Attempt(self.attempts, backend, device, env, only_pairs)
        self.publish("attempt", **attempt._asdict())
        numbered = enumerate(steps(len(self.ranks), only_pairs))
        for stage, parts in groupby(numbered, lambda pair: pair[1].stage):
            for index, step in parts:
                states = self._step(index, step)
                if fault := faults.fault(step, states, replace(self.spec, backend=backend)):
                    self.publish("stage", name=stage, ok=False, **fault._asdict())
                    return stage, fault
            self.publish("stage", name=stage, ok=True, text=passed(stage, states, self.spec.ranks))
        return stage, None

    def _keys(self, *kinds: str) -> list[str]:
        return [f"{self.attempts}/{kind}/{rank}" for kind in kinds for rank in self.ranks]

    def _step(self, index: int, step: CheckStep) -> dict[int, CheckState]:
        timeout = self.spec.timeout
        limit = max(timeout, START_SECONDS) if step.stage == "devices" else timeout
        self.publish("step", name=step.stage, seconds=limit)
        self.store.set(f"{self.attempts}/go/{index}", "")
        deadline = time.monotonic() + limit
        while True:
            self.note_exits()
            states, stale = self._look(index)
            kinds = {state.kind for state in states.values()}
            if "died" in kinds or kinds <= {"done", "raised"} or time.monotonic() > deadline:
                break
            time.sleep(0.01)
        for rank, state in states.items():
            if state.kind not in ("absent", "waiting"):
                continue
            if (machine := rank // self.spec.ranks) and f"machine/{machine}" in stale:
                states[rank], self.lost_machine = CheckState("vanished"), True
            elif state.kind == "waiting" and f"{self.attempts}/beat/{rank}" in stale:
                states[rank] = CheckState("silent")
        return states

    def _look(self, index: int) -> tuple[dict[int, CheckState], set[str]]:
        """Where each rank is, and the heartbeats that have not changed for half the timeout."""
        heartbeats = self._keys("beat") + [f"machine/{m}" for m in range(1, self.spec.machines)]
        keys = self._keys("state", "exit") + heartbeats
        values = dict(zip(keys, self.store.multi_get(keys), strict=True))
        now, stale = time.monotonic(), set()
        for key in heartbeats:
            if key not in self.beats or self.beats[key][0] != values[key]:
                self.beats[key] = values[key], now
            elif now - self.beats[key][1] > max(self.spec.timeout / 2, 0.5):
                stale.add(key)
        states = {}
        for rank, state, end in zip(
            self.ranks, self._keys("state"), self._keys("exit"), strict=True
        ):
            step, *fields = json.loads(values[state] or "[-1]")
            states[rank] = CheckState(*fields) if step == index else CheckState("absent")
            if values[end]:
                states[rank] = CheckState("died", int(values[end]))
        return states, stale
