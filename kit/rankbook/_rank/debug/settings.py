"""Undoes what a script changed in its process, which under torchrun would have ended with it."""

import builtins
import contextlib
import logging
import multiprocessing
import os
import pickle
import random
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Iterator, MutableMapping
from functools import partial
from importlib.machinery import SourceFileLoader
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.multiprocessing

from rankbook._rank import stacks
from rankbook._rank.compat import libraries, tensors
from rankbook._rank.compat.patches import patched


class Setting(NamedTuple):
    value: Any
    write: Callable[[Any], object]
    # Its value at a time when it did not exist, such as that of a logger not yet made.
    initial: Any


Settings = dict[tuple[Any, ...], Setting]
_ABSENT = object()


class Changes:
    """Those of the last script. What a cell has changed since stays as the cell left it."""

    def __init__(self) -> None:
        self.before: Settings = {}
        self.after: Settings = {}

    @contextlib.contextmanager
    def noted(self) -> Iterator[None]:
        self.before = _read()
        # A cell's DataLoader fixes the method, and a script could then not choose its own.
        multiprocessing.set_start_method(None, force=True)
        load = SourceFileLoader.exec_module
        intercept = partial(patched, "importlib.machinery.SourceFileLoader", "exec_module")

        def exec_module(loader: SourceFileLoader, module: ModuleType) -> None:
            """A library is imported only once, so what it sets up then has to stay."""
            main = threading.current_thread() is threading.main_thread()
            if not main or stacks.owner(loader.path) == "user":
                return load(loader, module)
            earlier = _read(importing=True)
            try:
                with intercept(load):
                    return load(loader, module)
            finally:
                later = _read(importing=True)
                for key, setting, _, value in _differences(earlier, later):
                    self.before[key] = setting._replace(value=value)

        tensors.hide_from_dynamo(exec_module)
        try:
            with intercept(exec_module):
                yield
        finally:
            self.after = _read()

    def undo(self) -> None:
        before, after, self.before, self.after = self.before, self.after, {}, {}
        changed_since = {key for key, *_ in _differences(after, _read())} if after else set()
        for key, setting, value, _ in _differences(before, after):
            if key not in changed_since:
                # The directory may be gone, and a handler set by native code cannot be put back.
                with contextlib.suppress(OSError, TypeError):
                    setting.write(value)
        # Leaving this has Python forget which warnings it has shown.
        with warnings.catch_warnings():
            pass


def _differences(old: Settings, new: Settings) -> Iterator[tuple[Any, Setting, Any, Any]]:
    """The key, the setting, and its old and new values."""
    for key, setting in (old | new).items():
        was, now = (each[key].value if key in each else setting.initial for each in (old, new))
        plain = type(was) is type(now) and isinstance(was, str | bytes | int | tuple | torch.device)
        if not (was is now or (plain and was == now)):
            yield key, setting, was, now


def _read(importing: bool = False) -> Settings:
    """With `importing`, no tensor is touched: torch imports modules while it traces with fakes."""
    switches = [*_switches(), *(() if importing else _tensor_switches())]
    found: Settings = {(name,): Setting(value, write, None) for name, value, write in switches}
    cudnn = torch.backends.cudnn
    for owner, names in (
        (sys, "stdout stderr excepthook"),
        (warnings, "showwarning formatwarning"),
        (cudnn, "enabled benchmark deterministic"),
    ):
        for name in names.split():
            found[owner, name] = Setting(getattr(owner, name), partial(setattr, owner, name), None)
    for number in signal.valid_signals() - {signal.SIGINT}:
        found["signal", number] = Setting(
            signal.getsignal(number), partial(signal.signal, number), None
        )
    for label, mapping in {"env": os.environ, "builtins": vars(builtins)}.items():
        for name, value in list(mapping.items()):
            found[label, name] = Setting(value, partial(_assign, mapping, name), _ABSENT)
    for label, state in libraries.shared_states().items():
        # A library fills these in when it is used, so a script never finds them half set.
        found["library", label] = Setting(bool(state), partial(_empty, state), False)
    for entry in list(warnings.filters):
        found["warning", entry] = Setting(True, partial(_filter, entry), False)
    for logger in [logging.root, *logging.root.manager.loggerDict.values()]:
        if isinstance(logger, logging.Logger):
            found |= _of_logger(logger)
    return found


