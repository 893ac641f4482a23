"""What a program finds around it in a plan: torchrun's variables, a group, and no checkpoints."""

import functools
import importlib
import importlib.util
import inspect
import os
import sys
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from rankbook._features.plan.job import PlanJob
from rankbook._rank.compat import functions
from rankbook._rank.compat.patches import patch
from rankbook._rank.compat.shape_only import kernels

CHECKPOINT = "a checkpoint"
_init, _plain_export = dist.init_process_group, torch.export.export
_plain_backend = dist.get_backend


class Hooks:
    """The server patches once, before libraries bind the names. Each rank then fills these in."""

    stop: Callable[[str], NoReturn]
    note: Callable[[str], None]


def install() -> None:
    importlib.import_module("torch.distributed.checkpoint")
    kernels.use_fake_backend()
    kernels.follow_gpus()
    for owner in ("torch.distributed", "torch.distributed.distributed_c10d"):
        patch(owner, "init_process_group", _adopt)
        patch(owner, "destroy_process_group", lambda *_, **__: None)
    patch("torch", "compile", lambda model=None, **_: (lambda f: f) if model is None else model)
    patch("torch.distributed", "get_backend", _get_backend)
    patch("torch.export", "export", _export)
    patch("torch.multiprocessing", "spawn", _spawn)
    for owner in ("torch", "torch.distributed.checkpoint"):
        patch(owner, "load", _load)
        patch(owner, "save", _save)
    patch("torch.distributed.checkpoint", "async_save", _save_later)
    if importlib.util.find_spec("safetensors"):
        patch("safetensors", "safe_open", _load)
        patch("safetensors.torch", "safe_open", _load)
        patch("safetensors.torch", "save_file", _save)


def enter(job: PlanJob, rank: int) -> dict[str, Any]:
    """Become `rank`. Returns the names that a cell starts with."""
    machine, local_rank = divmod(rank, job.per_machine)
    numbers = {"RANK": rank, "WORLD_SIZE": job.world_size, "GROUP_RANK": machine}
    numbers |= {"LOCAL_RANK": local_rank, "LOCAL_WORLD_SIZE": min(job.per_machine, job.world_size)}
    os.environ.update({name: str(number) for name, number in numbers.items()})
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="29500", TORCHELASTIC_RUN_ID="plan")
    _init("fake", store=dist.HashStore(), rank=rank, world_size=job.world_size)
    torch.manual_seed(rank)
    names = {"torch": torch, "dist": dist, "device": torch.device("cpu")}
    return names | {"rank": rank, "local_rank": local_rank, "world_size": job.world_size}


@functools.wraps(_init)
def _adopt(*args: Any, **kwargs: Any) -> None:
    asked = inspect.signature(_init).bind(*args, **kwargs).arguments.get("world_size")
    if asked not in (-1, None, size := dist.get_world_size()):
        raise RuntimeError(
            f"The code asks for {asked} ranks, but this plan is for {size:,}. "
            'Take the number from os.environ["WORLD_SIZE"], or name the worker: script.py:worker.'
        )


def _get_backend(group: dist.ProcessGroup | None = None) -> str:
    """torch 2.16's stages refuse to exchange shapes on a fake group, but a plan carries them."""
    voting = sys._getframe(1).f_code.co_name in functions.STAGE_VOTE
    return dist.Backend.GLOO if voting else _plain_backend(group)


def _export(module: torch.nn.Module, args: tuple[Any, ...], *rest: Any, **options: Any) -> Any:
    """In a plan, torch fails to trace from an example that is a view, as a microbatch often is."""
    whole = tuple(each.clone() if torch.is_tensor(each) else each for each in args)
    return _plain_export(module, whole, *rest, **options)


def _spawn(fn: Callable[..., Any], args: tuple[Any, ...] = (), *_: Any, **__: Any) -> None:
    fn(dist.get_rank(), *args)


def _load(*_: Any, **__: Any) -> NoReturn:
    Hooks.stop(CHECKPOINT)


def _save(*_: Any, **__: Any) -> None:
    Hooks.note("No checkpoint was written, since a plan has no values to save.")


def _save_later(*_: Any, **__: Any) -> Future[None]:
    done: Future[None] = Future()
    done.set_result(_save())  # type: ignore[func-returns-value]
    return done
