"""Notes the course of the whole run, for the checks that need no reference.

That is each optimizer step, the schedulers, what is loaded, and the program's small reductions.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.weak import WeakIdKeyDictionary

from rankbook._features.audit.on_rank import reading, schedules
from rankbook._features.audit.on_rank.weights import Weights
from rankbook._features.audit.records import (
    NOWHERE,
    Load,
    Log,
    Place,
    Probe,
    Reduction,
    Schedule,
    Update,
)
from rankbook._rank import events, stacks
from rankbook._rank.compat import tensors
from rankbook._rank.watch.device_clock import DeviceClock
from rankbook._rank.watch.pending_call import PendingCall

MAX_UPDATES, MAX_REDUCTIONS, MAX_LOADS, SMALL = 50_000, 5000, 200, 64
# A probe has this many tensors and elements. After the first steps, only some steps get one.
TENSORS, ELEMENTS, DENSE, SPARSE = 32, 8, 256, 16


class RunCourse:
    def __init__(
        self,
        log: Log,
        weights: Weights,
        namespace: dict[str, Any],
        aside: Callable[[], contextlib.AbstractContextManager[None]],
        probes: bool,
    ) -> None:
        self.log, self.weights, self.aside, self.probes = log, weights, aside, probes
        self.optimizers: Any = WeakIdKeyDictionary()
        self.count, self.seed = 0, torch.initial_seed()
        self.schedulers: list[tuple[Any, Place, int]] = [
            (each, NOWHERE, each.last_epoch)
            for each in list(namespace.values())
            if issubclass(type(each), LRScheduler) and hasattr(each, "last_epoch")
        ]
        # The optimizers that have stepped since anything was last loaded.
        self.settled: set[int] = set()

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with (
            events.scheduler_init.subscribe(self._scheduling),
            events.model_load.subscribe(self._loading_model),
            events.optimizer_load.subscribe(lambda *_: self._note(Load("optimizer", NOWHERE, 0))),
            events.optimizer_save.subscribe(self._saving),
            events.random_load.subscribe(self._loading_random),
        ):
            yield

    def _scheduling(self, args: Any, _: Any) -> None:
        if len(self.schedulers) < MAX_LOADS:
            self.schedulers.append((args[0], stacks.place(sys._getframe()), 0))

    def _saving(self, *_: Any) -> None:
        self.log.saved_optimizer = True

    def _note(self, load: Load) -> None:
        self.settled.clear()
        if len(self.log.loads) < MAX_LOADS:
            place, updates = stacks.place(sys._getframe()), len(self.log.updates)
            self.log.loads.append(load._replace(place=place, updates=updates))

    def _loading_model(self, args: Any, kwargs: Any) -> events.OnReturn:
        given = args[1] if len(args) > 1 else kwargs.get("state_dict", ())
        self.weights.origins.loading += 1

        def loaded(result: Any) -> None:
            self.weights.origins.loading -= 1
            if result is not events.RAISED:
                missing, extra = result.missing_keys, result.unexpected_keys
                none = missing and extra and len(extra) >= len(given)
                self._note(Load("model", NOWHERE, 0, (missing[0], extra[0]) if none else None))

        return loaded

    def _loading_random(self, *_: Any) -> events.OnReturn | None:
        if not stacks.called_by_user(sys._getframe()):
            return None
        cpu = torch.device("cpu")
        with self.aside():
            before = reading.generators(cpu)
        seeded = bool(self.log.updates) or torch.initial_seed() != self.seed

        def loaded(_: Any) -> None:
            with self.aside():
                states = before, reading.generators(cpu)
                self._note(Load("random", NOWHERE, 0, None, states, seeded))

        return loaded

    def before_update(self, optimizer: Any, step: int) -> None:
        if len(self.log.updates) == MAX_UPDATES:
            return
        if optimizer not in self.optimizers:
            self.optimizers[optimizer], self.count = self.count, self.count + 1
        number = self.optimizers[optimizer]
        rates = tuple(float(group.get("lr") or 0) for group in optimizer.param_groups)
        own = (s.last_epoch for s, _, _ in self.schedulers if _of(s) is optimizer)
        update = Update(stacks.place(sys._getframe()), step, number, rates, max(own, default=0))
        self.log.updates.append(update)
        if self.probes and number not in self.settled:
            self.settled.add(number)
            update.before = _probe(optimizer, gradients=True)
            self._describe(update, _some(optimizer))

    def _describe(self, update: Update, probed: list[torch.Tensor]) -> None:
        update.names = tuple(map(self._name, probed))
        update.uniform = tuple(row for row, each in enumerate(probed) if _is_uniform(each.grad))
        for row, tensor in enumerate(probed):
            if held := self.weights.by_held.get(id(tensor)):
                update.shards[row] = reading.checksum([each.local_tensor.axes for each in held])

    def _name(self, tensor: Any) -> str:
        held = self.weights.by_held.get(id(tensor))
        return held[0].local_tensor.label if held else f"a tensor of shape {list(tensor.shape)}"

    def after_update(self, optimizer: Any) -> None:
        count = len(self.log.updates)
        if self.probes and 0 < count < MAX_UPDATES and (count <= DENSE or not count % SPARSE):
            self.log.updates[-1].after = _probe(optimizer, gradients=False)

    def reducing(self, pending: PendingCall) -> None:
        call = pending.call
        own = call.op in ("all_reduce", "reduce") and call._via.library in ("", "functional")
        if own and len(self.log.reductions) < MAX_REDUCTIONS and (given := _small(pending.inputs)):
            place, op = (call.file, call.line), call.reduce_op or ""
            reduction = Reduction(place, op, call.members, given, [], len(self.log.epochs))
            self.log.reductions.append(reduction)
            pending.notes["audit"] = reduction

    def reduced(self, pending: PendingCall, clock: DeviceClock | None) -> None:
        """A wait for a queued call's result could keep the host from a call that a peer needs."""
        if not (reduction := pending.notes.get("audit")):
            return
        if not (clock and pending.on_device):
            reduction.result[:] = _small(pending.outputs)
        elif (values := _readable(pending.outputs)) is not None:
            with tensors.unobserved():
                copy = values.to("cpu", non_blocking=True, copy=True)
            clock.later(pending.call, lambda: reduction.result.extend(_small([copy])))

    def finish(self) -> None:
        for scheduler, place, first in self.schedulers:
            if (optimizer := _of(scheduler)) is not None and optimizer in self.optimizers:
                counts = first, scheduler.last_epoch, schedules.decay_length(scheduler)
                self.log.schedules.append(Schedule(place, self.optimizers[optimizer], *counts))
        self.schedulers.clear()


