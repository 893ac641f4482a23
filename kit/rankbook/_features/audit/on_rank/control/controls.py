"""What an audit changes in its own runs: dropout is off, and BatchNorm sees each rank's rows."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch

from rankbook._features.audit.config import RunConfig
from rankbook._features.audit.on_rank.reading import RECURRENT
from rankbook._features.audit.records import Log
from rankbook._rank.compat import tensors

# Where each takes its `dropout_p`.
_ATTENTION = {"scaled_dot_product_attention": 4, "multi_head_attention_forward": 10}
_UNKNOWN_ROWS = "BatchNorm's rows could not be traced back to the ranks that had them"


def is_dropout(name: str, args: Any) -> bool:
    """Stochastic depth draws its mask with `bernoulli_`, and then divides by the mean."""
    if name == "bernoulli_":
        return len(args) == 2 and isinstance(args[1], float) and args[0].is_floating_point()
    return "dropout" in name


class RunControls:
    def __init__(self, log: Log, config: RunConfig) -> None:
        self.log, self.config = log, config
        # The rank that had each row of the current batch, if that is known.
        self.owners: list[int] | None = None

    def enter(self, rows: list[float]) -> None:
        step = len(self.log.steps) - 1
        known = self.config.owners[step] if step < len(self.config.owners) else {}
        if not all(row in known for row in rows):
            self.owners = None
            return
        # A sample that two ranks had goes to each in turn.
        turns = [self.log.steps[-1].rows.count(row) if len(known[row]) > 1 else 0 for row in rows]
        self.owners = [
            known[row][(turn + (len(known[row]) > 1 and rows[:at].count(row))) % len(known[row])]
            for at, (row, turn) in enumerate(zip(rows, turns, strict=True))
        ]

    def apply(
        self, name: str, func: Any, args: Any, kwargs: Any, module: str
    ) -> Callable[[], Any] | None:
        """What to do in place of this call, if anything. `module` is the class that makes it."""
        if name == "batch_norm" and kwargs.get("training") and self.config.batch_norms:
            in_backward = tensors.backward_pass() != -1
            if module in self.config.batch_norms or in_backward:
                return lambda: self._batch_norm(func, args, kwargs)
        if not self.config.no_dropout:
            return None
        if is_dropout(name, args):
            given = [*args, *kwargs.values()][0]
            return lambda: given.fill_(args[1]) if name == "bernoulli_" else given
        if name in RECURRENT:
            return lambda: func(*(0.0 if type(each) is float else each for each in args), **kwargs)
        if (position := _ATTENTION.get(name)) is None:
            return None
        if len(args) > position:
            return lambda: func(*args[:position], 0.0, *args[position + 1 :], **kwargs)
        return lambda: func(*args, **kwargs | {"dropout_p": 0.0})

    def _batch_norm(self, func: Any, args: Any, kwargs: Any) -> Any:
        """DDP gives every rank rank 0's running statistics, so only its rows update them."""
        values, *statistics = args
        if not self.owners or len(values) % len(self.owners):
            self.log.uncontrolled.setdefault(len(self.log.steps) - 1, _UNKNOWN_ROWS)
            return func(*args, **kwargs)
        rows, each = defaultdict(list), len(values) // len(self.owners)
        for row in range(len(values)):
            rows[self.owners[row // each]].append(row)
        parts = [
            func(values[own], *((None, None) if rank else statistics), **kwargs)
            for rank, own in rows.items()
        ]
        order = torch.tensor([row for own in rows.values() for row in own]).argsort()
        return torch.cat(parts)[order.to(values.device)]
