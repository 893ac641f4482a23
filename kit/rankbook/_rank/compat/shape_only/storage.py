"""What a tensor in a plan holds: real values, guessed ones, or none.

These are attributes of its storage, whose Python object lives as long as its memory does.
"""

import mmap
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from rankbook._rank.compat import tensors
from rankbook._rank.compat.patches import patch

# The bytes up to which a result is computed: in floating point, in other types, and a shuffle.
FLOATS, INTEGERS, SHUFFLE = 1 << 18, 1 << 24, 1 << 29
# Linux's MAP_NORESERVE, without which it refuses more addresses than the machine has memory.
_FLAGS = mmap.MAP_PRIVATE | (0x4000 if sys.platform == "linux" else 0)


class Shape(NamedTuple):
    size: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        last = sum((n - 1) * step for n, step in zip(self.size, self.stride, strict=True))
        return (last + 1) * self.dtype.itemsize if all(self.size) else 0


class Placeholder(NamedTuple):
    """What each element of a shape-only tensor is taken to be. A fraction is a share of ones."""

    value: float
    # It is a test of real data, whose elements would differ.
    mixed: bool = False


def is_known(tensor: torch.Tensor) -> bool:
    """Whether it holds values, which may be guessed."""
    return not any(hasattr(storage, "shape_only") for storage in storages(tensor))


def is_guessed(tensor: torch.Tensor) -> bool:
    return any(hasattr(storage, "guessed") for storage in storages(tensor))


def forget(tensor: torch.Tensor, placeholder: Placeholder | None = None) -> None:
    """From now on its values, and those of its views, mean nothing."""
    for storage in storages(tensor):
        storage.shape_only = placeholder


def guess(tensor: torch.Tensor) -> torch.Tensor:
    """Its values follow from placeholders. They are computed with, and a read of them is noted."""
    for storage in storages(tensor):
        storage.guessed = True
    return tensor


def storages(tensor: torch.Tensor) -> list[Any]:
    with torch._C.DisableTorchFunction():
        if type(tensor) is torch.Tensor:
            return [tensor.untyped_storage()] if tensors.has_storage(tensor) else []
        return [p.untyped_storage() for p in tensors.plain_parts(tensor) if tensors.has_storage(p)]


def watch_sizes() -> None:
    """FSDP frees and refills a storage by resizing it, which mapped addresses only pretend."""
    resize, nbytes = torch.UntypedStorage.resize_, torch.UntypedStorage.nbytes

    def resized(storage: Any, size: int) -> Any:
        if not hasattr(storage, "pretends") or size > nbytes(storage):
            return resize(storage, size)
        storage.pretends = size
        return storage

    def measured(storage: Any) -> int:
        return int(storage.pretends if hasattr(storage, "pretends") else nbytes(storage))

    for name, method in (("resize_", resized), ("nbytes", measured), ("size", measured)):
        patch("torch.UntypedStorage", name, method)


def allocate(shape: Shape) -> torch.Tensor:
    if (nbytes := shape.nbytes) <= mmap.PAGESIZE:
        made = torch.empty_strided(shape.size, shape.stride, dtype=shape.dtype, device="cpu")
        storage: Any = made.untyped_storage()
    else:
        addresses = mmap.mmap(-1, nbytes, _FLAGS)
        storage = torch.frombuffer(addresses, dtype=torch.uint8).untyped_storage()
        storage.pretends = nbytes
        made = torch.empty(0, dtype=shape.dtype, device="cpu")
        made.set_(storage, 0, shape.size, shape.stride)
    storage.shape_only = None
    return made


def leaves(tree: Any) -> Iterator[Any]:
    if type(tree) in (list, tuple):
        for item in tree:
            if type(item) in (list, tuple):
                yield from leaves(item)
            else:
                yield item
    else:
        yield tree


def mapped(function: Callable[[Any], Any], tree: Any) -> Any:
    if type(tree) in (list, tuple):
        return type(tree)(mapped(function, item) for item in tree)
    return function(tree)


def shape_of(tensor: torch.Tensor) -> Shape:
    return Shape(tuple(tensor.shape), tensor.stride(), tensor.dtype)
