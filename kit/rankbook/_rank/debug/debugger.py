"""pdb on a rank, with the notebook's input box for its keyboard."""

import code
import contextlib
import io
import os
import pdb
import queue
import re
import sys
import threading
import traceback
from collections import Counter
from collections.abc import Sequence
from types import FrameType, TracebackType
from typing import Any

import torch.distributed as dist

from rankbook._core.protocol import Prompt
from rankbook._core.text import SCREENS, TYPED, file_label, screen_line
from rankbook._rank import stacks
from rankbook._rank.compat.patches import patch
from rankbook._rank.watch.pending_call import Stopped

_NUMBERED = re.compile(r"(b|break|tbreak|unt|until|j|jump)\s+(\d+)(.*)")
_LEAVE = re.compile(r"\s*((exit|quit)(\(\))?|\x04)\s*")


def _are_on() -> bool:
    """Bug reports run without breakpoints, of whatever kind."""
    return os.environ.get("PYTHONBREAKPOINT") != "0"


class Console:
    """The notebook finds `prompt` when it polls, and sends the reply to `answer`."""

    def __init__(self, stopping: threading.Event) -> None:
        self.stopping = stopping
        self.prompt: Prompt | None = None
        self.asked = 0
        self.screen = io.StringIO()
        self.lines: queue.SimpleQueue[str] = queue.SimpleQueue()
        # How often each dist.breakpoint() has been reached in this cell.
        self.reached: Counter[tuple[str, int]] = Counter()
        self._wait_for_all = dist.breakpoint
        patch("sys", "breakpointhook", self.breakpoint)
        patch("pdb", "set_trace", self.breakpoint)
        patch("pdb", "post_mortem", self.post_mortem)
        patch("torch.distributed", "breakpoint", self.on_one_rank)

    def answer(self, line: str) -> None:
        self.prompt = None
        self.lines.put(line)

    def readline(self, label: str = "") -> str:
        self.asked += 1
        self.prompt = Prompt(self.asked, self.screen.getvalue(), label)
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

    def breakpoint(self, *_: Any, **__: Any) -> None:
        if _are_on():
            _Debugger(self).set_trace(sys._getframe(1))

    def on_one_rank(self, rank: int = 0, skip: int = 0, *rest: Any, **options: Any) -> None:
        """`dist.breakpoint`, whose own debugger reads from the terminal."""
        place = stacks.place(sys._getframe())
        self.reached[place] += 1
        if self.reached[place] <= skip:
            return
        if dist.get_rank() == rank and _are_on():
            _Debugger(self, pause=sys._getframe()).set_trace(sys._getframe())
        # With no rank to stop, torch lengthens the timeouts and makes its barrier.
        self._wait_for_all(-1, 0, *rest, **options)

    def post_mortem(self, t: TracebackType | BaseException | None = None) -> None:
        t = t or sys.exception()
        stopped = t.__traceback__ if isinstance(t, BaseException) else t
        if stopped is None:
            raise ValueError("post_mortem needs a traceback when no exception is being handled.")
        debugger = _Debugger(self, stack=list(traceback.walk_tb(stopped)))
        debugger.reset()
        debugger.interaction(None, stopped)


