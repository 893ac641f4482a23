"""Tells from a stack what its thread waits for."""

import re

from rankbook._core.protocol import Frame
from rankbook._features.recording.live.spy import Stack

_C10D = "torch/distributed/distributed_c10d.py"
_MAKERS = {
    "torch/distributed/fsdp/": "FSDP",
    "torch/distributed/tensor/": "DTensor",
    "torch/distributed/checkpoint/": "a checkpoint",
    "torch/distributed/pipelining/": "a pipeline",
    "torch/nn/parallel/distributed.py": "DDP",
}
# They return at once, so a sample that finds a thread there has found no wait.
_QUICK = re.compile(r"get_|is_")
_DEVICE = re.compile(r"\b(cu|cuda|hip)[A-Z]\w+|libcuda\.|libamdhip")


def inside(stack: Stack) -> Stack:
    """The frames that the user's innermost has called."""
    last = max((index for index, frame in enumerate(stack) if frame.user), default=-1)
    return stack[last + 1 :]


def call_of(stack: Stack) -> tuple[str, dict[str, int]]:
    """The function of torch.distributed that the thread is in, and its peer and tag."""
    frames = inside(stack)
    frame = next((each for each in frames if each.file.endswith(_C10D)), None)
    if frame is None or _QUICK.match(name := frame.function.lstrip("_")):
        return "", {}
    given = {key: frame.values.get(key, "") for key in ("src", "dst", "tag")}
    numbers = {key: int(value) for key, value in given.items() if value.isdecimal()}
    if not numbers.get("tag"):
        numbers.pop("tag", None)
    maker = _maker(frames)
    return (f"{maker}'s {name}" if maker else name), numbers


def in_native_code(stack: Stack) -> bool:
    """Whether torch's C++ code may be waiting for peers, which no Python frame would show."""
    return not call_of(stack)[0] and all("/torch/" in frame.file for frame in inside(stack)[-1:])


def native_wait(stack: Stack) -> tuple[str, str]:
    """From a stack with native frames: the wait for peers, or else a remark."""
    frames = inside(stack)
    text = "\n".join(f"{frame.function} {frame.file}" for frame in frames)
    if "c10d::Reducer::finalize_backward" in text:
        return "DDP's gradient all_reduce during backward", ""
    if "c10d::" in text:
        maker = _maker(frames)
        return f"a call of {maker}" if maker else "the wait() of an async call", ""
    return "", "waiting for the device" * bool(_DEVICE.search(text))


def _maker(frames: Stack) -> str:
    found = (name for frame in frames for path, name in _MAKERS.items() if path in frame.file)
    return next(found, "")


def describe(stack: Stack) -> list[Frame]:
    """The user's frames, then the library's function that the last one called."""
    frames = [Frame(f.file, f.line, f.function, True) for f in stack if f.user]
    called = inside(stack)
    # With no code of the user's, as under `python -m package`, the innermost frame says the most.
    for frame in called[:1] if frames else called[-1:]:
        frames.append(Frame(frame.file, frame.line, frame.function, not frames))
    return frames
