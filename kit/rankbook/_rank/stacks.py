"""The one reader of Python stacks: whose code a frame is, and who made a call for the user."""

import ast
import contextlib
import copy
import gc
import inspect
import itertools
import os
import sys
import threading
import traceback
from collections.abc import Container, Iterator
from functools import lru_cache
from pathlib import Path
from types import CodeType, FrameType, TracebackType
from typing import NamedTuple

import torch

from rankbook._core.protocol import PACKAGE, Frame, is_users
from rankbook._core.records import Via
from rankbook._rank import clock
from rankbook._rank.compat import compiled, functions

_TORCH = f"{Path(torch.__file__).parent}/"
# Where `@deprecated` lives, which wraps such calls as `all_gather_into_tensor`.
_DEPRECATORS = ("typing_extensions.py", "warnings.py", "_py_warnings.py")
_MAKERS = {"FSDP", "DTensor", "checkpoint", "DeviceMesh", "functional", "DDP gradient", "join()"}
_MAKERS |= {"ZeroRedundancyOptimizer"}
_DDP_STAGES = {"__init__": "wrapping", "forward": "forward"}
_NOBODY, _DDP_GRADIENT = Via(), Via("DDP", "gradient")
MAX_CACHED_STACKS = 16_384
_cached = itertools.count(1)
# The threads that are holding the frames of others.
_readers: set[int] = set()
os.register_at_fork(after_in_child=_readers.clear)


class Origin(NamedTuple):
    file: str
    line: int
    via: Via
    # The user's own code made the call, with no library in between.
    direct: bool
    # It is `dist.send` or `dist.recv`, an async call with a wait straight after.
    awaited: bool = False
    # One of torch.distributed's own functions made it.
    in_python: bool = False


@lru_cache(maxsize=4096)
def owner(file: str) -> str:
    """'user', 'kit', a part of torch, or 'library'."""
    if file.startswith(PACKAGE):
        return "kit"
    if file.startswith(_TORCH):
        inside = file.removeprefix(_TORCH)
        return next((v for k, v in functions.PARTS.items() if inside.startswith(k)), "library")
    if is_users(file):
        return "user"
    return "plumbing" if Path(file).name in _DEPRECATORS else "library"


def walk(frame: FrameType | None) -> Iterator[FrameType]:
    """A frame and its callers, innermost first."""
    while frame is not None:
        yield frame
        frame = frame.f_back


def enclosing(frame: FrameType | None, names: Container[str]) -> FrameType | None:
    """The innermost frame, from this one on, whose function has one of these names."""
    while frame is not None and frame.f_code.co_name not in names:
        frame = frame.f_back
    return frame


def called_by_user(frame: FrameType | None) -> bool:
    """Whether the nearest code outside rankbook and torch's wrappers is the user's."""
    owners = (owner(outer.f_code.co_filename) for outer in walk(frame))
    return next((each for each in owners if each not in ("kit", "plumbing")), "") == "user"


def user_frames(frame: FrameType | None) -> list[FrameType]:
    """The frames of the user's own code, innermost first."""
    return [outer for outer in walk(frame) if owner(outer.f_code.co_filename) == "user"]


def origin(frame: FrameType | None) -> Origin:
    """The user's line behind a call, and the outermost part of torch that made it for them."""
    inner, names = frame, []
    while frame is not None and owner(file := (code := frame.f_code).co_filename) != "user":
        names.append((file, code.co_name))
        frame = frame.f_back
    if frame is None:
        return _origin("", 0, *names)[0]._replace(direct=False)
    found, depth = _origin(file, frame.f_lineno, *names)
    if depth is not None:
        graph = list(walk(inner))[depth]
        if traced := compiled.frames(frame, graph, graph.f_lineno):
            return found._replace(file=traced[-1].file, line=traced[-1].line)
    return found


