"""Keeps the frames in which a cell stopped, and lends their locals to later cells."""

import sys
import traceback
from collections import deque
from collections.abc import Container
from dataclasses import dataclass, field
from types import CodeType, FrameType, TracebackType
from typing import Any

from rankbook._rank import stacks
from rankbook._rank.observer import Observer
from rankbook._rank.watch.pending_call import PendingCall, Stopped

_ABSENT = object()


@dataclass
class _Kept:
    file: str = ""
    traceback: TracebackType | None = None
    values: dict[str, Any] = field(default_factory=dict)
    mains: list[FrameType] = field(default_factory=list)
    # The names that are lent, with the value that each hides.
    hidden: dict[str, Any] = field(default_factory=dict)


class Frames(Observer):
    """A cell's exception may be an unrelated error, such as a typo. Only the notebook can tell,
    from all ranks' results. Until it does, the frames of the previous failure are kept as well."""

    def __init__(self, namespace: dict[str, Any], reserved: Container[str]) -> None:
        self.namespace, self.reserved = namespace, reserved
        self.failure, self.latest = _Kept(), _Kept()
        # The files of the cells whose errors were real failures.
        self.confirmed: deque[str] = deque()
        self.mains: dict[CodeType, FrameType | None] = {}

    def starting(self, pending: PendingCall) -> None:
        self.note_main()

    def note_main(self) -> None:
        """Hold on to a script's `main()`, whose locals a rank that finishes would otherwise lose.

        A function that is called twice is no such thing, and holding it would keep its tensors.
        """
        callers = reversed(stacks.user_frames(sys._getframe()))
        outermost = next((frame for frame in callers if frame.f_code.co_name[0] != "<"), None)
        if outermost and self.mains.setdefault(outermost.f_code, outermost) is not outermost:
            self.mains[outermost.f_code] = None

    def keep(self, file: str, error: BaseException | None, script: bool) -> None:
        kept = _Kept(file, mains=[*filter(None, self.mains.values())])
        entries = dict(traceback.walk_tb(error.__traceback__ if error else None))
        if error and isinstance(error.__context__, Stopped):
            # A library has turned the stop into an exit, as Lightning does.
            entries.update(traceback.walk_tb(error.__context__.__traceback__))
        stopped = [
            (frame, line)
            for frame, line in entries.items()
            if stacks.owner(frame.f_code.co_filename) == "user"
        ]
        for frame, line in reversed(stopped):
            kept.traceback = TracebackType(kept.traceback, frame, frame.f_lasti, line)
        for frame in [*kept.mains, *(frame for frame, _ in stopped)]:
            if frame.f_locals is not frame.f_globals:
                kept.values |= frame.f_locals
        self.mains = {}
        self._take_back(self.latest)
        self.failure, self.latest = (kept, _Kept()) if script else (self.failure, kept)
        self._lend(kept, hiding=script)

    def settle(self) -> None:
        """Let the failures that the notebook has confirmed take the place of the one before."""
        while self.confirmed:
            file, latest = self.confirmed.popleft(), self.latest
            self.release()
            if latest.file == file:
                self.failure = latest
                self._lend(latest, hiding=False)

    def traceback(self, file: str) -> TracebackType | None:
        return next((k.traceback for k in (self.latest, self.failure) if k.file == file), None)

    def release(self) -> None:
        self._take_back(self.latest)
        self._take_back(self.failure)
        self.failure, self.latest = _Kept(), _Kept()

    def _lend(self, kept: _Kept, hiding: bool) -> None:
        for name, value in kept.values.items():
            # A function's argument in a cell must not hide the user's variable of the same name.
            if name not in self.reserved and (hiding or name not in self.namespace):
                kept.hidden[name] = self.namespace.get(name, _ABSENT)
                self.namespace[name] = value

    def _take_back(self, kept: _Kept) -> None:
        for name, hidden in kept.hidden.items():
            if self.namespace.get(name, _ABSENT) is kept.values[name]:
                self.namespace[name] = hidden
                if hidden is _ABSENT:
                    del self.namespace[name]
        kept.hidden = {}
