"""Settings of a whole process that have no public getter."""

import contextlib
import importlib
import sys
from collections.abc import Iterator
from typing import Any

import torch

from rankbook._rank.compat import DYNAMO
from rankbook._rank.compat.probes import supports


def print_options() -> dict[str, Any]:
    """The arguments of `torch.set_printoptions` that are in force."""
    return dict(vars(torch._tensor_str.PRINT_OPTS)) if supports("print options") else {}


@contextlib.contextmanager
def hidden_from_compile() -> Iterator[None]:
    """For a time in which torch's functions are replaced.

    torch.compile knows them by their ids, from its import and from tables that it fills later.
    """
    dynamo = importlib.import_module(DYNAMO)
    try:
        yield
    finally:
        if supports("compile's tables"):
            dynamo.trace_rules.clear_lru_cache()


def shared_states() -> dict[str, dict[str, Any]]:
    """Where Accelerate, and so Hugging Face's Trainer, keeps the first arguments it was given."""
    module = sys.modules.get("accelerate.state")
    names = ("PartialState", "AcceleratorState", "GradientState")
    states = {name: getattr(getattr(module, name, None), "_shared_state", None) for name in names}
    return {name: state for name, state in states.items() if isinstance(state, dict)}