@lru_cache(maxsize=1024)
def _origin(user: str, line: int, *between: tuple[str, str]) -> tuple[Origin, int | None]:
    """From the file and function of each frame inside the user's. Also which is a graph's."""
    via, graph = _NOBODY, None
    direct, awaited, in_python, backward, settled = True, False, False, False, False
    for depth, (file, function) in enumerate(between):
        part = owner(file)
        if part == "c10d":
            in_python = True
            awaited = awaited or function in ("send", "recv")
            if functions.OF_OBJECTS in function:
                via, direct = Via(function=function), False
        elif part not in ("kit", "plumbing"):
            direct = False
            graph = depth if compiled.is_graph(file) else graph
            backward = backward or part == "autograd"
            # Beyond a module's call, the frames belong to the code that runs the model.
            settled = settled or part == "module"
            if part in _MAKERS and not settled:
                via = _DDP_GRADIENT if part == "DDP gradient" else Via(part)
            elif part == "DDP" and not (settled or via.library == "join()"):
                via = Via("DDP", _DDP_STAGES.get(function, ""))
    if backward:
        # Outside a compiled graph, only DDP's reducer calls from C++ during backward.
        made = via or in_python or graph is not None
        via = (via if made else _DDP_GRADIENT)._replace(backward=True)
    return Origin(user, line, via, direct, awaited, in_python), graph


class CachedStack:
    """What follows from the functions that a call is inside, from the innermost to some caller."""

    def __init__(self) -> None:
        # The outermost function's, which is kept so that no other code gets its id.
        self.code: CodeType | None = None
        # By the id of their code, since a code's hash goes through all that it holds.
        self.callers: dict[int, CachedStack] = {}
        # By the instruction that the user's frame is at.
        self.origins: dict[int, Origin] = {}
        # Whether `read` returns the outermost frame, and whether it need look no further.
        self.keeps = self.complete = False
        # Among the kept frames: the user's, a module's call, a graph of torch.compile, and FSDP2's.
        self.user: int | None = None
        self.module: int | None = None
        self.graph: int | None = None
        self.units: tuple[int, ...] = ()
        # Inside the user's frame: the functional collectives that take a group, and the frame with
        # the arguments of the outermost function of torch.distributed, if there is either.
        self.functional: tuple[int, ...] = ()
        self.arguments: int | None = None
        self.in_c10d = False
        self.kept = 0
        self.phase: str | None = None
        # Callers further out say nothing of the module or the phase.
        self.placed = False
        # A graph lies inside the user's frame, and has lines of its own.
        self.traced = False

    def extend(self, code: CodeType) -> "CachedStack":
        if next(_cached) % MAX_CACHED_STACKS == 0:
            forget()
        stack = copy.copy(self)
        stack.code, stack.callers, stack.origins, stack.keeps = code, {}, {}, False
        if self.user is None:
            stack._note_library(code)
        if not self.placed:
            stack._note_phase(code.co_name, code.co_filename)
        stack.kept += stack.keeps
        stack.complete = stack.placed and stack.user is not None
        self.callers[id(code)] = stack
        return stack

    def _keep(self) -> int:
        self.keeps = True
        return self.kept

    def _note_library(self, code: CodeType) -> None:
        part = owner(code.co_filename)
        self.traced = self.traced or compiled.is_graph(code.co_filename)
        if part == "user":
            self.user = self._keep()
        elif part == "functional" and "group" in code.co_varnames:
            self.functional += (self._keep(),)
        elif part == "plumbing" and code.co_name == functions.WRAPPER:
            self.arguments = self._keep()
        elif part == "c10d":
            self.arguments, self.in_c10d = None, True

    def _note_phase(self, function: str, file: str) -> None:
        steps = function == functions.WRAPPER and file == functions.OPTIMIZER_FILE
        if function in ("<module>", functions.BACKWARD):
            self.placed = True
        elif function == functions.MODULE_CALL:
            self.module, self.phase, self.placed = self._keep(), self.phase or "forward", True
        elif function == "forward":
            self.phase = self.phase or "forward"
        elif function in functions.FSDP_METHODS:
            self.units += (self._keep(),)
        elif steps or function in functions.CLIPPING:
            self.phase = self.phase or "optimizer"
        # Inductor calls a graph "call".
        if self.graph is None and function in ("forward", "call") and compiled.is_graph(file):
            self.graph = self._keep()


_empty = CachedStack()


def forget() -> None:
    _empty.callers.clear()