def _switches() -> Iterator[tuple[str, Any, Callable[[Any], object]]]:
    yield "grad", torch.is_grad_enabled(), torch.set_grad_enabled
    yield "dtype", torch.get_default_dtype(), torch.set_default_dtype
    yield "deterministic", torch.get_deterministic_debug_mode(), torch.set_deterministic_debug_mode
    yield "anomaly", torch.is_anomaly_enabled(), torch.set_anomaly_enabled
    yield "threads", torch.get_num_threads(), torch.set_num_threads
    # torch refuses to tell once both its older and its newer way of setting these have been used.
    with contextlib.suppress(RuntimeError):
        yield "matmul", torch.get_float32_matmul_precision(), torch.set_float32_matmul_precision
        cudnn = torch.backends.cudnn
        yield "tf32", cudnn.allow_tf32, partial(setattr, cudnn, "allow_tf32")
    yield "printing", tuple(libraries.print_options().items()), _set_printing
    yield "numpy", tuple(np.get_printoptions().items()), lambda v: np.set_printoptions(**dict(v))
    sharing = torch.multiprocessing
    yield "sharing", sharing.get_sharing_strategy(), sharing.set_sharing_strategy
    method = multiprocessing.get_start_method(allow_none=True)
    yield "start method", method, partial(multiprocessing.set_start_method, force=True)
    yield "recursion", sys.getrecursionlimit(), sys.setrecursionlimit
    yield "logging", logging.root.manager.disable, logging.disable
    with contextlib.suppress(OSError):
        yield "directory", os.getcwd(), os.chdir  # noqa: PTH109


def _tensor_switches() -> Iterator[tuple[str, Any, Callable[[Any], object]]]:
    yield "device", torch.get_default_device(), _set_device
    yield "random", random.getstate(), _reseed_python
    yield "numpy random", pickle.dumps(np.random.get_state()), _reseed_numpy
    yield "torch random", torch.get_rng_state().numpy().tobytes(), _reseed_torch


def _of_logger(logger: logging.Logger) -> Settings:
    found: Settings = {(logger, "level"): Setting(logger.level, logger.setLevel, logging.NOTSET)}
    for name, initial in (("propagate", True), ("disabled", False)):
        found[logger, name] = Setting(
            getattr(logger, name), partial(setattr, logger, name), initial
        )
    members: list[Any]
    for members in (logger.handlers, logger.filters):
        for member in members:
            found[logger, id(member)] = Setting(True, partial(_include, members, member), False)
    for handler in logger.handlers:
        formatter = handler.formatter
        found[handler, "format"] = Setting(formatter, handler.setFormatter, formatter)
        found[handler, "level"] = Setting(handler.level, handler.setLevel, handler.level)
    return found


def _assign(mapping: MutableMapping[str, Any], name: str, value: Any) -> None:
    if value is _ABSENT:
        del mapping[name]
    else:
        mapping[name] = value


def _empty(state: dict[str, Any], filled: bool) -> None:
    if not filled:
        state.clear()


def _include(members: list[Any], member: Any, present: bool) -> None:
    if present:
        members.append(member)
    elif member in members:
        members.remove(member)


def _filter(entry: Any, present: bool) -> None:
    filters: Any = warnings.filters
    _include(filters, entry, present)


def _set_device(device: torch.device) -> None:
    # Naming the CPU would leave a mode on that every call has to pass.
    torch.set_default_device(None if device.type == "cpu" else device)


def _set_printing(options: tuple[tuple[str, Any], ...]) -> None:
    torch.set_printoptions(**dict(options))


# A run that sets no seed draws other numbers than the last, and other ones on every rank, as under
# torchrun. They still follow from the lab's seed. A cell may have given all ranks one state.
def _reseed_python(state: Any) -> None:
    random.setstate(state)
    random.seed(random.random() + _rank())


def _reseed_numpy(state: bytes) -> None:
    np.random.set_state(pickle.loads(state))
    np.random.seed(np.random.randint(2**31) + _rank())


def _reseed_torch(state: bytes) -> None:
    torch.manual_seed(random.Random(state).getrandbits(62) + _rank())


def _rank() -> int:
    return torch.distributed.get_rank() if torch.distributed.is_initialized() else 0
