"""What a new tensor is for, as far as the stack that makes it tells."""

from types import FrameType
from typing import NamedTuple

from rankbook._rank import stacks
from rankbook._rank.compat import functions, tensors


class Purpose(NamedTuple):
    kind: str
    phase: str | None


def purpose(frame: FrameType | None, differentiable: bool) -> Purpose | None:
    """`differentiable` says that autograd follows an input. None if no memory is really taken."""
    phase = "backward" if tensors.backward_pass() >= 0 else None
    buffer, maker = False, ""
    for caller in stacks.walk(frame):
        code = caller.f_code
        if code.co_name == functions.BACKWARD:
            break
        if code.co_name == functions.MODULE_CALL:
            phase = phase or "forward"
            break
        if code.co_filename == functions.OPTIMIZER_FILE and code.co_name == functions.WRAPPER:
            phase = phase or "optimizer"
            break
        if code.co_name.startswith(functions.SHAPE_TRIAL):
            return None
        buffer |= code.co_filename.endswith(functions.FSDP_BUFFERS)
        if maker in ("", "kit", "plumbing"):
            maker = stacks.owner(code.co_filename)
    phase = phase or ("forward" if differentiable else None)
    if buffer or maker in ("DDP", "DDP gradient"):
        return Purpose("communication", phase)
    return Purpose("activations" if phase in ("forward", "backward") else "other", phase)