def read(innermost: FrameType | None) -> tuple[Origin, CachedStack, list[FrameType]]:
    """A call's origin, its cached stack, and the frames that the latter's numbers refer to.

    Each chain of callers is interpreted only once. Every frame is still looked at on every call, so
    the cache never answers for a stack that differs.
    """
    frame, stack, kept = innermost, _empty, []
    while frame is not None and not stack.complete:
        stack = stack.callers.get(id(frame.f_code)) or stack.extend(frame.f_code)
        if stack.keeps:
            kept.append(frame)
        frame = frame.f_back
    at = 0 if stack.user is None else kept[stack.user].f_lasti
    if stack.traced or (found := stack.origins.get(at)) is None:
        found = stack.origins[at] = origin(innermost)
    return found, stack, kept


@contextlib.contextmanager
def other_threads() -> Iterator[dict[int, FrameType]]:
    """The innermost frame of every other thread, by its id.

    The collector is held off meanwhile: it could run a destructor that releases the GIL while
    Python 3.11 is building another thread's frame object, which crashes the process.
    """
    with _uncollected():
        _readers.add(threading.get_ident())
        frames = sys._current_frames()
        try:
            # Our own frame would close a cycle, which would keep the others' tensors alive.
            del frames[threading.get_ident()]
            yield frames
        finally:
            frames.clear()
            _readers.discard(threading.get_ident())


def await_readers() -> None:
    """A frame that another thread is reading keeps its tensors, even after it has returned."""
    clock.holds_within(0.25, lambda: _readers <= {threading.get_ident()})


def parse(source: str | bytes, file: str = "<unknown>") -> ast.Module:
    """Python 3.11 fails a parse if the collector lets in another thread's, such as a poll's."""
    with _uncollected():
        return ast.parse(source, file)


@contextlib.contextmanager
def _uncollected() -> Iterator[None]:
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collecting:
            gc.enable()


@contextlib.contextmanager
def main_thread() -> Iterator[FrameType | None]:
    with other_threads() as frames:
        yield frames.get(threading.main_thread().ident or 0)


def user_frame(frame: FrameType | None) -> FrameType | None:
    while frame is not None and owner(frame.f_code.co_filename) != "user":
        frame = frame.f_back
    return frame


def named_tensors(frame: FrameType | None) -> list[torch.Tensor]:
    """Those that the user's innermost frame has as locals or names, and their gradients."""
    while frame is not None and owner(frame.f_code.co_filename) != "user":
        frame = frame.f_back
    if frame is None:
        return []
    scope = frame.f_globals
    values = [*map(scope.get, frame.f_code.co_names)]
    if (own := frame.f_locals) is not scope:
        values += own.values()
        if type(own) is dict and frame.f_code.co_flags & inspect.CO_OPTIMIZED:
            # Before Python 3.13 this is a copy, which would keep the function's tensors alive.
            own.clear()
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
            try:
                if value.is_leaf and (gradient := value.grad) is not None:
                    found.append(gradient)
            except RuntimeError:  # See `tensors.is_leaf`.
                continue
    return found


def place(frame: FrameType | None) -> tuple[str, int]:
    found = user_frame(frame)
    return (found.f_code.co_filename, found.f_lineno) if found else ("", 0)


def outermost_place(frame: FrameType) -> tuple[str, int]:
    """The innermost line of the user's that is not inside a module's forward."""
    own = [f for f in reversed(describe(frame)) if f.user and f.function != "forward"]
    return (own[0].file, own[0].line) if own else ("", 0)


def describe(start: FrameType | TracebackType | None) -> list[Frame]:
    """The user's frames, outermost first, then the library function that the last one called."""
    if isinstance(start, FrameType):
        entries = [(frame, frame.f_lineno) for frame in walk(start)][::-1]
    else:
        entries = list(traceback.walk_tb(start))
    frames: list[Frame] = []
    callee = user = None
    for frame, line in entries:
        code = frame.f_code
        part = owner(code.co_filename)
        if part == "user":
            frames.append(Frame(code.co_filename, line, code.co_name, True))
            callee, user = None, frame
        elif user and compiled.is_graph(code.co_filename):
            frames[-1:] = compiled.frames(user, frame, line) or frames[-1:]
        elif frames and not callee and part not in ("kit", "plumbing", "module"):
            module = frame.f_globals.get("__name__", "")
            callee = Frame(module, line, code.co_qualname, False)
    return [*frames, callee] if callee else frames


def last_user_frame(error: BaseException) -> FrameType | None:
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    return next((f for f in reversed(frames) if owner(f.f_code.co_filename) == "user"), None)
