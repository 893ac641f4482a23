"""Notes over how many elements the program takes each mean, norm or softmax.

One that covers fewer on a rank than in the reference run goes by that rank's shard alone.
"""

import math
import sys
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from rankbook._features.audit.on_rank.reading import tensors_in
from rankbook._features.audit.records import Aggregate, Log
from rankbook._rank import stacks

MAX_AGGREGATES = 512
_TOTALS = {"sum", "mean", "var", "std", "var_mean", "std_mean", "norm", "linalg_vector_norm"}
_TOTALS |= {"max", "min", "amax", "amin", "median", "logsumexp", "argmax"}
# These keep their input's shape. Each has the place of its `dim`, and the default.
_ALONG = {"softmax": (1, -1), "log_softmax": (1, -1), "cumsum": (1, -1), "normalize": (2, 1)}
_OTHERS = {"layer_norm", "rms_norm", "cross_entropy"}


class Aggregates:
    def __init__(self, log: Log) -> None:
        self.log = log
        # By tensor, the aggregates that it is made of, as long as it is about their size.
        self.made_of: Any = WeakIdKeyDictionary()

    def passed(self, name: str, args: Any, kwargs: Any, result: Any, in_model: bool) -> None:
        """An operator has run."""
        known = name in _TOTALS or name in _ALONG or name in _OTHERS
        if not (known or self.made_of) or self.log.steps[0].backwards:
            return
        given, made = tensors_in((args, kwargs)), tensors_in(result)
        if not (given and made) or any(each.is_nested for each in given):
            return
        earlier = {each: t.numel() for t in given for each in self.made_of.get(t, ())}
        for each in earlier:
            each.used |= in_model or made[0].requires_grad
        own = [each for each, size in earlier.items() if made[0].numel() <= 2 * len(given) * size]
        over = _over(name, args, kwargs, given[0], made[0]) if known else 0
        if over > 1 and len(self.log.aggregates) < MAX_AGGREGATES:
            place, order = stacks.place(sys._getframe()), len(self.log.steps[0].seen)
            used = in_model or made[0].requires_grad
            self.log.aggregates.append(new := Aggregate(place, name, over, order, used))
            own += [new] * (name in _TOTALS)
        for tensor in made if own else ():
            self.made_of[tensor] = own

    def sent(self, given: list[torch.Tensor]) -> None:
        for tensor in given if self.made_of else ():
            for each in self.made_of.get(tensor, ()):
                each.sent = True


def _over(name: str, args: Any, kwargs: Any, given: torch.Tensor, made: torch.Tensor) -> int:
    if name in _TOTALS:
        # Each rank rightly sums up its own part of a loss.
        is_loss = name in ("sum", "mean") and made.requires_grad and not made.dim()
        return 0 if is_loss else given.numel() // (made.numel() or 1)
    if name in ("layer_norm", "rms_norm"):
        shape = args[1] if len(args) > 1 else kwargs["normalized_shape"]
        return shape if isinstance(shape, int) else math.prod(shape)
    if name in _ALONG and given.dim():
        place, default = _ALONG[name]
        dim = args[place] if len(args) > place else kwargs.get("dim")
        return given.shape[dim if isinstance(dim, int) else default]
    return given.shape[1] if name == "cross_entropy" and given.dim() > 1 else 0
