"""The ways to read a tensor that pass no dispatch mode, and so would see unwritten memory."""

from collections.abc import Callable
from typing import Any

import torch

from rankbook._core.text import tensor_label
from rankbook._rank.compat import tensors
from rankbook._rank.compat.patches import patch
from rankbook._rank.compat.shape_only import placeholders, storage
from rankbook._rank.snapshots import dtype_name


def install(read: Callable[[object], None]) -> None:
    """`read` is told of a value that follows from placeholders."""
    describe: Callable[..., str] = torch.Tensor.__repr__

    def reading(plain: Callable[..., Any]) -> Callable[..., Any]:
        def method(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            if hasattr(tensor, "trigger_wait"):
                tensor = tensor.trigger_wait()
            known = storage.is_known(tensor)
            if not known or storage.is_guessed(tensor):
                read(1.0 if tensor.is_floating_point() else 1)
            if not known:
                with tensors.unobserved():
                    tensor = placeholders.filled(tensor, tuple(tensor.shape))
                    # Code may write to an array.
                    tensor = tensor.clone() if tensor.nbytes <= storage.INTEGERS else tensor
                    return plain(tensor, *args, **kwargs)
            return plain(tensor, *args, **kwargs)

        return method

    def shown(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> str:
        if storage.is_known(tensor) and not storage.is_guessed(tensor):
            return describe(tensor, *args, **kwargs)
        return f"tensor(?, {tensor_label(dtype_name(tensor), tensor.shape)})"

    for name in ("tolist", "numpy"):
        patch("torch.Tensor", name, reading(getattr(torch.Tensor, name)))
    patch("torch.Tensor", "__repr__", shown)
