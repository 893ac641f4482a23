"""Records a planned rank's calls as the watcher would, and sends nothing."""

import sys
from collections import Counter
from collections.abc import Callable
from multiprocessing.connection import Connection
from types import FrameType
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from rankbook._core.protocol import Group
from rankbook._core.records import Call, Channel, SequenceNumber
from rankbook._features.plan.job import Letter
from rankbook._rank import stacks
from rankbook._rank.compat import dispatcher, functions, hollow, meshes, tensors, world
from rankbook._rank.compat.dispatcher import Request
from rankbook._rank.compat.patches import patch
from rankbook._rank.watch import context
from rankbook._rank.watch.describe import describe


class Recorder:
    """`before` is told of each call, and `unanswered` of a rank that never sends its object."""

    def __init__(
        self,
        rank: int,
        server: Connection,
        before: Callable[[], None],
        unanswered: Callable[[int], NoReturn],
    ) -> None:
        self.rank, self.server, self.before, self.unanswered = rank, server, before, unanswered
        self.calls: list[Call] = []
        self.step = 0
        self.groups: dict[dist.ProcessGroup, Group] = {}
        self.counts: Counter[Channel] = Counter()
        self.letters: Counter[tuple[object, ...]] = Counter()

    def install(self) -> None:
        dispatcher.install(self._on_call, lambda _, __, wait: wait(), lambda *_: None)
        context.install()
        construct = DistributedDataParallel.__init__

        def noting(model: Any, *args: Any, **kwargs: Any) -> None:
            meshes.note_ddp(bool(kwargs.get("process_group") or kwargs.get("device_mesh")))
            construct(model, *args, **kwargs)

        patch("torch.nn.parallel.DistributedDataParallel", "__init__", noting)

    def _group(self, handle: dist.ProcessGroup) -> Group:
        if handle not in self.groups:
            name = world.DEFAULT if handle is dist.group.WORLD else handle.group_name
            members = tuple(dist.get_process_group_ranks(handle))
            self.groups[handle] = Group(name, members, "fake", None, handle.group_desc)
        return self.groups[handle]

    def _on_call(self, request: Request) -> None:
        sample = request.inputs or request.outputs
        if not (sample and sample[0].is_meta):
            self.before()
            with tensors.plain_functions():
                call = self._record(request, sys._getframe(1), sample[0] if sample else None)
            with tensors.unobserved():
                self._deliver(request, call)
        if not request.operator.monitored:
            future: torch.futures.Future[Any] = torch.futures.Future()
            future.set_result(request.outputs)
            request.substitute(future)

    def _record(self, request: Request, frame: FrameType, first: torch.Tensor | None) -> Call:
        group, origin = self._group(request.group), stacks.origin(frame)
        call = Call(self.rank, len(self.calls) + 1, request.operator.op, group.name, group.members)
        call.file, call.line, call._via, call._step = *origin[:3], self.step
        call.end = call.start
        describe(request, call)
        context.place(call, frame, request.group, group, first)
        channel = Channel(group.name)
        if call.op in ("send", "recv"):
            ends = (self.rank, call.peer) if call.op == "send" else (call.peer, self.rank)
            channel = Channel(group.name, ends[0], ends[1], request.get("tag"))
        call._sequence = SequenceNumber(channel, self.counts[channel])
        self.counts[channel] += 1
        self.calls.append(call)
        return call

    def _deliver(self, request: Request, call: Call) -> None:
        """What comes from other ranks is unknown, except for torch's own bookkeeping."""
        known = all(map(hollow.is_known, request.inputs))
        objects = call._via.function or stacks.enclosing(request.caller, functions.STAGE_VOTE)
        if objects and call.op in ("send", "recv", "broadcast", "scatter"):
            self._by_letter(request, call)
        elif known and (objects or call._via.library in ("DDP", "join()")):
            # The other ranks are taken to bring the same.
            for output in request.outputs if "gather" in call.op else ():
                output.view(-1, request.inputs[0].numel()).copy_(request.inputs[0].flatten())
        elif not (known and call.op == "broadcast" and call.root == self.rank):
            for output in request.outputs:
                hollow.forget(output)

    def _by_letter(self, request: Request, call: Call) -> None:
        sender = {"send": self.rank, "recv": call.peer}.get(call.op, call.root)
        if sender is None:
            self.unanswered(-1)
        route = call.members, sender, {"send": call.peer, "recv": self.rank}.get(call.op)
        self.letters[route] += 1
        key, content = (*route, self.letters[route]), None
        if sender == self.rank:
            content = [tensor.numpy().tobytes() for tensor in request.inputs]
        self.server.send(Letter(sender, key, content))
        if (content := content or self.server.recv()) is None:
            self.unanswered(sender)
        own = content[call.members.index(self.rank) if call.op == "scatter" else 0]
        for output in request.outputs:
            output.copy_(torch.frombuffer(bytearray(own), dtype=output.dtype).view_as(output))
