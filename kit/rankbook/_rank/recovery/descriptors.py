"""Keeps file descriptors back, so that a rank whose code has used up the rest can recover."""

import contextlib
import os
import resource
import threading
from collections.abc import Iterator


class Reserve:
    def __init__(self, count: int) -> None:
        self.count = count
        self._held: list[int] = []
        self._lock = threading.Lock()

    def fill(self) -> None:
        """Near the limit, it takes only half of those that are left."""
        with self._lock:
            wanted, opened = self.count - len(self._held), list[int]()
            with contextlib.suppress(OSError):
                while len(opened) < 2 * wanted:
                    opened.append(os.open(os.devnull, os.O_RDONLY))
            self._held += opened[1::2]
            for descriptor in opened[::2]:
                os.close(descriptor)

    def release(self) -> None:
        with self._lock:
            while self._held:
                with contextlib.suppress(OSError):
                    os.close(self._held.pop())


@contextlib.contextmanager
def raised_limit() -> Iterator[None]:
    """Groups that are still stuck keep their descriptors while their successors are made."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):  # A Mac refuses some that it would report.
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(min(2 * soft, hard), soft), hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
