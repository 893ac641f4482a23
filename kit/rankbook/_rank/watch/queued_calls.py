"""Hands calls to a backend that queues them on a device's streams, such as NCCL.

Such a call returns before it has run, and an abort can end it. A call that would block the host
where no abort reaches first waits for its peers in a store barrier.
"""

import contextlib
import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.distributed as dist

from rankbook._core.text import tensor_label
from rankbook._rank.compat import dispatcher, tensors
from rankbook._rank.compat.dispatcher import Request
from rankbook._rank.memory import buffers
from rankbook._rank.recovery.groups import Known
from rankbook._rank.snapshots import dtype_name
from rankbook._rank.watch.pending_call import PendingCall, Stopped
from rankbook._rank.watch.recorder import batch_key

if TYPE_CHECKING:
    from rankbook._rank.watch.watcher import Watcher

# Built of messages between pairs of ranks, which are connected at their first use.
_PAIRWISE = ("send", "recv", "gather", "scatter", "all_to_all")


class Deferred(NamedTuple):
    request: Request
    pending: PendingCall
    known: Known


Launch = Callable[[Sequence[Deferred]], dist.Work | None]


class QueuedCalls:
    def __init__(self, watcher: "Watcher") -> None:
        self.watcher = watcher

    def close_batch(self, group: dist.ProcessGroup, launch: Launch) -> dist.Work | None:
        """`launch` must hand the backend the calls that it is given, as one.

        The backend sees a batch only now, since NCCL cannot drop one that an exception left open.
        """
        pending_calls = self.watcher.batches.pop(batch_key(group))
        # A call that the guard has held back was never deferred.
        batch = [
            Deferred(deferred[0], pending, deferred[1])
            for pending in pending_calls
            if (deferred := pending.notes.pop("deferred", None))
        ]
        with self._admitted(batch) as admitted:
            work = launch(admitted) if admitted or not batch else None
            for each in admitted:
                self.watcher.queued(each.pending, work)
        if work is None and not all(pending.blocking for pending in pending_calls):
            # A caller that asked for async calls waits for whatever it gets.
            return dispatcher.finished_work()
        return work

    def launch(self, request: Request, pending: PendingCall, known: Known) -> None:
        assert pending.backend
        if pending.batch:
            pending.notes["deferred"] = request, known
            request.forget_work()
            return
        link = _connection(pending)
        if pending.backend.recovery == "restart" or (link and link not in known.connected):
            with self._admitted([Deferred(request, pending, known)]) as admitted:
                if not admitted:
                    raise Stopped
                work = self._forward(request, pending, known)
        else:
            work = self._forward(request, pending, known)
        if work is not None and pending.blocking:
            work.wait()
        elif work is not None:
            self.watcher.follow_future(pending, work)

    def _forward(self, request: Request, pending: PendingCall, known: Known) -> dist.Work | None:
        watcher = self.watcher
        if pending.call.op == "barrier" and pending.blocking:
            work = watcher.block(pending, None, watcher.forward, request, pending, known)
        else:
            work = watcher.forward(request, pending, known)
        watcher.queued(pending, work)
        return work

    @contextlib.contextmanager
    def _admitted(self, calls: list[Deferred]) -> Iterator[list[Deferred]]:
        """Yields the calls to make: all of them, unless a stop has cancelled some barrier."""
        barriers, awaited = self.watcher.barriers, []
        for request, pending, known in calls:
            assert pending.backend
            link = _connection(pending)
            if link and link not in known.connected:
                self._check_arguments(request, pending)
                awaited.append(pending)
            elif pending.backend.recovery == "restart":
                if pending.blocking or pending.awaited or pending.call._via.library == "DDP":
                    awaited.append(pending)
                else:
                    barriers.attend(pending.call, 1)
        if not awaited:
            yield calls
            return
        # Later messages of a pair, in the same batch, use the first one's connection.
        known = calls[0].known
        first = {_connection(pending) or pending: pending for pending in reversed(awaited)}
        for pending in {*awaited} - {*first.values()}:
            barriers.attend(pending.call, 1)
        with known.entered, barriers.passing([*first.values()]) as missed:
            off = {_connection(pending) or pending for pending in missed}
            yield [call for call in calls if (_connection(call.pending) or call.pending) not in off]
            known.connected.update(filter(None, map(_connection, awaited)))

    def _check_arguments(self, request: Request, pending: PendingCall) -> None:
        """If the backend refused a call after the barrier, its peers would be left connecting."""
        call, problem = pending.call, ""
        given = pending.inputs, pending.outputs
        # NCCL takes a transposed tensor in a message, and does not look at a scatter's.
        strict = {"gather": pending.inputs, "all_to_all": [*pending.inputs, *pending.outputs]}
        gaps = any(t.is_sparse or buffers.layout(t) is None for side in given for t in side)
        if gaps or not all(map(_is_contiguous, strict.get(call.op, ()))):
            problem = f"{call.op} needs contiguous tensors. Pass `t.contiguous()`."
        elif call.op == "all_to_all":
            sizes = [sum(tensors.as_given(t).numel() for t in side) for side in given]
            if call._splits is None or sizes != [sum(side) for side in call._splits]:
                problem = "all_to_all needs one split for each rank, and they must add up to dim 0."
        elif request.operator.root_lists and call.root == call.rank:
            own, listed = given if call.op == "gather" else given[::-1]
            problem = _list_problem(call.op, own[0], listed, len(call.members))
        if problem:
            self.watcher.refuse(pending)
            raise ValueError(problem)

    def notice_end(self, pending: PendingCall) -> bool:
        """Let go of a call that the device has run and that nobody has waited for."""
        work = pending.work
        if pending.call.end is None and not (work and dispatcher.has_run(work)):
            return False
        with tensors.plain_functions():
            self.watcher.end(pending)
        if not pending.guarded:
            self.watcher.retire(pending)
        return True

    def wait(self, pending: PendingCall, timeout: float | None, wait: Callable[[], Any]) -> Any:
        """It is the stream that waits. The host does too for a barrier, or with a timeout."""
        result = self.watcher.block(pending, timeout, wait)
        for mate in self.watcher.pending_calls.get(pending.work, ()):
            mate.ordered = True
        return result


