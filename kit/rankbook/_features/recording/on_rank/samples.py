"""A cell's memory samples, fewer and cheaper, for a job that may run for weeks."""

import torch

from rankbook._core.records import Call
from rankbook._rank.memory.sampler import Sampler, count_parameters


class Samples(Sampler):
    budget, most = 0.002, 400

    def __init__(self, device: torch.device) -> None:
        super().__init__(device, None)
        count_parameters()

    def at(self, call: Call) -> "Samples":
        """Returns the sampler to go on with: a new one at the first call on an accelerator."""
        if self.module is None and call.device != "cpu":
            return Samples(torch.device(call.device)).at(call)
        self.visit(call)
        return self
