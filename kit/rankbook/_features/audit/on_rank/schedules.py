"""Reads how far a learning rate scheduler has come, and how long it takes itself to be."""

import dis
import functools
import math
import types
from typing import Any

from torch.optim import lr_scheduler

# How far a function is evaluated in search of its end.
MAX_LENGTH = 20_000
_PURE = {"min", "max", "float", "int", "abs", "round", "pow", *dir(math)}


def decay_length(scheduler: Any) -> int | None:
    """The count at which its rate stops falling, if it has one."""
    if isinstance(scheduler, lr_scheduler.LinearLR):
        falls = scheduler.end_factor < scheduler.start_factor
        return scheduler.total_iters if falls else None
    if isinstance(scheduler, lr_scheduler.PolynomialLR):
        return scheduler.total_iters
    if isinstance(scheduler, lr_scheduler.LambdaLR):
        return _of_function(scheduler.lr_lambdas[0])
    found = getattr(scheduler, "T_max", None) or getattr(scheduler, "total_steps", None)
    return found if type(found) is int else None


def _of_function(function: Any) -> int | None:
    if isinstance(function, functools.partial):
        # transformers' schedules.
        found = function.keywords.get("num_training_steps")
        return found if type(found) is int else None
    if not _is_arithmetic(function):
        return None
    falling, last = 0, -math.inf
    try:
        for step in range(MAX_LENGTH):
            value = function(step)
            # A staircase falls one step at a time, and has no end.
            if value >= last and falling > 1:
                return step - 1
            falling, last = falling + 1 if value < last else 0, value
    except (ArithmeticError, TypeError, ValueError):
        pass
    return None


def _is_arithmetic(function: Any) -> bool:
    """Whether calling it can have no effect: it uses only numbers and `math`."""
    if not isinstance(function, types.FunctionType):
        return False
    code = function.__code__
    try:
        used = [cell.cell_contents for cell in function.__closure__ or ()]
    except ValueError:
        return False
    used += [function.__globals__.get(name) for name in code.co_names if name not in _PURE]
    stores = {"STORE_GLOBAL", "STORE_DEREF", "STORE_SUBSCR", "STORE_ATTR"}
    return all(each is math or type(each) in (int, float) for each in used) and not any(
        each.opname in stores for each in dis.get_instructions(code)
    )