def _is_contiguous(tensor: torch.Tensor) -> bool:
    """As NCCL's backend asks. For channels last, the strides of dimensions of size 1 count too."""
    if tensor.is_contiguous() or tensor.dim() not in (4, 5):
        return tensor.is_contiguous()
    order = 1, *range(tensor.dim() - 1, 1, -1), 0
    layout = torch.channels_last if tensor.dim() == 4 else torch.channels_last_3d
    return tensor.is_contiguous(memory_format=layout) and all(
        tensor.stride(outer) >= tensor.stride(inner) * tensor.size(inner)
        for inner, outer in itertools.pairwise(order)
    )


def _list_problem(op: str, own: torch.Tensor, listed: list[torch.Tensor], size: int) -> str:
    """What is wrong with the list that the root of a gather or a scatter gives."""
    if len(listed) != size:
        return f"{op}_list needs a tensor for each of the {size} ranks, but it has {len(listed)}."

    def label(tensor: torch.Tensor) -> str:
        return f"{tensor_label(dtype_name(tensor), tensor.shape)} on {tensor.device.type}"

    for index, tensor in enumerate(listed):
        if (tensor.dtype, tensor.shape, tensor.is_cpu) != (own.dtype, own.shape, own.is_cpu):
            return f"{op}_list[{index}] is {label(tensor)}, but the tensor is {label(own)}."
    return ""


def _connection(pending: PendingCall) -> Hashable:
    """What a call needs beyond its group's communicator, which is made with the group."""
    call = pending.call
    if call.op not in _PAIRWISE or len(call.members) == 1 or call.peer == call.rank:
        return None
    return call._sequence.channel if call.peer is not None else (call.op, call.root)