class _Debugger(pdb.Pdb):
    """It keeps out of rankbook's frames, and numbers a cell's lines as the screen does."""

    def __init__(
        self,
        console: Console,
        stack: Sequence[tuple[FrameType, int]] = (),
        pause: FrameType | None = None,
    ) -> None:
        """`stack` has ended already. `pause` is a frame of rankbook's to stop in, once."""
        keyboard: Any = console
        super().__init__(stdin=keyboard, stdout=console.screen, nosigint=True, readrc=False)
        self.prompt = ""
        self.console, self.ended, self.pause = console, stack, pause

    def stop_here(self, frame: FrameType) -> bool:
        owners = (stacks.owner(f.f_code.co_filename) for f in stacks.walk(frame))
        return frame is self.pause or (
            super().stop_here(frame)
            and next((owner for owner in owners if owner in ("user", "kit")), "") != "kit"
        )

    def interaction(self, frame: FrameType | None, traceback: Any) -> None:
        super().interaction(frame, traceback)
        # pdb puts these among a frame's locals, which in a cell are the user's variables.
        if frame:
            frame.f_globals.pop("__return__", None)
            frame.f_globals.pop("__exception__", None)

    def get_stack(self, f: FrameType | None, t: Any) -> tuple[list[tuple[FrameType, int]], int]:
        stack, index = (self.ended, len(self.ended) - 1) if self.ended else super().get_stack(f, t)
        owners = [stacks.owner(frame.f_code.co_filename) for frame, _ in stack]
        first = owners.index("user") if "user" in owners else 0
        shown = [n for n in range(first, len(stack)) if owners[n] != "kit"] or [index]
        return [stack[n] for n in shown], max(sum(n <= index for n in shown) - 1, 0)

    def format_stack_entry(self, frame_lineno: tuple[FrameType, int], lprefix: str = ": ") -> str:
        file, line = frame_lineno[0].f_code.co_filename, frame_lineno[1]
        text = super().format_stack_entry(frame_lineno, lprefix)
        if file not in SCREENS:
            return text
        place = f"{file_label(file)}, line {screen_line(file, line)}, in "
        return text.replace(f"{file}({line})", place, 1)

    @property
    def file(self) -> str:
        return self.curframe.f_code.co_filename if self.curframe else ""

    def message(self, msg: str, end: str = "\n") -> None:
        if self.lastcmd.partition(" ")[0] in ("l", "list", "ll", "longlist"):
            msg = re.sub(r"^ *\d+", lambda n: f"{screen_line(self.file, int(n[0])):>3}", msg)
        for file in SCREENS.keys() & re.findall(r"(<[^<>]*>):\d", str(msg)):
            head, _, tail = msg.partition(f"{file}:")
            line, rest = re.split(r"(?=\D|$)", tail, maxsplit=1)
            msg = f"{head}{file_label(file)}, line {screen_line(file, int(line))}{rest}"
        print(msg, end=end, file=self.stdout)

    def onecmd(self, line: str) -> bool:
        if line.startswith("_pdbcmd"):  # From Python 3.13 on, pdb gives itself such commands.
            return super().onecmd(line)
        command, _, line = self.parseline(line)
        paused, self.pause = self.pause, None
        if paused and line in ("u", "up"):  # torch's own debugger needs this first.
            self.message("This is already the frame that called dist.breakpoint().")
            return False
        if numbered := _NUMBERED.fullmatch(line):
            line = f"{numbered[1]} {int(numbered[2]) - screen_line(self.file, 0)}{numbered[3]}"
        if line and not (hasattr(self, f"do_{command}") or self.commands_defining):
            # cmd would run it while handling an AttributeError, which its calls would be blamed on.
            self.lastcmd = line
            self.default(line)
            return False
        return super().onecmd(line)

    def do_interact(self, arg: str) -> None:
        """interact

        Start a Python prompt with the names of this frame. `exit` returns to the debugger.
        """
        assert self.curframe
        names = self.curframe.f_globals | dict(self.curframe.f_locals)
        # IPython's would end the rank.
        python = _Python(names | {"exit": sys.exit, "quit": sys.exit})
        self.message("This is a Python prompt. Type exit to return to the debugger.")
        more = False
        with contextlib.suppress(SystemExit):
            while not _LEAVE.fullmatch(line := self.console.readline("... " if more else ">>> ")):
                with (
                    contextlib.redirect_stdout(self.console.screen),
                    contextlib.redirect_stderr(self.console.screen),
                ):
                    hook, sys.displayhook = sys.displayhook, self.displayhook
                    try:
                        more = python.push(line.rstrip("\r\n"))
                    finally:
                        sys.displayhook = hook


class _Python(code.InteractiveConsole):
    def __init__(self, names: dict[str, Any]) -> None:
        super().__init__(names, TYPED)

    def showtraceback(self, *_: Any, **__: Any) -> None:
        """Python's own would leave it to IPython, whose output goes nowhere on a rank."""
        self.write("".join(traceback.format_exception_only(sys.exception())))

    showsyntaxerror = showtraceback
