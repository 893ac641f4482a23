"""The rank's other threads: which line to show for each, and whether it can go on by itself."""

import ast
import functools
import queue
import signal
import sys
import threading
import time
import weakref
from collections.abc import Container
from types import FrameType
from typing import Any

import psutil
import torch

from rankbook._rank import stacks
from rankbook._rank.compat import functions
from rankbook._rank.compat.patches import patch

try:
    import executing
    import pure_eval

    _READS_SOURCE = True
except ImportError:  # They come with IPython 8, and Colab has IPython 7.
    _READS_SOURCE = False

MAIN = threading.main_thread().ident
_LOCKS = type(threading.Lock()), type(threading.RLock())
# Their threads are always running, and wake only threads that wait inside the same package.
_HOUSEKEEPERS = ("tqdm", functions.INDUCTOR, "torch.utils.data")
_KERNEL = ("rankbook", "IPython", "ipykernel", "ipyparallel", "zmq")
# By thread: where it was, and how long it had run, when it was last looked at.
_seen: dict[int, object] = {}

_started_at: weakref.WeakKeyDictionary[threading.Thread, stacks.Origin] = (
    weakref.WeakKeyDictionary()
)


def install() -> None:
    start = threading.Thread.start

    @functools.wraps(start)
    def noting(thread: threading.Thread) -> None:
        origin = stacks.origin(sys._getframe())
        parent = origin if origin.file else _started_at.get(threading.current_thread())
        if parent:
            _started_at[thread] = parent
        start(thread)

    patch("threading.Thread", "start", noting)


def behind(origin: stacks.Origin) -> tuple[str, stacks.Origin]:
    """For a call off the main thread: the thread that it counts for, and the line to show."""
    thread = threading.current_thread()
    if started := _started_at.get(thread):
        return thread.name, origin if origin.file else started
    # An accelerator's backward, and a call's callbacks, run on native threads for the main one.
    with stacks.main_thread() as main:
        return threading.main_thread().name, origin if origin.file else stacks.origin(main)


def cpu_time(thread: threading.Thread) -> float:
    if hasattr(time, "pthread_getcpuclockid") and thread.ident:
        return time.clock_gettime(time.pthread_getcpuclockid(thread.ident))
    # Without a clock per thread, take the process's, in steps that answering polls rarely crosses.
    return float(round(sum(psutil.Process().cpu_times()[:2]) * 2))


def is_parked(thread: threading.Thread, frame: FrameType) -> bool:
    """Whether a thread waits, with no timeout, for a lock, or for anything built of one."""
    now, ident = (id(frame), frame.f_lasti, cpu_time(thread)), thread.ident or 0
    before, _seen[ident] = _seen.get(ident), now
    if frame.f_code is threading.Condition.wait.__code__:
        scope = frame.f_locals
        return bool(scope["timeout"] is None and "waiter" in scope and scope["waiter"].locked())
    # A lock's own methods leave no frame, so the caller's source is read. That takes a while.
    return now == before and _READS_SOURCE and _awaits_lock(frame)


def _awaits_lock(frame: FrameType) -> bool:
    match executing.Source.executing(frame).node:
        case ast.With(items=[ast.withitem(context_expr=subject)]):
            method, given = "acquire", {}
        case ast.Call(func=ast.Attribute(subject, "acquire" | "get" as method)) as call:
            given = dict(zip(("block", "timeout"), call.args, strict=False))
            given |= {str(keyword.arg): keyword.value for keyword in call.keywords}
        case _:
            return False
    values = pure_eval.Evaluator.from_frame(frame)
    try:
        waited, options = values[subject], {key: values[node] for key, node in given.items()}
    except pure_eval.CannotEval:
        return False
    if options.pop("timeout", None) not in (None, -1) or not all(options.values()):
        return False
    if method == "get":
        return isinstance(waited, queue.SimpleQueue) and waited.empty()
    # An RLock says whether it is held only in this way.
    return isinstance(waited, _LOCKS) and repr(waited).startswith("<locked")


def may_release(
    parked: FrameType, frames: dict[int, FrameType], participants: Container[threading.Thread]
) -> bool:
    """Whether anything could wake a thread, apart from `participants`, which are checked too."""
    if signal.getitimer(signal.ITIMER_REAL)[0] or _serves_rpc():
        return True
    inside = _modules(parked)
    harmless = [name for name in _HOUSEKEEPERS if not any(m.startswith(name) for m in inside)]
    for thread in threading.enumerate():
        frame = frames.get(thread.ident or 0)
        if frame is None or thread in participants or thread.ident == MAIN:
            continue
        entry = next((name for name in _modules(frame) if name != "threading"), "")
        if not (entry.startswith((*harmless, *_KERNEL)) or is_parked(thread, frame)):
            return True
    return False


def _modules(frame: FrameType) -> list[str]:
    """Those of a stack's frames, outermost first."""
    return [outer.f_globals.get("__name__", "") for outer in stacks.walk(frame)][::-1]


def _serves_rpc() -> bool:
    """RPC runs the user's functions on native threads."""
    rpc: Any = torch.distributed.rpc
    try:
        return bool(rpc.is_available() and rpc.get_worker_info())
    except RuntimeError:
        return False
