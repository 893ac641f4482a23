"""One parameter or buffer, whether it is a plain tensor, a DTensor or a part of FSDP1's."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from rankbook._features.audit.on_rank import reading
from rankbook._features.audit.records import Axes, LocalTensor, Sketch
from rankbook._rank.compat import tensors
from rankbook._rank.compat.models import fsdp1


@dataclass(eq=False)
class Tracked:
    local_tensor: LocalTensor
    holder: Any
    # For a buffer, which its module may replace: the module holds it under this name.
    attribute: str = ""
    # An operator of the user's met it outside any module, so it may be no weight at all.
    loose: bool = False
    had_gradient: bool = False
    # By view, as it stood after the last step.
    last: dict[int, Sketch] = field(default_factory=dict)
    mark: bytes = b""

    @property
    def original(self) -> fsdp1.Original | None:
        return self.holder if isinstance(self.holder, fsdp1.Original) else None

    @property
    def held(self) -> Any:
        """The tensor that has its gradient, and that an optimizer holds."""
        if self.original:
            return self.original.held
        return getattr(self.holder, self.attribute, None) if self.attribute else self.holder

    def values(self, whole: bool = False) -> torch.Tensor | None:
        """With `whole` it is gathered, which only the reference run may do."""
        if self.original:
            return self._shaped(self.original, self.original.values(), whole)
        return reading.readable(self.held, whole)

    def part_of(self, like_held: Any, whole: bool = False) -> torch.Tensor | None:
        """Its values in a gradient or an optimizer's state."""
        if not (original := self.original):
            return reading.readable(like_held, whole)
        if like_held is None:
            own = original.values().new_zeros(len(original.span))
        else:
            own = original.within(like_held.detach())
        return self._shaped(original, own, whole) if len(own) == len(original.span) else None

    def _shaped(self, original: fsdp1.Original, own: torch.Tensor, whole: bool) -> torch.Tensor:
        size, span = int(np.prod(original.shape)), original.span
        if whole and original.group:
            own, part = own.new_zeros(size), own
            own[span.start : span.stop] = part
            dist.all_reduce(own, group=original.group)
        return own.view(original.shape) if len(own) == size else own

    def placement(self) -> tuple[tuple[int, ...], Axes] | None:
        """For a shard that a library made: the shape of the whole, and where the shard lies."""
        if original := self.original:
            span, size = original.span, np.prod(original.shape)
            return original.shape, (np.arange(span.start, span.stop),) * bool(len(span) < size)
        if reading.is_dtensor(self.held):
            return tuple(self.held.shape), reading.shard_axes(self.held)
        return None

    def write(self, local: torch.Tensor, whole: torch.Tensor) -> None:
        """Fill this process's part of it, or of its state."""
        axes = placement[1] if (placement := self.placement()) else ()
        with tensors.unobserved():
            local.data.copy_(reading.part(whole, axes).view_as(local))
