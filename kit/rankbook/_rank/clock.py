"""The notebook's clock, as a rank reads it, and brief waits by the rank's own."""

import time
from collections.abc import Callable

_offset = 0.0


def now() -> float:
    return time.time() + _offset


def adjust(offset: float | None) -> float:
    """Set how far the notebook's clock is ahead, if given. Returns this machine's own time."""
    global _offset  # noqa: PLW0603
    _offset = _offset if offset is None else offset
    return time.time()


def holds_within(seconds: float, condition: Callable[[], bool]) -> bool:
    """Wait for what is due any moment. It is looked at once even if no time is left."""
    deadline = time.monotonic() + seconds
    while not (holds := condition()) and time.monotonic() < deadline:
        time.sleep(1e-4)
    return holds
