"""Runs a script on a rank as torchrun would, on the group that the lab already has."""

import contextlib
import functools
import inspect
import multiprocessing.process
import os
import re
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch.distributed as dist
import torch.multiprocessing

from rankbook._core.protocol import Cell, Script
from rankbook._rank import stacks
from rankbook._rank.agent import Agent
from rankbook._rank.compat import world
from rankbook._rank.compat.patches import patch, patched
from rankbook._rank.debug import caught, main_module
from rankbook._rank.debug.without_gpus import without_gpus
from rankbook._rank.imitation import Imitation, is_gpu_backend

_RENDEZVOUS = ("MASTER_ADDR", "MASTER_PORT", "RANK", "LOCAL_RANK", "WORLD_SIZE")
_init, _destroy = dist.init_process_group, dist.destroy_process_group
_run: "_Run | None" = None


def execute(agent: Agent, cell: Cell) -> None:
    """The script's globals become the rank's variables afterwards, also when it fails."""
    assert cell.script
    reruns, folder = agent.reruns, cell.script.root(cell.file)
    reruns.changes.undo()
    loaded = set(sys.modules)
    try:
        with agent.modules.afresh(folder, agent.namespace), reruns.changes.noted():
            _execute(agent, cell, cell.script)
    except Exception as error:
        if reruns.may_explain(error, (cell.code, cell.script, agent.modules.stamps(folder))):
            error.add_note(
                "A library may have kept state from an earlier script. To rule that out, run it on "
                f"restarted ranks:\n  %pxrun --fresh {cell.script}"
            )
        raise
    else:
        agent.modules.note()
        reruns.passed.append((cell.code, cell.script, agent.modules.stamps(folder)))
    finally:
        reruns.count += 1
        reruns.imported |= sys.modules.keys() - loaded


def _execute(agent: Agent, cell: Cell, script: Script) -> None:
    names = agent.names
    module = main_module.create(cell.file, script)
    try:
        with (
            without_gpus(agent, cell.file, script) as imitation,
            _Run(cell, script, agent.frames.note_main, imitation).surroundings(module),
        ):
            main_module.import_package(module)
            exec(caught.compiled(cell.code, cell.file), vars(module))
            if script.call:
                # The rank's own names win, except that a script may have a `device` of its own.
                numbers = {name: names[name] for name in ("rank", "local_rank", "world_size")}
                eval(script.call, names | vars(module) | numbers)
    except SystemExit as stop:
        if stop.code not in (None, 0):
            raise
    finally:
        agent.reruns.share(vars(module))


class _Run:
    def __init__(
        self, cell: Cell, script: Script, on_init: Callable[[], None], imitation: Imitation | None
    ) -> None:
        self.cell, self.script, self.on_init, self.imitation = cell, script, on_init, imitation
        self.groups = world.registered()
        self.adopted = False

    @contextlib.contextmanager
    def surroundings(self, module: types.ModuleType) -> Iterator[None]:
        global _run  # noqa: PLW0603
        # Never put back: modules that the script imports keep these, and work without a script.
        for owner in ("torch.distributed", "torch.distributed.distributed_c10d"):
            patch(owner, "init_process_group", _adopt)
            patch(owner, "destroy_process_group", _release)
        process: Any = multiprocessing.process.BaseProcess
        start = process.start

        def guarded_start(child: Any) -> None:
            self.check_child(child, sys._getframe(1))
            start(child)

        main, path = sys.modules["__main__"], list(sys.path)
        rendezvous = {name: os.environ[name] for name in _RENDEZVOUS if name in os.environ}
        argv = main_module.enter(module, self.cell.file, self.script)
        _run = self
        try:
            with (
                patched("sys", "argv", argv),
                patched("multiprocessing.process.BaseProcess", "start", guarded_start),
            ):
                yield
        finally:
            _run = None
            sys.modules["__main__"], sys.path[:] = main, path
            os.environ.update(rendezvous)

    def check_child(self, child: Any, caller: types.FrameType) -> None:
        """A process started before the group is joined, by a script that joins one, is a rank."""
        if self.adopted or self.script.call:
            return
        if caller.f_globals is vars(sys.modules[torch.multiprocessing.spawn.__module__]):
            self.refuse(caller.f_locals["fn"], len(caller.f_locals["args"]) + 1)
        by_user = stacks.owner(caller.f_code.co_filename) == "user"
        if by_user and child._target is not None and "init_process_group" in self.cell.code:
            self.refuse(child._target, len(child._args))

    def refuse(self, worker: Any, given: int) -> NoReturn:
        name = getattr(worker, "__name__", "worker")
        parameters = list(inspect.signature(worker).parameters)[:given]
        usual = len(parameters) == 2 and re.search("size|world|procs", parameters[1])
        call = name if usual else f"{name}({', '.join(['rank', *parameters[1:]])})"
        worker = self.script._replace(argv=self.script.argv[:1], call=call)
        raise RuntimeError(
            f"{self.script.argv[0]} starts ranks of its own, but the lab already has them. "
            f"Call its worker on each: {self.script.command} {worker}"
        )

    def adopt(self, backend: Any = None, rank: int = -1, world_size: int = -1, **_: Any) -> None:
        running, size = str(dist.get_backend()), dist.get_world_size()
        asked = str(backend or running).lower()
        if "fake" in re.split("[:,]", asked):
            raise RuntimeError(
                "The script asks for the fake backend, but a lab's ranks are real. For a dry run, "
                f"use `rankbook plan -n 1024 {self.script.argv[0]}` or rankbook.plan."
            )
        if self.imitation and is_gpu_backend(asked) and running not in re.split("[:,]", asked):
            self.imitation.use()
        elif running not in re.split("[:,]", asked):
            raise RuntimeError(
                f"The script asks for {asked}, but this lab runs {running}. "
                f'Start one that does: rankbook.start({size}, backend="{asked.split(":")[-1]}").'
            )
        if world_size not in (-1, None, size):
            raise RuntimeError(
                f"The script asks for {world_size} ranks, but this lab has {size}. "
                f"Start one that fits: rankbook.start({world_size})."
            )
        if rank not in (-1, None, dist.get_rank()):
            raise RuntimeError(f"The script asks to be rank {rank} on rank {dist.get_rank()}.")
        self.adopted = True
        self.on_init()


@functools.wraps(_init)
def _adopt(*args: Any, **kwargs: Any) -> None:
    if _run is None or not dist.is_initialized():
        _init(*args, **kwargs)
    else:
        _run.adopt(**inspect.signature(_init).bind(*args, **kwargs).arguments)


@functools.wraps(_destroy)
def _release(group: Any = None) -> None:
    if _run is None or group not in (None, dist.group.WORLD):
        _destroy(group)
        return
    for made in world.registered():
        if made not in _run.groups:
            _destroy(made)
