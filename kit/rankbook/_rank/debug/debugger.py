"""pdb on a rank, with the notebook's input box for its keyboard."""

import io
import os
import pdb
import queue
import sys
import threading
from traceback import walk_tb
from types import TracebackType
from typing import Any

from rankbook._core.protocol import Prompt
from rankbook._rank.compat.patches import patch
from rankbook._rank.watch.pending_call import Stopped


class Console:
    """The notebook finds `prompt` when it polls, and sends the reply to `answer`."""

    def __init__(self, stopping: threading.Event) -> None:
        self.stopping = stopping
        self.prompt: Prompt | None = None
        self.asked = 0
        self.screen = io.StringIO()
        self.lines: queue.SimpleQueue[str] = queue.SimpleQueue()
        patch("sys", "breakpointhook", self.breakpoint)
        patch("pdb", "set_trace", self.breakpoint)

    def answer(self, line: str) -> None:
        self.prompt = None
        self.lines.put(line)

    def readline(self) -> str:
        self.asked += 1
        self.prompt = Prompt(self.asked, self.screen.getvalue())
        self.screen.seek(0)
        self.screen.truncate()
        try:
            while not self.stopping.is_set():
                try:
                    return self.lines.get(timeout=0.05) + "\n"
                except queue.Empty:
                    continue
        except Stopped:  # pdb would take it for a request to start a new line.
            pass
        finally:
            self.prompt = None
        return "quit\n"

    def _debugger(self) -> pdb.Pdb:
        keyboard: Any = self
        debugger = pdb.Pdb(
            stdin=keyboard, stdout=self.screen, skip=["rankbook.*"], nosigint=True, readrc=False
        )
        debugger.prompt = ""
        return debugger

    def breakpoint(self, *_: Any, **__: Any) -> None:
        if os.environ.get("PYTHONBREAKPOINT") != "0":  # Bug reports run that way.
            self._debugger().set_trace(sys._getframe(1))

    def post_mortem(self, traceback: TracebackType) -> None:
        debugger = self._debugger()
        debugger.reset()
        # Otherwise pdb lists the kit's own frames, which the first one still points back to.
        stack = list(walk_tb(traceback))
        debugger.get_stack = lambda *_: (stack, len(stack) - 1)  # type: ignore[method-assign]
        debugger.interaction(None, traceback)
