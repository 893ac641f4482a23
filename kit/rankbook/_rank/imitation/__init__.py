"""Lets code that was written for GPUs run on the CPU, in a plan and in a script on a CPU lab.

    with Imitation(local_rank, count, expected=False).installed():
        train()

Code that never names a GPU should run as it would without this. So at first only the calls are
replaced with which a program reaches for one. The first of those brings in the rest, such as a
mode that sees every operator.
"""

import contextlib
import functools
import importlib
import inspect
import re
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from rankbook._core.devices import BACKENDS, DEVICE_TYPES
from rankbook._rank import events, stacks
from rankbook._rank.compat import libraries, tensors
from rankbook._rank.compat.patches import LEGACY_TENSORS, patched, resolve
from rankbook._rank.imitation.answers import QUESTIONS, Gauges, answers
from rankbook._rank.imitation.attention import ATTENTION, attend

CPU = torch.device("cpu")
_TYPES = {*DEVICE_TYPES, "mps"} - {"cpu"}
_GPU_BACKEND = re.compile("|".join(BACKENDS.keys() - {"gloo"}), re.IGNORECASE)
_C10D = ("torch.distributed", "torch.distributed.distributed_c10d")
Change = Callable[[dict[str, Any]], object]
_current: "Imitation | None" = None


class Imitation:
    def __init__(
        self,
        local_rank: int,
        count: int,
        *,
        expected: bool,
        readings: Gauges | None = None,
        on_use: Callable[[], None] = lambda: None,
        package: str = "",
    ) -> None:
        """With `expected`, the code is told from the start that there are `count` GPUs.

        `package` is the folder of an installed package whose code counts as the user's.
        """
        self.answers = answers(local_rank, count, readings or Gauges())
        self.expected, self.on_use, self.package = expected, on_use, package
        self.used = self.complete = False
        self.undo = contextlib.ExitStack()

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        global _current  # noqa: PLW0603
        _current = self
        try:
            with self.undo:
                self._replace_entrances()
                if self.expected:
                    self._replace_the_rest()
                yield
        finally:
            _current = None

    def use(self) -> None:
        """The code has reached for a GPU."""
        if not self.complete and threading.current_thread() is threading.main_thread():
            self._replace_the_rest()
        if not self.used:
            self.used = True
            self.on_use()

    def rewrite(self, owner: str, name: str, change: Change) -> None:
        """Have `change` edit the arguments of each call, which it gets by their names."""
        plain = getattr(resolve(owner, name), name)
        signature = inspect.signature(plain)

        @functools.wraps(plain)
        def rewriting(*args: Any, **kwargs: Any) -> Any:
            if _current is not self or torch.compiler.is_compiling():
                return plain(*args, **kwargs)
            bound = signature.bind(*args, **kwargs)
            bound.apply_defaults()
            change(bound.arguments)
            return plain(*bound.args, **bound.kwargs)

        self.replace(owner, name, rewriting)

    def replace(self, owner: str, name: str, value: Any) -> None:
        self.undo.enter_context(patched(owner, name, value))

    def _answer(self, *, questions: bool) -> None:
        for (owner, name), answer in self.answers.items():
            plain = getattr(resolve(owner, name), name, None)
            if plain and (name in QUESTIONS) == questions:
                self.replace(owner, name, _answering(plain, answer))

    def _replace_entrances(self) -> None:
        self._answer(questions=False)
        self.replace("torch.Tensor", "to", _moving(torch.Tensor.to))
        self.replace("torch.nn.Module", "to", _moving(torch.nn.Module.to))
        for name in ("cuda", "xpu", "pin_memory"):
            self.replace("torch.Tensor", name, _staying)
        self.replace("torch.UntypedStorage", "cuda", _staying)
        self.rewrite("torch.serialization", "default_restore_location", _devices("location"))
        # torch imports its module on first use.
        importlib.import_module(tensors.DEVICE_CONTEXT.rpartition(".")[0])
        self.rewrite(tensors.DEVICE_CONTEXT, "__init__", _devices("device"))
        mesh = "torch.distributed.device_mesh.DeviceMesh"
        self.rewrite(mesh, "__init__", _devices("device_type"))
        for owner in _C10D:
            self.rewrite(owner, "new_group", _on_gloo)
        self.undo.enter_context(events.ddp_init.subscribe(_without_device_ids))

    def _replace_the_rest(self) -> None:
        self.complete = True
        self.undo.enter_context(libraries.hidden_from_compile())
        self._answer(questions=True)
        for module in ("fsdp", "pipelining"):
            importlib.import_module(f"torch.distributed.{module}")
        fsdp = "torch.distributed.fsdp.FullyShardedDataParallel"
        self.rewrite(fsdp, "__init__", lambda given: given.update(device_id=CPU))
        self.rewrite("torch.distributed.pipelining.PipelineStage", "__init__", _devices("device"))
        self.rewrite("torch.autocast", "__init__", _autocast_on_cpu)
        self.rewrite("torch.amp.GradScaler", "__init__", _devices("device"))
        loader = "torch.utils.data.DataLoader"
        self.rewrite(loader, "__init__", lambda given: given.update(pin_memory=False))
        for owner in _C10D:
            self.rewrite(owner, "barrier", lambda given: given.update(device_ids=None))
        self.replace("torch.Tensor", "record_stream", lambda *_: None)
        for name in LEGACY_TENSORS.split():
            self.replace("torch.cuda", name, getattr(torch, name))
        self.replace("torch", "Generator", _making(torch.Generator, _generator))
        for name in ("Stream", "Event"):
            made = self.answers["torch.cuda", name]
            self.replace("torch", name, _answering(getattr(torch, name), made))
        self.replace("threading.Thread", "start", _in_mode(threading.Thread.start))
        self.undo.enter_context(tensors.beneath_other_modes(_OnCpu()))
        self.undo.enter_context(events.backward.subscribe(_still_on_cpu))


