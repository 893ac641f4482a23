"""Checks and times one op of the table at one size. Every rank makes the same calls."""

import contextlib
import math
import signal
import textwrap
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist

from rankbook._core.ops import OPS
from rankbook._rank.compat.direct import straight_to_backend
from rankbook._rank.memory.sampler import free
from rankbook._rank.op_check import count_wrong

# A sample is a burst of calls that lasts about this long, so that the ranks' uneven starts and the
# device's synchronisation count for little.
SAMPLE_SECONDS = 0.01
MAX_BURST = 200

Burst = Callable[[int], None]


def free_memory(namespace: dict[str, Any], device_name: str) -> int | None:
    return free(torch.device(device_name))


def measure(
    namespace: dict[str, Any],
    devices: list[str],
    watching: bool,
    name: str,
    using: str | None,
    dtype: str,
    count: int,
    warmup: int,
    repeats: int,
) -> tuple[list[float], int]:
    """Seconds per call in each sample, and the number of wrong elements in one call's result."""
    op, rank, ranks = OPS[name].along(0), dist.get_rank(), len(devices)
    device = torch.device(devices[rank])
    scope: dict[str, Any] = {}
    if using:
        finish = "y = y if torch.is_tensor(y) else x"
        op = replace(op, prepare="", call="y = function(x)", finish=finish, result="y")
        scope["function"] = eval(using, namespace)
    # A rank that stopped by itself would leave its peers in a call that nobody watches.
    handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        wrong = count_wrong(op, scope, getattr(torch, dtype), count, device)
        call = replace(op, prepare="", finish="").code(ranks)
        exec(f"def burst(n):\n for _ in range(n):\n{textwrap.indent(call, '  ')}", scope)
        burst = scope["burst"]
        if watching and op.has_data and not using:
            burst = _past_the_hook(burst, device)
        return _time(burst, device, warmup, repeats), wrong
    finally:
        signal.signal(signal.SIGINT, handler)
        # `burst` and its globals refer to each other, which would keep the tensors.
        scope.clear()


def _past_the_hook(burst: Burst, device: torch.device) -> Burst:
    """Even with nothing to record, the hook would add a tenth or more to a small call."""

    def direct(calls: int) -> None:
        with straight_to_backend(device):
            burst(calls)

    # A function may want more of a group than its backend has. Then the hook stays.
    with contextlib.suppress(AttributeError, TypeError, ValueError):
        direct(1)
        return direct
    return burst


def _time(burst: Burst, device: torch.device, warmup: int, repeats: int) -> list[float]:
    synchronize = torch.get_device_module(device.type).synchronize

    def sample(calls: int) -> float:
        dist.barrier()
        synchronize(device)
        began = time.perf_counter()
        burst(calls)
        synchronize(device)
        return (time.perf_counter() - began) / calls

    quickest = torch.tensor(min(sample(1) for _ in range(warmup)), device=device)
    dist.all_reduce(quickest, op=dist.ReduceOp.MAX)
    calls = min(math.ceil(SAMPLE_SECONDS / quickest.item()), MAX_BURST)
    return [sample(calls) for _ in range(repeats)]
