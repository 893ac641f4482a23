"""Tells padding from data in a tensor that is gathered."""

import torch

from rankbook._rank.compat import tensors


def is_padded(tensor: torch.Tensor) -> bool:
    """Tensors of uneven lengths are gathered with padding at the end, which may be anything."""
    with tensors.unobserved():
        missing = tensor.isnan().reshape(-1)
        return bool(
            missing[-1] and not missing[0] and missing[int(missing.byte().argmax()) :].all()
        )
