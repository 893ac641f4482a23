"""Checksums by which the ranks' copies of parameters are compared."""

import torch

from rankbook._rank.compat import tensors

# Elements of each parameter that go into its checksum, evenly spaced.
SAMPLED = 1 << 14
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
Parameters = dict[str, torch.Tensor]


def read(parameters: Parameters) -> dict[str, int]:
    return {name: int(total) for name, total in queue(parameters).items()}


def queue(parameters: Parameters) -> Parameters:
    """Sums of bit patterns: exact in any order of addition. None waits for a device."""
    sums = {}
    with tensors.unobserved():
        for name, parameter in parameters.items():
            values = torch.view_as_real(parameter) if parameter.is_complex() else parameter
            # An odd stride does not fall into step with the rows.
            values = values.detach().reshape(-1)[:: values.numel() // SAMPLED | 1]
            sums[name] = values.view(_INTEGERS[values.element_size()]).sum()
    return sums
