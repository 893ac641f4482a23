"""Learns the exit code of a script that calls `rankbook.record` itself.

Python tells an exit handler of an uncaught exception, but not of a SystemExit.
"""

import dis
import functools
import sys
import threading
from types import FrameType
from typing import Any

from rankbook._rank import stacks
from rankbook._rank.compat.patches import patch


class Exits:
    def __init__(self) -> None:
        innermost = sys._current_frames()[threading.main_thread().ident or 0]
        self.outermost: FrameType | None = list(stacks.walk(innermost))[-1]
        self.latest: SystemExit | None = None
        leave = sys.exit

        @functools.wraps(leave)
        def leaving(*args: Any) -> None:
            try:
                leave(*args)
            except SystemExit as error:
                if threading.current_thread() is threading.main_thread():
                    self.latest = error
                error.__traceback__ = None
                raise

        patch("sys", "exit", leaving)

    def ending(self) -> tuple[SystemExit | None, bool]:
        """The `sys.exit` that ended the script, and whether some other exception did.

        It lets go of the script's frames, so that Python finalizes its variables as usual.
        """
        frame, error, self.outermost, self.latest = self.outermost, self.latest, None, None
        if error and error.__traceback__ and error.__traceback__.tb_frame is frame:
            return error, False
        if frame is None or hasattr(sys, "ps1"):
            return None, False
        return None, not dis.opname[frame.f_code.co_code[frame.f_lasti]].startswith("RETURN")
