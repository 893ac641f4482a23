"""The notebook's clock, as a rank reads it."""

import time

_offset = 0.0


def now() -> float:
    return time.time() + _offset


def adjust(offset: float | None) -> float:
    """Set how far the notebook's clock is ahead, if given. Returns this machine's own time."""
    global _offset  # noqa: PLW0603
    _offset = _offset if offset is None else offset
    return time.time()
