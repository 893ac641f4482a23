"""Keeps the frames in which a cell stopped, and lends their locals to later cells."""

import sys
import traceback
from types import CodeType, FrameType, TracebackType
from typing import Any

from rankbook._core.feature import Observer
from rankbook._rank import stacks
from rankbook._rank.watch.pending_call import PendingCall

_ABSENT = object()


class Frames(Observer):
    def __init__(self, namespace: dict[str, Any], reserved: set[str]) -> None:
        self.namespace, self.reserved = namespace, reserved
        self.traceback: TracebackType | None = None
        # For each name: the value lent, and the one that it hides.
        self.lent: dict[str, tuple[Any, Any]] = {}
        self.mains: dict[CodeType, FrameType | None] = {}

    def starting(self, pending: PendingCall) -> None:
        self.note_main()

    def note_main(self) -> None:
        """Hold on to a script's `main()`, whose locals a rank that finishes would otherwise lose.

        A function that is called twice is no such thing, and holding it would keep its tensors.
        """
        outermost = None
        for frame, _ in traceback.walk_stack(sys._getframe()):
            if frame.f_code.co_name[0] != "<" and stacks.owner(frame.f_code.co_filename) == "user":
                outermost = frame
        if outermost and self.mains.setdefault(outermost.f_code, outermost) is not outermost:
            self.mains[outermost.f_code] = None

    def keep(self, error: BaseException | None, script: bool) -> None:
        self.release()
        stopped = [
            (frame, line)
            for frame, line in traceback.walk_tb(error.__traceback__ if error else None)
            if stacks.owner(frame.f_code.co_filename) == "user"
        ]
        for frame, line in reversed(stopped):
            self.traceback = TracebackType(self.traceback, frame, frame.f_lasti, line)
        values: dict[str, Any] = {}
        for frame in [*filter(None, self.mains.values()), *(frame for frame, _ in stopped)]:
            if frame.f_locals is not frame.f_globals:
                values |= frame.f_locals
        self.mains = {}
        for name, value in values.items():
            # A function's argument in a cell must not hide the user's variable of the same name.
            if name not in self.reserved and (script or name not in self.namespace):
                self.lent[name] = value, self.namespace.get(name, _ABSENT)
                self.namespace[name] = value

    def release(self) -> None:
        for name, (value, hidden) in self.lent.items():
            if self.namespace.get(name, _ABSENT) is value:
                self.namespace[name] = hidden
                if hidden is _ABSENT:
                    del self.namespace[name]
        self.lent, self.traceback = {}, None
