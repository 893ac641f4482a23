"""What the functions of `torch.cuda` and `torch.accelerator` do where the CPU stands in."""

import collections
import contextlib
import time
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import psutil
import torch

_MEMORY = "memory_allocated max_memory_allocated memory_reserved max_memory_reserved"
_RESETS = "empty_cache reset_peak_memory_stats reset_accumulated_memory_stats"
# These work without a GPU, so a program that calls them has not asked for one.
QUESTIONS = {
    *f"{_MEMORY} {_RESETS} is_available device_count is_bf16_supported memory_stats".split(),
    *["current_accelerator", "is_nccl_available", "stream", "device", "device_index", "version"],
}
_CAPABILITY, _NCCL = (9, 0), (2, 27, 5)


class Gauges:
    """What can be measured. The device has the machine's memory, of which no use is counted."""

    name = "CPU"

    def used(self) -> float:
        return 0

    def total(self) -> float:
        return psutil.virtual_memory().total

    def now(self) -> float:
        return time.perf_counter()


def answers(local_rank: int, count: int, readings: Gauges) -> dict[Any, Callable[..., Any]]:
    """By the module and the name of the function that each replaces."""

    class Queue:
        """A stream or an event. Nothing is ever queued, so nothing is waited for."""

        def __init__(self, *_: Any, **__: Any) -> None:
            self.time = readings.now()

        def wait(self, *_: Any) -> None:
            pass

        record = __init__
        synchronize = wait_stream = wait_event = __exit__ = wait

        def __enter__(self) -> "Queue":
            return self

        def record_event(self, event: "Queue | None" = None) -> "Queue":
            (event := event or Queue()).record()
            return event

        def query(self) -> bool:
            return True

        def elapsed_time(self, end: "Queue") -> float:
            return (end.time - self.time) * 1000

    major, minor = _CAPABILITY
    properties = SimpleNamespace(name=readings.name, major=major, minor=minor)
    vars(properties).update(total_memory=readings.total(), multi_processor_count=1)
    shared: dict[str, object] = {
        **dict.fromkeys(f"synchronize set_stream {_RESETS}".split()),
        **dict.fromkeys(_MEMORY.split(), readings.used()),
        "memory_stats": collections.defaultdict(readings.used),
        "is_available": True,
        "device_count": count,
        "current_stream": Queue(),
    }
    cuda = shared | {
        **dict.fromkeys(("stream", "device"), contextlib.nullcontext()),
        **dict.fromkeys(("set_device", "init", "set_per_process_memory_fraction")),
        **dict.fromkeys(("reset_max_memory_allocated", "ipc_collect")),
        "default_stream": shared["current_stream"],
        "current_device": local_rank,
        "is_bf16_supported": True,
        "is_current_stream_capturing": False,
        "get_device_name": readings.name,
        "get_device_capability": _CAPABILITY,
        "get_device_properties": properties,
        "mem_get_info": (readings.total(), readings.total()),
        "memory_summary": "",
    }
    accelerator = shared | {
        **dict.fromkeys(("set_device_index", "set_device_idx")),
        **dict.fromkeys(("current_device_index", "current_device_idx"), local_rank),
        "device_index": contextlib.nullcontext(),
        "current_accelerator": torch.device("cuda"),
    }
    nvtx = {**dict.fromkeys(("range_push", "range_pop", "mark")), "range": _Range()}
    owners = {"cuda": cuda, "accelerator": accelerator, "cuda.nvtx": nvtx}
    owners["distributed"] = {"is_nccl_available": True}
    owners["cuda.nccl"] = {"version": _NCCL}
    constant = {
        (f"torch.{owner}", name): _giving(value)
        for owner, values in owners.items()
        for name, value in values.items()
    }
    return constant | {
        ("torch.cuda", "Stream"): Queue,
        ("torch.cuda", "Event"): Queue,
        # The CPU's generator is the one that draws.
        ("torch.cuda", "get_rng_state"): lambda *_, **__: torch.get_rng_state(),
        ("torch.cuda", "set_rng_state"): lambda new_state, *_, **__: torch.set_rng_state(new_state),
    }


class _Range(contextlib.nullcontext[None], contextlib.ContextDecorator):
    pass


def _giving(value: object) -> Callable[..., Any]:
    return lambda *_, **__: value
