"""Catches the commonest small call, a blocking `dist.all_reduce` on the CPU, before the dispatcher.

Crossing from the dispatcher into Python and back takes a third as long as such a call itself. For
a plain tensor with nobody listening, all that torch's own kernel does is pass it to the backend.
"""

import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from rankbook._rank.compat.dispatcher import Operator, Request, Tensors
from rankbook._rank.compat.patches import patch
from rankbook._rank.compat.tensors import hide_from_dynamo

_C: Any = torch._C
_CPU = torch.device("cpu")


def install(on_call: Callable[[Request], None]) -> None:
    group_class: Any = dist.ProcessGroup
    usual, backend_of = group_class.allreduce, group_class._get_backend
    operator, caller = Operator("allreduce_"), inspect.unwrap(dist.all_reduce).__code__
    names = {op: name for name, op in dist.ReduceOp.RedOpType.__members__.items()}
    plain_keys = _C._dispatch_keys(torch.empty(0)).raw_repr()

    class AllReduce(Request):
        __slots__ = ("options",)

        def __init__(self, group: dist.ProcessGroup, tensors: Tensors, options: Any) -> None:
            self.operator, self.group, self.options = operator, group, options
            self.inputs = self.outputs = tensors
            self.result, self.over = None, False

        def get(self, name: str, default: Any = None) -> Any:
            return False if name == "async_op" else default

        def reduce_op(self) -> str:
            return names[self.options.reduceOp.op]

        def forward(self, group: dist.ProcessGroup) -> Any:
            self.result = backend_of(group, _CPU).allreduce(self.inputs, self.options)
            return self.result

        def forget_work(self) -> None:
            self.result = None

    def is_plain(tensors: Tensors, options: Any) -> bool:
        return (
            not options.asyncOp
            and type(tensor := tensors[0]) is torch.Tensor
            and not tensor.requires_grad
            and _C._dispatch_keys(tensor).raw_repr() == plain_keys
            and not (_C._len_torch_dispatch_stack() or _C._autograd._profiler_enabled())
        )

    def allreduce(group: Any, *args: Any, **kwargs: Any) -> Any:
        if sys._getframe(1).f_code is caller and type(group) is group_class and is_plain(*args):
            on_call(request := AllReduce(group, *args))
            # As after a blocking call on NCCL, the caller takes None for a work that is over.
            return None if request.over else request.result
        return usual(group, *args, **kwargs)

    hide_from_dynamo(allreduce)
    patch("torch.distributed.ProcessGroup", "allreduce", allreduce)
