"""A process that cannot start ends at once, and writes the cause and the fix to stderr.

The notebook learns of a death within moments, but has to give a silent process minutes.
"""

import contextlib
import logging
import os
import sys
import threading
import traceback
from collections.abc import Iterator
from typing import NoReturn

from rankbook._core.protocol import ServerSpec

_NVML_CHECK = "PYTORCH_NVML_BASED_CUDA_CHECK"


def explain(error: BaseException | None, spec: ServerSpec) -> None:
    text = "".join(traceback.format_exception(error))
    if isinstance(error, ModuleNotFoundError) and error.name and "." not in error.name:
        text += "If the name is right, install the module's package, which is probably:\n"
        text += f"  {spec['pip']} install {error.name}\n"
    os.write(2, text.encode(errors="replace"))


def give_up(error: BaseException | None, spec: ServerSpec) -> NoReturn:
    try:
        explain(error, spec)
    finally:
        os._exit(1)


@contextlib.contextmanager
def advising(advice: str) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        error.add_note(advice)
        raise


def preload(spec: ServerSpec) -> None:
    sys.path[:] = spec["path"]
    # Otherwise a module's `cuda.is_available()` starts CUDA, and no forked rank can use it. This
    # check overlooks a driver that is too old, so it is not left on.
    ours = _NVML_CHECK not in os.environ
    os.environ.setdefault(_NVML_CHECK, "1")
    for module in spec["preload"]:
        with advising(f"{module!r} could not be preloaded. Fix it, or leave it out of preload=."):
            # Unlike import_module, this keeps importlib's frames out of the traceback.
            __import__(module)
    if ours:
        os.environ.pop(_NVML_CHECK, None)


class Alarm(logging.Handler):
    """Until it is disarmed, an exception that is only logged, or ends only a thread, is fatal."""

    def __init__(self, spec: ServerSpec, *loggers: logging.Logger) -> None:
        super().__init__(logging.ERROR)
        self.spec, self.loggers, self.usual = spec, list(loggers), threading.excepthook
        threading.excepthook = self.thread_failed
        for logger in loggers:
            # Ahead of the others, or the traceback would be written twice.
            logger.handlers.insert(0, self)

    def thread_failed(self, failure: threading.ExceptHookArgs) -> None:
        give_up(failure.exc_value, self.spec)

    def emit(self, record: logging.LogRecord) -> None:
        if record.exc_info:
            give_up(record.exc_info[1], self.spec)

    def disarm(self) -> None:
        if threading.excepthook == self.thread_failed:
            threading.excepthook = self.usual
        while self.loggers:
            self.loggers.pop().removeHandler(self)
