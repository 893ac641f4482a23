"""Has IPython show interrupts, and errors that rankbook raises on purpose, with no traceback."""

import dis
import functools
import inspect
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from rankbook._core.findings import wrapped
from rankbook._core.protocol import PACKAGE

P = ParamSpec("P")
T = TypeVar("T")


def plainly(function: Callable[P, T]) -> Callable[P, T]:
    """The exception keeps its type. Unless rankbook itself raised it, it keeps its frames too."""

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        __tracebackhide__ = True
        try:
            return function(*args, **kwargs)
        except (ValueError, TypeError, LookupError, RuntimeError, OSError) as error:
            if not hasattr(error, "_render_traceback_") and _is_refusal(error):
                hide_frames(error)
            raise
        except KeyboardInterrupt as error:
            if not hasattr(error, "_render_traceback_"):
                hide_frames(error)
            raise

    return call


def hide_frames(error: BaseException) -> None:
    lines = wrapped(f"{type(error).__name__}: {error}".removesuffix(": ")).splitlines()
    # Unlike a lambda, this leaves the exception picklable.
    vars(error)["_render_traceback_"] = functools.partial(list, lines)


def plain_methods(kind: type[T]) -> type[T]:
    for name, method in list(vars(kind).items()):
        if inspect.isfunction(method) and (name.endswith("__") or not name.startswith("_")):
            setattr(kind, name, plainly(method))
    return kind


def _is_refusal(error: Exception) -> bool:
    last = error.__traceback__
    assert last
    if not last.tb_next:  # Python has refused the arguments.
        return True
    while last.tb_next:
        last = last.tb_next
    code = last.tb_frame.f_code
    raising = dis.opname[code.co_code[last.tb_lasti]] == "RAISE_VARARGS"
    return raising and code.co_filename.startswith(PACKAGE)
