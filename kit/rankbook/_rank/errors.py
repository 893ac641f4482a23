"""Turns an exception into a record that the notebook can show without torch."""

import contextlib
import traceback

import torch
import torch.distributed as dist

from rankbook._core.protocol import Frame, Raised
from rankbook._rank import clock, stacks
from rankbook._rank.debug import clues

MAX_TEXT = 4000


def is_transport_error(error: BaseException) -> bool:
    if isinstance(error, dist.DistNetworkError | dist.DistBackendError):
        return True
    with contextlib.suppress(Exception):  # Its `__str__` may be the user's.
        return "gloo/transport" in str(error)
    return False


def explain(error: BaseException, depth: int = 3) -> Raised:
    """It never raises, whatever the exception's own methods and attributes do."""
    try:
        return _explain(error, depth)
    except BaseException:
        kind = type(error).__name__
        frames = [frame for frame in stacks.describe(error.__traceback__) if frame.user]
        return Raised(kind, f"{kind}: <it cannot be printed>", frames[-30:], clock.now())


def examine(error: BaseException) -> Raised:
    """As `explain`, for an exception that has ended the program: its models are looked at too."""
    raised = explain(error)
    raised.clue = clues.find(error, raised.text)
    return raised


def _explain(error: BaseException, depth: int) -> Raised:
    frames = [frame for frame in stacks.describe(error.__traceback__) if frame.user]
    text = "".join(traceback.format_exception_only(error)).rstrip()
    if isinstance(error, SyntaxError) and error.filename and error.lineno:
        frames.append(Frame(str(error.filename), int(error.lineno), "<module>", True))
        text = f"{type(error).__name__}: {error.msg}"
    if len(text) > MAX_TEXT:
        text = f"{text[: MAX_TEXT // 2]} […] {text[-MAX_TEXT // 2 :]}"
    cause = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
    explained = explain(cause, depth - 1) if cause and depth else None
    return Raised(
        type(error).__name__,
        text,
        frames if len(frames) <= 30 else frames[:10] + frames[-20:],
        clock.now(),
        name=str(error.name) if type(error) is NameError and error.name else None,
        transport=is_transport_error(error) or bool(explained and explained.transport),
        out_of_memory=isinstance(error, torch.OutOfMemoryError | MemoryError)
        or "DefaultCPUAllocator" in text,
        cause=explained if explained and explained.frames else None,
    )
