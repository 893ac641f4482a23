"""The job that tells a bug report about a rank."""

from typing import Any

import torch.distributed as dist

from rankbook._features.report.environment import Place, look


def place(_: dict[str, Any], devices: tuple[str, ...], thorough: bool) -> Place:
    rank = dist.get_rank()
    return look(devices[rank], thorough and rank == 0)
