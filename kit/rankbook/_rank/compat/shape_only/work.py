"""The FLOPs of an operator, by torch's own formulas, and the samples or tokens that it is given."""

import math
from typing import Any, NamedTuple

import torch
from torch.utils.flop_counter import flop_registry


class Work(NamedTuple):
    flops: int
    # "8", "16", "tf32", "32" or "64": what decides a device's speed.
    precision: str
    # For an operator that a model can begin with: "embedding", "linear" or "convolution".
    layer: str
    rows: int


def counts(func: Any) -> bool:
    name = func.overloadpacket.__name__
    return func.overloadpacket in flop_registry or name in ("embedding", "_grouped_mm")


def work_of(func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> Work:
    packet, name = func.overloadpacket, func.overloadpacket.__name__
    if name == "embedding":
        return Work(0, "16", name, args[1].numel())
    if packet in flop_registry:
        flops = flop_registry[packet](*args, **kwargs, out_val=result)
    else:
        # torch has no formula for the experts of a mixture. Offsets split one of the dimensions.
        left, right = args[0].shape, args[1].shape
        flops = (
            2 * math.prod(left[-2:]) * right[-1] * (left[0] if len(left) == len(right) == 3 else 1)
        )
    first = args[name in ("addmm", "baddbmm")]
    precision, convolves = str(8 * first.dtype.itemsize), "conv" in name
    backends: Any = torch.backends
    setting = backends.cudnn.conv if convolves else backends.cuda.matmul
    if precision == "32" and setting.fp32_precision == "tf32":
        precision = "tf32"
    if convolves:
        return Work(int(flops), precision, "convolution", len(first))
    layer = "linear" * name.endswith("mm")
    return Work(int(flops), precision, layer, math.prod(first.shape[:-1]))
