"""The notebook's clock, as a rank reads it, and brief waits by the rank's own."""

import time
from collections.abc import Callable

# Every call reads it several times, so on the notebook's own machine it is no Python function.
now: Callable[[], float] = time.time


def adjust(offset: float | None) -> float:
    """Set how far the notebook's clock is ahead, if given. Returns this machine's own time."""
    global now  # noqa: PLW0603
    if offset is not None:
        now = (lambda: time.time() + offset) if offset else time.time
    return time.time()


def holds_within(seconds: float, condition: Callable[[], bool]) -> bool:
    """Wait briefly for a condition. It is checked once even if no time is left."""
    deadline = time.monotonic() + seconds
    while not (holds := condition()) and time.monotonic() < deadline:
        time.sleep(1e-4)
    return holds