def is_gpu_backend(backend: object) -> bool:
    return bool(_GPU_BACKEND.search(str(backend)))


def on_cpu(device: Any) -> Any:
    named = isinstance(device, str | torch.device) and str(device).partition(":")[0] in _TYPES
    if not (_current and (named or (type(device) is int and device >= 0))):
        return device
    _current.use()
    return "cpu" if isinstance(device, str) else CPU


class _OnCpu(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.device:
            # A bare number means a device of the accelerator that torch was built for.
            return func(*["cuda"] * (bool(args) and type(args[0]) is int), *args, **kwargs or {})
        if func is ATTENTION:
            return attend(*args, **kwargs or {})
        if kwargs:
            if "device" in kwargs:
                kwargs["device"] = on_cpu(kwargs["device"])
            if "pin_memory" in kwargs:
                kwargs["pin_memory"] = False
        return func(*args, **kwargs or {})


def _still_on_cpu(*_: Any) -> events.OnReturn:
    """torch leaves a mode while that handles `backward()`, in which hooks and layers may run."""
    stack = contextlib.ExitStack()
    stack.enter_context(_OnCpu())
    return lambda _: stack.close()


def _in_mode(start: Callable[[Any], None]) -> Callable[[Any], None]:
    """A mode holds only on the thread that has entered it."""

    @functools.wraps(start)
    def starting(thread: Any) -> None:
        if stacks.owner(sys._getframe(1).f_code.co_filename) != "kit":
            run = thread.run

            def running() -> None:
                del thread.run
                with _OnCpu():
                    run()

            thread.run = running
        start(thread)

    return starting


def _moving(to: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(to)
    def moving(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            args = (*map(on_cpu, args[:1]), *args[1:])
            if "device" in kwargs:
                kwargs["device"] = on_cpu(kwargs["device"])
        return to(self, *args, **kwargs)

    return moving


def _staying(self: Any, *_: Any, **options: Any) -> Any:
    on_cpu("cuda")
    layout = options.get("memory_format")
    return self.cpu() if layout is None else self.cpu(memory_format=layout)


def _devices(name: str) -> Change:
    return lambda given: given.update({name: on_cpu(given[name])})


def _on_gloo(given: dict[str, Any]) -> None:
    if is_gpu_backend(given["backend"]):
        on_cpu("cuda")
        # A plan's groups are fake, like its default one.
        given.update(backend=None, pg_options=None)
    if on_cpu(given["device_id"]) is CPU:
        given["device_id"] = None


def _autocast_on_cpu(given: dict[str, Any]) -> None:
    if (kind := given["device_type"]) in _TYPES:
        # Each device has its own default, and the CPU warns of a dtype that it does not cast to.
        dtype = given["dtype"] or torch.get_autocast_dtype(kind)
        enabled = given["enabled"] and dtype in (torch.float16, torch.bfloat16)
        given.update(device_type="cpu", dtype=dtype, enabled=enabled)


def _without_device_ids(args: list[Any], kwargs: dict[str, Any]) -> None:
    """DDP takes `device_ids` and `output_device` after the module."""
    if any(args[2:3]) or kwargs.get("device_ids"):
        on_cpu("cuda")
        args[2:4] = [None] * len(args[2:4])
        kwargs.update(dict.fromkeys(kwargs.keys() & {"device_ids", "output_device"}))


def _generator(plain: type, device: Any = "cpu") -> Any:
    return plain(on_cpu(device))


def _answering(plain: Any, answer: Callable[..., Any]) -> Any:
    """Only the user's code gets the answer: libraries must still find that there is no device."""

    def choose() -> Any:
        if _current is None or torch.compiler.is_compiling():
            return plain
        file = sys._getframe(2 + isinstance(plain, type) * 2).f_code.co_filename
        own = stacks.owner(file) == "user" or (_current.package and _current.package in file)
        if not own:
            return plain
        _current.use()
        return answer

    def answering(*args: Any, **kwargs: Any) -> Any:
        return choose()(*args, **kwargs)

    if isinstance(plain, type):
        return _making(plain, lambda _, *args, **kwargs: answering(*args, **kwargs))
    return functools.wraps(plain)(answering)


def _making(plain: type, make: Callable[..., Any]) -> type:
    """Stands for a class in `isinstance` and as a base, but calls `make` with it for an object."""

    class StandIn(type(plain)):  # type: ignore[misc]
        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            return (
                make(plain, *args, **kwargs) if cls is made else super().__call__(*args, **kwargs)
            )

        def __instancecheck__(cls, value: object) -> bool:
            return isinstance(value, plain) if cls is made else super().__instancecheck__(value)

        def __subclasscheck__(cls, other: type) -> bool:
            return issubclass(other, plain) if cls is made else super().__subclasscheck__(other)

    made: type = StandIn(plain.__name__, (plain,), {"__module__": plain.__module__})
    return made
