"""The recorder of a planned rank, which sends nothing."""

from collections import Counter
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, NoReturn

import torch

from rankbook._core.records import Call
from rankbook._features.plan.job import Content, PlanMessage
from rankbook._rank import stacks
from rankbook._rank.compat import functions, tensors
from rankbook._rank.compat.dispatcher import Request
from rankbook._rank.compat.shape_only import placeholders, storage
from rankbook._rank.watch.plain_groups import PlainGroups
from rankbook._rank.watch.recorder import Recorder

# The bytes up to which a broadcast's values are carried between planned ranks.
_CARRIED = 1 << 16


class PlanRecorder(Recorder):
    """`before` is told of each call, and `unanswered` of a rank that never sends its object.

    The `planned` ranks run whether or not this one asks for them.
    """

    def __init__(
        self,
        rank: int,
        planned: tuple[int, ...],
        server: Connection,
        before: Callable[[], None],
        unanswered: Callable[[int], NoReturn],
    ) -> None:
        super().__init__(rank, None)
        self.server, self.before, self.unanswered = server, before, unanswered
        self.groups, self.planned = PlainGroups(), planned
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
        """The other ranks are taken to bring what this one does."""
        inputs, outputs = request.inputs, request.outputs
        known = all(map(storage.is_known, inputs))
        objects = call._via.function or stacks.enclosing(request.caller, functions.STAGE_VOTE)
        # torch's own bookkeeping is the same on every rank.
        exact = bool(objects) or call._via.library in ("DDP", "join()")
        if objects and call.op in ("send", "recv", "broadcast", "scatter"):
            if not self._by_message(request, call):
                self.unanswered(self._sender(call))
        elif call.op == "broadcast":
            small = call.root in self.planned and call.nbytes <= _CARRIED and not call._via
            if not (small and self._by_message(request, call)) and call.root != self.rank:
                for output in () if known and exact else outputs:
                    (storage.forget if small or not known else storage.guess)(output)
        elif (
            known
            and inputs
            and all(map(storage.is_known, outputs))
            and self._mirror(request, call, exact)
        ):
            for output in () if exact else outputs:
                storage.guess(output)
        else:
            value = placeholders.explicit(inputs[0]) if inputs and call.op != "recv" else None
            if value and call.reduce_op == "SUM":
                value = value._replace(value=value.value * len(call.members))
            for output in outputs:
                storage.forget(output, value)

    def _mirror(self, request: Request, call: Call, exact: bool) -> bool:
        """Fill the outputs from this rank's own inputs, if they follow from those."""
        inputs, outputs, size = request.inputs, request.outputs, len(call.members)
        if call.op in ("all_reduce", "reduce"):
            for output in outputs if call.reduce_op == "SUM" and not exact else ():
                output.copy_(output * size)
            return True
        if "gather" in call.op and len(inputs) == 1:
            own = inputs[0].flatten()
        elif call.op == "all_to_all" and call._splits:
            everything = torch.cat([each.flatten() for each in inputs])
            own = everything.split(call._splits[0])[call.members.index(self.rank)]
        else:
            return False
        for output in outputs if len(own) else ():
            repeated = own.repeat(-(-output.numel() // len(own)))
            output.copy_(repeated[: output.numel()].view(output.shape))
        return True

    def _sender(self, call: Call) -> int:
        sender = {"send": self.rank, "recv": call.peer}.get(call.op, call.root)
        return self.unanswered(-1) if sender is None else sender

    def _by_message(self, request: Request, call: Call) -> bool:
        """Whether the sender's values have arrived."""
        sender = self._sender(call)
        route = call.members, sender, {"send": call.peer, "recv": self.rank}.get(call.op)
        self.messages[route] += 1
        key, given = (*route, self.messages[route]), request.inputs
        if sender == self.rank:
            known = all(map(storage.is_known, given))
            raw = [
                t.contiguous().view(-1).view(torch.uint8).numpy().tobytes() for t in given if known
            ]
            self.server.send(
                PlanMessage(sender, key, Content(raw, any(map(storage.is_guessed, given))))
            )
            if call.op != "scatter":
                return True
        self.server.send(PlanMessage(sender, key, None))
        if not (content := self.server.recv()) or not content.parts:
            return False
        own = content.parts[call.members.index(self.rank) if call.op == "scatter" else 0]
        for output in request.outputs:
            if len(own) != output.nbytes:
                return False
            if own and storage.is_known(output):
                output.copy_(torch.frombuffer(bytearray(own), dtype=output.dtype).view_as(output))
            if content.guessed and not call._via:
                storage.guess(output)
        return True
