"""Changes the data that calls deliver. A result that stays the same did not come through them."""

import threading

import torch

from rankbook._features.exercises.rules import carries
from rankbook._rank.observer import Observer
from rankbook._rank.watch.pending_call import PendingCall


class Tamperer(Observer):
    """Tampers with the calls of the op or function `name`, or with all calls if it is empty.

    Floats are shifted if `fill` is None. That is tried first, because integers are often sizes, and
    wrong sizes end in a mismatch. Otherwise every tensor is filled with that number.
    """

    def __init__(self, name: str, fill: int | None) -> None:
        self.name, self.fill = name, fill
        self.lock = threading.Lock()

    def starting(self, pending: PendingCall) -> None:
        # C++ such as DDP's reads a result before any observer learns that the call has ended.
        if not pending.from_python:
            self._change(pending, pending.inputs)

    def ended(self, pending: PendingCall) -> None:
        if pending.ended:
            self._change(pending, pending.outputs)

    # A call may end on the backend's thread. Here the lock holds the program until that is done.
    released = ended

    def _change(self, pending: PendingCall, tensors: list[torch.Tensor]) -> None:
        call = pending.call
        if not tensors or len(call.members) == 1 or not carries(self.name, call.op):
            return
        with self.lock, torch.inference_mode():
            if "tampered" in pending.notes:
                return
            pending.notes["tampered"] = True
            for tensor in (each.data for each in tensors if each.layout == torch.strided):
                if self.fill is not None:
                    tensor.fill_(self.fill)
                elif tensor.is_floating_point() or tensor.is_complex():
                    tensor.copy_(1.5 * tensor + 1 + torch.rand_like(tensor))
