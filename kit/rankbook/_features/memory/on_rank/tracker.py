"""Counts the bytes of live tensors. torch keeps no such counter for the CPU."""

import contextlib
import gc
import sys
import weakref
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from rankbook._core.records import LiveTensor
from rankbook._core.text import tensor_label
from rankbook._rank import stacks
from rankbook._rank.compat import tensors
from rankbook._rank.compat.patches import patched
from rankbook._rank.snapshots import dtype_name


@dataclass(slots=True)
class _Block:
    storage: "weakref.ref[torch.UntypedStorage]"
    nbytes: int
    description: str
    place: tuple[str, int]


class Tracker:
    def __init__(self, device: torch.device) -> None:
        self.device = device.type
        self.blocks: dict[int, _Block] = {}
        self.allocated = self.peak = 0

    def find_live(self) -> None:
        """The mode only sees new tensors."""
        with tensors.plain_functions():
            for value in gc.get_objects():
                if issubclass(type(value), torch.Tensor):
                    self._add(value, False)
                    if value.is_leaf and value.grad is not None:
                        self._add(value.grad, False)

    @contextlib.contextmanager
    def tracking(self) -> Iterator[None]:
        from rankbook._rank.compat.modes import ResultMode

        resize = torch.UntypedStorage.resize_

        def resized(storage: torch.UntypedStorage, size: int) -> Any:
            """FSDP frees and refills its parameters this way, which no operator shows."""
            result = resize(storage, size)
            if block := self.blocks.get(id(storage)):
                self._resize(block, size)
            return result

        self.find_live()
        with patched("torch.UntypedStorage", "resize_", resized):
            try:
                with ResultMode(self._observe):
                    yield
            finally:
                self.blocks = {}

    def _observe(self, result: Any) -> None:
        with tensors.plain_functions():
            for leaf in (result,) if isinstance(result, torch.Tensor) else tensors.leaves(result):
                if isinstance(leaf, torch.Tensor):
                    self._add(leaf, True)

    def _add(self, tensor: torch.Tensor, new: bool) -> None:
        # A lazy parameter, a nested tensor and the like refuse to tell their shape or storage.
        with contextlib.suppress(RuntimeError, ValueError):
            self._count(tensor, new)

    def _count(self, tensor: torch.Tensor, new: bool) -> None:
        if not tensors.has_storage(tensor) or tensor.device.type != self.device:
            return
        storage = tensor.untyped_storage()
        key = id(storage)
        if (block := self.blocks.get(key)) is None:
            # A storage's Python object lives exactly as long as its memory.
            reference = weakref.ref(storage, lambda _: self._free(key))
            place = stacks.place(sys._getframe()) if new else ("", 0)
            label = tensor_label(dtype_name(tensor), tensor.shape)
            block = self.blocks[key] = _Block(reference, 0, label, place)
        self._resize(block, storage.nbytes())

    def _free(self, key: int) -> None:
        if block := self.blocks.pop(key, None):
            self._resize(block, 0)

    def _resize(self, block: _Block, nbytes: int) -> None:
        self.allocated += nbytes - block.nbytes
        block.nbytes = nbytes
        self.peak = max(self.peak, self.allocated)

    def largest(self, namespace: dict[str, Any], count: int = 8) -> list[LiveTensor]:
        names: dict[int, str] = {}
        with tensors.plain_functions():
            # A plain variable wins over a container of the same tensor, and an older name over
            # a newer, such as a loop's.
            newest_first = reversed(list(namespace.items()))
            for name, value in sorted(newest_first, key=lambda entry: torch.is_tensor(entry[1])):
                for held in () if name.startswith("_") else _held(value):
                    tensor = tensors.local_part(held)
                    if tensors.has_storage(tensor):
                        names[id(tensor.untyped_storage())] = name
        grouped: dict[tuple[str, tuple[str, int]], list[_Block]] = defaultdict(list)
        for key, block in self.blocks.copy().items():
            name = names.get(key, "")
            grouped[name, ("", 0) if name else block.place].append(block)
        rows = []
        for (name, _), blocks in grouped.items():
            top = max(blocks, key=lambda block: block.nbytes)
            if total := sum(block.nbytes for block in blocks):
                rows.append(LiveTensor(name, total, len(blocks), top.description, *top.place))
        rows.sort(key=lambda row: -row.nbytes)
        return [row for row in rows[:count] if row.nbytes >= rows[0].nbytes / 1000]


def _held(value: Any, depth: int = 3) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, torch.nn.Module):
        yield from (*value.parameters(), *value.buffers())
        yield from (p.grad for p in value.parameters() if p.grad is not None)
    elif isinstance(value, torch.optim.Optimizer):
        yield from _held(getattr(value, "optim", value).state)
    elif depth and isinstance(value, dict | list | tuple):
        for item in list(value.values() if isinstance(value, dict) else value)[:10_000]:
            yield from _held(item, depth - 1)
