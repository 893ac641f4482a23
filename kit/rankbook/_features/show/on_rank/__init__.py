"""What `--show` keeps: each call's tensors and, around a message, the buffers in view."""

import functools
import sys
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any

import numpy as np
import torch

from rankbook._core.protocol import Raised
from rankbook._core.records import Buffer, Call, Shown
from rankbook._core.text import tensor_label
from rankbook._rank import stacks
from rankbook._rank.compat import tensors
from rankbook._rank.observer import Observer
from rankbook._rank.snapshots import copies, dtype_name
from rankbook._rank.watch.device_clock import DeviceClock
from rankbook._rank.watch.pending_call import PendingCall

MAX_SHOWN_CALLS = 100
MAX_BUFFERS = 24
MAX_PARTS = 64
# A buffer with more elements than the first number is sampled at the second.
MAX_WHOLE, SAMPLES = 32, 16


class Snapshotter(Observer):
    def __init__(self, buffers: bool, clock: DeviceClock | None) -> None:
        self.clock = clock
        self.left = MAX_SHOWN_CALLS
        self.buffers = buffers
        # The last message and its frames, which keep their variables even once they have returned.
        self.last: tuple[Call, list[FrameType]] | None = None
        # Kept from call to call, because a cell's last line is compiled apart from the others.
        self.mentioned: dict[str, None] = {}

    def starting(self, pending: PendingCall) -> None:
        call = pending.call
        followed = self.buffers and self.left and call.op in ("send", "recv")
        if followed:
            frames = _program(sys._getframe())
            self.mentioned |= {name: None for frame in frames for name in frame.f_code.co_names}
            message = [*pending.inputs, *pending.outputs][0]
            view = functools.cache(_buffers(frames, self.mentioned, message))
            self._keep(call, "buffers", view)
            if self.last and self.last[1] == frames:
                self._keep(self.last[0], "buffers_later", view)
                self.last = None
        self.leaving({}, None)
        if followed and call.op == "recv" and not (pending.awaited or pending.blocking):
            pending.notes["posted"] = True
        elif followed:
            self.last = call, frames
        # rankbook's own algorithms wait at once, so nobody could look at their buffers in flight.
        pending.notes["algorithm"] = followed and bool(frames) and _is_algorithm(frames[-1])
        if self.left:
            self.left -= 1
            pending.notes["shown"] = True
            self._keep(call, "before", copies(pending.inputs))

    def issued(self, pending: PendingCall) -> None:
        if "shown" in pending.notes and pending.left_open and not pending.notes["algorithm"]:
            self._keep(pending.call, "in_flight", copies(pending.outputs))

    def ended(self, pending: PendingCall) -> None:
        if "shown" in pending.notes:
            self._keep(pending.call, "after", copies(pending.outputs))

    def released(self, pending: PendingCall) -> None:
        """The program can use what an irecv brought only from here on."""
        if pending.notes.pop("posted", False) and (frames := _program(sys._getframe())):
            self.leaving({}, None)
            self.last = pending.call, frames

    def leaving(self, names: dict[str, Any], raised: Raised | None) -> None:
        """Look at what the program has made of its last message."""
        last, self.last = self.last, None
        if last:
            self._keep(last[0], "buffers_later", _buffers(last[1], self.mentioned, None))

    def _keep(self, call: Call, field: str, read: Callable[[], Any]) -> None:
        """`field` is one of the call's own, or of its `Shown`."""

        def store() -> None:
            if field in Shown._fields:
                call._shown = call._shown._replace(**{field: read()})
            else:
                setattr(call, field, read())

        if self.clock:
            self.clock.later(call, store)
        else:
            store()


def _is_algorithm(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith("rankbook.algorithms")


def _program(frame: FrameType | None) -> list[FrameType]:
    """The frames of the user's code and of rankbook's algorithms, outermost first."""
    frames = list(stacks.walk(frame))[::-1]
    return [f for f in frames if _is_algorithm(f) or stacks.owner(f.f_code.co_filename) == "user"]


def _buffers(
    frames: list[FrameType], mentioned: Iterable[str], message: torch.Tensor | None
) -> Callable[[], dict[str, Buffer]]:
    """A message is often a copy or a temporary, so any tensor in view may be the buffer."""
    named: dict[str, Any] = {}
    for frame in frames:
        scope = frame.f_globals
        named |= {name: scope[name] for name in mentioned if name in scope and name not in named}
        if frame.f_locals is not scope:
            named |= frame.f_locals
    found: dict[str, Callable[[], Buffer]] = {}
    with tensors.unobserved():
        for name, value in named.items():
            parts = value if type(value) in (list, tuple) else [value]
            if 0 < len(parts) <= MAX_PARTS and all(map(_is_plain, parts)):
                found[name] = _sample(parts, message)
            if len(found) == MAX_BUFFERS:
                break
    return lambda: {name: read() for name, read in found.items()}


def _is_plain(value: Any) -> bool:
    return (
        isinstance(value, torch.Tensor)
        and not torch.nn.parameter.is_lazy(value)
        and tensors.has_storage(value)
        and not (value.is_quantized or value.is_nested)
    )


def _sample(parts: list[torch.Tensor], message: torch.Tensor | None) -> Callable[[], Buffer]:
    size = sum(part.numel() for part in parts)
    count = size if size <= MAX_WHOLE else SAMPLES
    positions = [n * size // count for n in range(count)]
    start = message.data_ptr() if message is not None and _is_plain(message) else 0
    carried = range(start, start + message.nbytes if message is not None and start else 0)
    picked, in_message, offset = [], [], 0
    for part in parts:
        own = [at - offset for at in positions if 0 <= at - offset < part.numel()]
        offset += part.numel()
        if own:
            rows = torch.atleast_1d(part)
            index = np.unravel_index(own, tuple(rows.shape))
            if len(own) < rows.numel():
                # A list of indices would be sent to the device, which waits for its stream.
                places = zip(*(axis.tolist() for axis in index), strict=True)
                picked.append(torch.stack([rows[place] for place in places]))
            else:
                picked.append(rows)
            strides = np.array(rows.stride()) * rows.element_size()
            in_message += [rows.data_ptr() + at in carried for at in (strides @ index).tolist()]
    first = parts[0]
    label = tensor_label(dtype_name(first), first.shape if len(parts) == 1 else [size])
    nbytes, read = sum(part.nbytes for part in parts), copies(picked)

    def buffer() -> Buffer:
        values = [value for snapshot in read() for value in snapshot.values.ravel().tolist()]
        return Buffer(label, size, nbytes, positions, values, in_message)

    return buffer
