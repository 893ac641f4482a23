"""What `--show` keeps: each call's tensors and, around a message, the buffers in view."""

import sys
from collections.abc import Iterable
from types import FrameType
from typing import Any

import numpy as np
import torch

from rankbook._engine import stacks
from rankbook._engine.flight import Flight, Observer
from rankbook._engine.internals import tensors
from rankbook._engine.snapshots import dtype_name, snapshots
from rankbook._records import Buffer, Call
from rankbook._text import tensor_label

MAX_SHOWN_CALLS = 100
MAX_BUFFERS = 24
MAX_PARTS = 64
# A buffer with more elements than the first number is sampled at the second.
MAX_WHOLE, SAMPLES = 32, 16


class Camera(Observer):
    def __init__(self, buffers: bool) -> None:
        self.left = MAX_SHOWN_CALLS
        self.buffers = buffers
        # The last message and its frames, which keep their variables even once they have returned.
        self.last: tuple[Call, list[FrameType]] | None = None
        # Kept from call to call, because a cell's last line is compiled apart from the others.
        self.mentioned: dict[str, None] = {}

    def starting(self, flight: Flight) -> None:
        call = flight.call
        filmed = self.buffers and self.left and call.op in ("send", "recv")
        if filmed:
            frames = _program(sys._getframe())
            self.mentioned |= {name: None for frame in frames for name in frame.f_code.co_names}
            message = [*flight.inputs, *flight.outputs][0]
            call._buffers = _buffers(frames, self.mentioned, message)
            if self.last and self.last[1] == frames:
                self.last[0]._buffers_later, self.last = call._buffers, None
        self.finish()
        if filmed:
            self.last = call, frames
        if self.left:
            self.left -= 1
            flight.notes["shown"] = True
            call.before = snapshots(flight.inputs)

    def issued(self, flight: Flight) -> None:
        if "shown" in flight.notes and flight.left_open:
            flight.call._in_flight = snapshots(flight.outputs)

    def ended(self, flight: Flight) -> None:
        if "shown" in flight.notes:
            flight.call.after = snapshots(flight.outputs)

    def finish(self) -> None:
        """Look at what the program has made of its last message."""
        last, self.last = self.last, None
        if last:
            last[0]._buffers_later = _buffers(last[1], self.mentioned, None)


def _program(frame: FrameType | None) -> list[FrameType]:
    """The frames of the user's code and of the kit's algorithms, outermost first."""
    frames = []
    while frame is not None:
        textbook = str(frame.f_globals.get("__name__")).startswith("rankbook.algorithms")
        if textbook or stacks.owner(frame.f_code.co_filename) == "user":
            frames.append(frame)
        frame = frame.f_back
    return frames[::-1]


def _buffers(
    frames: list[FrameType], mentioned: Iterable[str], message: torch.Tensor | None
) -> dict[str, Buffer]:
    """A message is often a copy or a temporary, so any tensor in view may be the buffer."""
    named: dict[str, Any] = {}
    for frame in frames:
        scope = frame.f_globals
        named |= {name: scope[name] for name in mentioned if name in scope and name not in named}
        if frame.f_locals is not scope:
            named |= frame.f_locals
    found: dict[str, Buffer] = {}
    with tensors.unobserved():
        for name, value in named.items():
            parts = value if type(value) in (list, tuple) else [value]
            if 0 < len(parts) <= MAX_PARTS and all(map(_is_plain, parts)):
                found[name] = _sample(parts, message)
            if len(found) == MAX_BUFFERS:
                break
    return found


def _is_plain(value: Any) -> bool:
    return (
        isinstance(value, torch.Tensor)
        and not torch.nn.parameter.is_lazy(value)
        and tensors.has_storage(value)
        and not (value.is_quantized or value.is_nested)
    )


def _sample(parts: list[torch.Tensor], message: torch.Tensor | None) -> Buffer:
    size = sum(part.numel() for part in parts)
    count = size if size <= MAX_WHOLE else SAMPLES
    positions = [n * size // count for n in range(count)]
    start = message.data_ptr() if message is not None and _is_plain(message) else 0
    carried = range(start, start + message.nbytes if message is not None and start else 0)
    values, in_message, offset = [], [], 0
    for part in parts:
        own = [at - offset for at in positions if 0 <= at - offset < part.numel()]
        offset += part.numel()
        if own:
            rows = torch.atleast_1d(part)
            index = np.unravel_index(own, tuple(rows.shape))
            values += snapshots([rows[tuple(axis.tolist() for axis in index)]])[0].values.tolist()
            strides = np.array(rows.stride()) * rows.element_size()
            in_message += [rows.data_ptr() + at in carried for at in (strides @ index).tolist()]
    first = parts[0]
    label = tensor_label(dtype_name(first), first.shape if len(parts) == 1 else [size])
    return Buffer(label, size, sum(part.nbytes for part in parts), positions, values, in_message)
