"""One rank of `rankbook check`. It takes a step when machine 0 says so, and tells the store."""

import importlib
import itertools
import json
import os
import threading
import time
import traceback
from datetime import timedelta

import torch
import torch.distributed as dist

from rankbook._core.devices import BACKENDS, DEVICE_TYPES
from rankbook._core.ops import OPS
from rankbook._features.healthcheck.spec import Attempt, Spec
from rankbook._features.healthcheck.steps import partner, steps
from rankbook._rank.op_check import count_wrong

# Machine 0 keeps the time. A timeout of torch's would hide where the ranks were waiting.
_FOREVER = timedelta(days=1)
_ELEMENTS = 4096


def _connect(spec: Spec, prefix: str) -> dist.Store:
    return dist.PrefixStore(prefix, dist.TCPStore(spec.address, spec.port, timeout=_FOREVER))


def serve(spec: Spec, attempt: Attempt, rank: int) -> None:
    if spec.shared:
        backend = BACKENDS[attempt.backend]
        os.environ.update(backend.sharing | dict(os.environ) | backend.own_host(rank))
    os.environ.update(attempt.env, RANK=str(rank))
    torch.set_num_threads(1)
    prefix = str(attempt.number)
    # A connection serves one thread at a time.
    threading.Thread(target=_beat, args=(_connect(spec, prefix), rank), daemon=True).start()
    store, worker = _connect(spec, prefix), _Worker(spec, attempt, rank)
    for index, step in enumerate(steps(spec.world_size, attempt.only_pairs)):
        store.wait([f"go/{index}"])
        store.set(f"state/{rank}", json.dumps([index, "waiting", None]))
        try:
            state = "done", getattr(worker, step.stage.replace(" ", "_"))(step.part)
        except Exception as error:
            traceback.print_exc()
            state = "raised", " ".join(str(error).split())[:600] or repr(error)
        store.set(f"state/{rank}", json.dumps([index, *state]))
    # Leaving would close connections that a slower peer still needs.
    threading.Event().wait()


def _beat(store: dist.Store, rank: int) -> None:
    for count in itertools.count(1):
        store.set(f"beat/{rank}", str(count))
        time.sleep(0.1)


class _Worker:
    """A method for each stage."""

    def __init__(self, spec: Spec, attempt: Attempt, rank: int) -> None:
        self.spec, self.attempt, self.rank = spec, attempt, rank
        self.backend = BACKENDS[attempt.backend]

    def devices(self, _: None) -> str:
        # Before any collective: a barrier on a device that was not chosen is a known hang.
        if package := DEVICE_TYPES[self.attempt.device].package:
            importlib.import_module(package)
        kind = self.attempt.device
        self.module = torch.get_device_module(kind)
        index = self.rank % self.spec.ranks % self.module.device_count()
        self.device = torch.device(kind if kind == "cpu" else f"{kind}:{index}")
        self.module.set_device(self.device)
        _expect("1 + 1", (torch.ones(1, device=self.device) + 1).item(), 2)
        return "cpu" if kind == "cpu" else str(self.module.get_device_name(self.device))

    def rendezvous(self, _: None) -> None:
        dist.init_process_group(
            self.backend.name,
            store=_connect(self.spec, f"{self.attempt.number}/torch"),
            rank=self.rank,
            world_size=self.spec.world_size,
            timeout=_FOREVER,
            device_id=self.device if self.backend.queued else None,
        )

    def barrier(self, _: None) -> None:
        dist.barrier()
        self.module.synchronize(self.device)

    def machine_groups(self, _: None) -> None:
        spec = self.spec
        groups = [dist.new_group(list(spec.ranks_on(m)), _FOREVER) for m in range(spec.machines)]
        x = torch.tensor([self.rank + 1.0], device=self.device)
        dist.all_reduce(x, group=groups[spec.machine])
        _expect("the group's sum", x.item(), sum(spec.ranks_on(spec.machine)) + spec.ranks)

    def ops(self, name: str) -> None:
        wrong = count_wrong(OPS[name].along(0), {}, torch.float32, _ELEMENTS, self.device)
        self.module.synchronize(self.device)
        _expect("the number of wrong elements", wrong, 0)

    def pairs(self, number: int) -> None:
        if (peer := partner(self.rank, number, self.spec.world_size)) == self.rank:
            return
        count = torch.arange(_ELEMENTS, dtype=torch.float32, device=self.device)
        received = torch.zeros_like(count)
        for sender in sorted((self.rank, peer)):
            if sender == self.rank:
                dist.send(count + self.rank, peer)
            else:
                dist.recv(received, peer)
        _expect("the number of wrong elements", int((received != count + peer).sum()), 0)

    def random(self, _: None) -> int:
        # Forked ranks start out with one random state.
        torch.seed()
        return int(torch.randint(10**11, 10**12, (), device=self.device))


def _expect(what: str, actual: float, expected: float) -> None:
    if actual != expected:
        raise ValueError(f"{what} is {actual:g}, not {expected:g}.")
