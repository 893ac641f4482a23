"""Reads the stack of a call in one walk, and judges each chain of callers only once.

Every call looks at every frame again, so a trail never stands for a stack that differs.
"""

import copy
import itertools
from types import CodeType, FrameType

import torch

from rankbook._rank import stacks
from rankbook._rank.compat import autograd, compiled, units

MAX_TRAILS = 16_384
_OPTIMIZER = torch.optim.Optimizer.profile_hook_step.__code__.co_filename
_CLIPPING = ("clip_grad_norm_", "_get_total_norm")
_made = itertools.count(1)


class Trail:
    """What follows from the functions that a call is inside, from the innermost to some caller."""

    def __init__(self) -> None:
        # The outermost function's, which is kept so that no other code gets its id.
        self.code: CodeType | None = None
        # By the id of their code, since a code's hash goes through all that it holds.
        self.callers: dict[int, Trail] = {}
        # By the instruction that the user's frame is at.
        self.origins: dict[int, stacks.Origin] = {}
        # Whether `follow` keeps the outermost frame, and whether it need look no further.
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

    def extend(self, code: CodeType) -> "Trail":
        if next(_made) % MAX_TRAILS == 0:
            forget()
        trail = copy.copy(self)
        trail.code, trail.callers, trail.origins, trail.keeps = code, {}, {}, False
        if self.user is None:
            trail._approach(code)
        if not self.placed:
            trail._place(code.co_name, code.co_filename)
        trail.kept += trail.keeps
        trail.complete = trail.placed and trail.user is not None
        self.callers[id(code)] = trail
        return trail

    def _keep(self) -> int:
        self.keeps = True
        return self.kept

    def _approach(self, code: CodeType) -> None:
        part = stacks.owner(code.co_filename)
        self.traced = self.traced or compiled.is_graph(code.co_filename)
        if part == "user":
            self.user = self._keep()
        elif part == "functional" and "group" in code.co_varnames:
            self.functional += (self._keep(),)
        elif part == "plumbing" and code.co_name == "wrapper":
            self.arguments = self._keep()
        elif part == "c10d":
            self.arguments, self.in_c10d = None, True

    def _place(self, function: str, file: str) -> None:
        if function in ("<module>", autograd.BACKWARD):
            self.placed = True
        elif function == autograd.MODULE_CALL:
            self.module, self.phase, self.placed = self._keep(), self.phase or "forward", True
        elif function == "forward":
            self.phase = self.phase or "forward"
        elif function in units.FSDP_METHODS:
            self.units += (self._keep(),)
        # torch's decorators call their function "wrapper".
        elif function in _CLIPPING or (function == "wrapper" and file == _OPTIMIZER):
            self.phase = self.phase or "optimizer"
        # Inductor calls a graph "call".
        if self.graph is None and function in ("forward", "call") and compiled.is_graph(file):
            self.graph = self._keep()


_start = Trail()


def forget() -> None:
    _start.callers.clear()


def follow(innermost: FrameType | None) -> tuple[stacks.Origin, Trail, list[FrameType]]:
    """A call's origin, its trail, and the frames that the trail's numbers refer to."""
    frame, trail, kept = innermost, _start, []
    while frame is not None and not trail.complete:
        trail = trail.callers.get(id(frame.f_code)) or trail.extend(frame.f_code)
        if trail.keeps:
            kept.append(frame)
        frame = frame.f_back
    at = 0 if trail.user is None else kept[trail.user].f_lasti
    if trail.traced or (origin := trail.origins.get(at)) is None:
        origin = trail.origins[at] = stacks.origin(innermost)
    return origin, trail, kept