def _of(scheduler: Any) -> Any:
    """Its optimizer, less any wrapper such as Accelerate's. None if its constructor raised."""
    optimizer = getattr(scheduler, "optimizer", None) if hasattr(scheduler, "last_epoch") else None
    return getattr(optimizer, "optimizer", optimizer)


def _small(found: list[torch.Tensor]) -> list[float]:
    return [] if (values := _readable(found)) is None else reading.sketch(values).tolist()


def _readable(found: list[torch.Tensor]) -> torch.Tensor | None:
    return reading.readable(found[0]) if len(found) == 1 and found[0].numel() <= SMALL else None


def _some(optimizer: Any) -> list[torch.Tensor]:
    held = [tensor for group in optimizer.param_groups for tensor in group["params"]]
    return held[:: -(-len(held) // TENSORS) or 1]


def _probe(optimizer: Any, gradients: bool) -> Probe:
    held = _some(optimizer)
    states = (sorted(optimizer.state.get(tensor, {}).items()) for tensor in held)
    first = [
        next((v for _, v in state if getattr(v, "shape", None) == tensor.shape), None)
        for tensor, state in zip(held, states, strict=True)
    ]
    return Probe(_rows(held), _rows(first), _rows([t.grad for t in held if gradients]))


def _dense(tensor: Any) -> torch.Tensor | None:
    """None for a tensor that is absent or sparse."""
    return None if getattr(tensor, "is_sparse", True) else reading.readable(tensor)


def _is_uniform(gradient: Any) -> bool:
    values = _dense(gradient)
    if values is None or not values.numel():
        return False
    # Further dimensions, such as those of a convolution's kernel, are not sharded.
    if 1 in values.shape[:2]:
        return True
    with tensors.unobserved():
        slack = max(1e-5, 4 * reading.spacing(values))
        slices = (
            (values.select(dim, 0), values.select(dim, -1), values.select(dim, size // 2))
            for dim, size in enumerate(values.shape)
            if size > 1
        )
        return any(
            first.any() and all((each - first).norm() <= slack * first.norm() for each in others)
            for first, *others in slices
        )


def _rows(found: list[Any]) -> NDArray[np.float32]:
    """Zeros stand for a tensor that is absent."""
    table, taken = np.zeros((len(found), ELEMENTS), np.float32), {}
    for row, tensor in enumerate(found):
        values = _dense(tensor)
        if values is not None and values.numel() and values.is_floating_point():
            with tensors.unobserved():
                taken[row] = values.take(_positions(values.numel(), values.device)).float()
    with tensors.unobserved():
        for device in {each.device for each in taken.values()}:
            own = {row: each for row, each in taken.items() if each.device == device}
            table[list(own)] = reading.array(torch.stack(list(own.values())))
    return table


@functools.lru_cache(maxsize=256)
def _positions(size: int, device: torch.device) -> torch.Tensor:
    return torch.from_numpy(np.random.default_rng(0).integers(size, size=ELEMENTS)).to(device)
