"""The recorder of a planned rank, which sends nothing."""

from collections import Counter
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, NoReturn

import torch

from rankbook._core.records import Call
from rankbook._features.plan.job import PlanMessage
from rankbook._rank import stacks
from rankbook._rank.compat import functions, shape_only, tensors
from rankbook._rank.compat.dispatcher import Request
from rankbook._rank.watch.plain_groups import PlainGroups
from rankbook._rank.watch.recorder import Recorder


class PlanRecorder(Recorder):
    """`before` is told of each call, and `unanswered` of a rank that never sends its object."""

    def __init__(
        self,
        rank: int,
        server: Connection,
        before: Callable[[], None],
        unanswered: Callable[[int], NoReturn],
    ) -> None:
        super().__init__(rank, None)
        self.server, self.before, self.unanswered = server, before, unanswered
        self.groups = PlainGroups()
        self.messages: Counter[tuple[object, ...]] = Counter()

    def on_call(self, request: Request) -> None:
        with tensors.plain_functions():
            known = self.groups.of(request.group)
            template = known and self.template(request, known, "cpu")
        if template:
            self.before()
            call = self.start(template, request.inputs, request.outputs, request.group).call
            call.start = call.end = 0.0
            with tensors.unobserved():
                self._deliver(request, call)
        if not request.operator.monitored:
            future: torch.futures.Future[Any] = torch.futures.Future()
            future.set_result(request.outputs)
            request.substitute(future)

    def _deliver(self, request: Request, call: Call) -> None:
        """What comes from other ranks is unknown, except for torch's own bookkeeping."""
        known = all(map(shape_only.is_known, request.inputs))
        objects = call._via.function or stacks.enclosing(request.caller, functions.STAGE_VOTE)
        if objects and call.op in ("send", "recv", "broadcast", "scatter"):
            self._by_message(request, call)
        elif known and (objects or call._via.library in ("DDP", "join()")):
            # The other ranks are taken to bring the same.
            for output in request.outputs if "gather" in call.op else ():
                output.view(-1, request.inputs[0].numel()).copy_(request.inputs[0].flatten())
        elif not (known and call.op == "broadcast" and call.root == self.rank):
            for output in request.outputs:
                shape_only.forget(output)

    def _by_message(self, request: Request, call: Call) -> None:
        sender = {"send": self.rank, "recv": call.peer}.get(call.op, call.root)
        if sender is None:
            self.unanswered(-1)
        route = call.members, sender, {"send": call.peer, "recv": self.rank}.get(call.op)
        self.messages[route] += 1
        key, content = (*route, self.messages[route]), None
        if sender == self.rank:
            content = [tensor.numpy().tobytes() for tensor in request.inputs]
        self.server.send(PlanMessage(sender, key, content))
        if (content := content or self.server.recv()) is None:
            self.unanswered(sender)
        own = content[call.members.index(self.rank) if call.op == "scatter" else 0]
        for output in request.outputs:
            output.copy_(torch.frombuffer(bytearray(own), dtype=output.dtype).view_as(output))
