"""Lets code that was written for GPUs run in a plan: every device is the CPU."""

import contextlib
import functools
import inspect
import pkgutil
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from rankbook._features.plan.on_rank.values import UNKNOWN
from rankbook._rank import events, stacks
from rankbook._rank.compat import shape_only
from rankbook._rank.compat.patches import patch

_CPU = torch.device("cpu")
_TYPES = ("cuda", "xpu", "npu", "mps")


def on_cpu(device: Any) -> Any:
    named = isinstance(device, str | torch.device) and str(device).partition(":")[0] in _TYPES
    return _CPU if named or type(device) is int else device


class OnCpu(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name in ("cuda", "xpu", "pin_memory"):
            return args[0].to(_CPU)
        if name in ("to", shape_only.PARSE_TO):
            first = int(name == "to")
            args = (*args[:first], *map(on_cpu, args[first : first + 1]), *args[first + 1 :])
        if "device" in kwargs:
            kwargs["device"] = on_cpu(kwargs["device"])
        if "pin_memory" in kwargs:
            kwargs["pin_memory"] = False
        return func(*args, **kwargs)


class _Queue:
    """A stream or an event. Nothing is ever queued, so nothing is waited for."""

    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    record = synchronize = wait = wait_stream = wait_event = __enter__ = __exit__ = __init__

    def record_event(self, *_: Any) -> "_Queue":
        return self

    def query(self) -> bool:
        return True

    def elapsed_time(self, _: Any) -> float:
        return UNKNOWN


class _Properties:
    name, major, minor, total_memory = "planned device", 9, 0, UNKNOWN


def install(local_rank: int, per_machine: int) -> None:
    shared = {
        **dict.fromkeys(("synchronize", "empty_cache", "reset_peak_memory_stats")),
        **dict.fromkeys(("memory_allocated", "max_memory_allocated"), UNKNOWN),
        **dict.fromkeys(("memory_reserved", "max_memory_reserved"), UNKNOWN),
        "is_available": True,
        "device_count": per_machine,
        "current_stream": _Queue(),
    }
    cuda = {
        **dict.fromkeys(("stream", "device"), contextlib.nullcontext()),
        **dict.fromkeys(("Stream", "Event"), _Queue()),
        "set_device": None,
        "current_device": local_rank,
        "is_bf16_supported": True,
        "get_device_name": _Properties.name,
        "get_device_capability": (_Properties.major, _Properties.minor),
        "get_device_properties": _Properties,
        "mem_get_info": (UNKNOWN, UNKNOWN),
    }
    accelerator = {
        "set_device_index": None,
        "current_device_index": local_rank,
        "current_accelerator": torch.device("cuda"),
    }
    for owner, answers in (("cuda", shared | cuda), ("accelerator", shared | accelerator)):
        module = getattr(torch, owner)
        for name in answers.keys() & vars(module).keys():
            patch(f"torch.{owner}", name, _for_user(getattr(module, name), answers[name]))
    for name in ("range_push", "range_pop", "mark"):
        patch("torch.cuda.nvtx", name, lambda *_: None)
    _rewrite("torch.distributed.fsdp.FullyShardedDataParallel", device_id=lambda _: _CPU)
    patch("torch.Tensor", "record_stream", lambda *_: None)
    _rewrite("torch.autocast", device_type=lambda kind: str(on_cpu(kind)))
    _rewrite("torch.amp.GradScaler", enabled=lambda _: False)
    _rewrite(
        "torch.distributed.device_mesh.DeviceMesh",
        device_type=lambda kind: str(on_cpu(kind)),
    )
    events.ddp_init.subscribe(_without_device_ids)
    _rewrite(shape_only.DEVICE_CONTEXT, device=on_cpu)
    _rewrite("torch.distributed.pipelining.PipelineStage", device=on_cpu)
    # A batch is made in the plan's own process, where it takes no memory.
    _rewrite(
        "torch.utils.data.DataLoader",
        **dict.fromkeys(("num_workers", "timeout"), lambda _: 0),
        **dict.fromkeys(("pin_memory", "persistent_workers"), lambda _: False),
        **dict.fromkeys(("prefetch_factor", "multiprocessing_context"), lambda _: None),
    )
    events.backward.subscribe(_still_on_cpu)


def _without_device_ids(args: list[Any], kwargs: dict[str, Any]) -> None:
    """DDP takes `device_ids` and `output_device` after the module."""
    args[2:4] = [None] * len(args[2:4])
    kwargs.pop("device_ids", None)
    kwargs.pop("output_device", None)


def _still_on_cpu(*_: Any) -> events.OnReturn:
    """torch leaves a mode while that handles `backward()`, in which hooks and layers may run."""
    stack = contextlib.ExitStack()
    stack.enter_context(OnCpu())
    return lambda _: stack.close()


def _for_user(plain: Any, answer: object) -> Any:
    """torch and other libraries must still find that there is no device."""
    if isinstance(plain, type):

        def make(cls: type, *args: Any, **kwargs: Any) -> Any:
            return answer if _user_calls() else plain(*args, **kwargs)

        return type(plain.__name__, (plain,), {"__new__": make})

    @functools.wraps(plain)
    def answering(*args: Any, **kwargs: Any) -> Any:
        return answer if _user_calls() else plain(*args, **kwargs)

    return answering


def _user_calls() -> bool:
    return stacks.owner(sys._getframe(2).f_code.co_filename) == "user"


def _rewrite(owner: str, **changes: Callable[[Any], Any]) -> None:
    """Change the arguments with which a class is made."""
    construct = pkgutil.resolve_name(owner).__init__
    signature = inspect.signature(construct)

    @functools.wraps(construct)
    def rewriting(*args: Any, **kwargs: Any) -> None:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        for name, change in changes.items():
            bound.arguments[name] = change(bound.arguments[name])
        construct(*bound.args, **bound.kwargs)

    patch(owner, "__init__", rewriting)
