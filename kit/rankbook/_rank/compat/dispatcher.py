"""Hooks into torch's dispatcher, which every collective passes, even those made from C++."""

import sys
from collections.abc import Callable
from functools import partial
from itertools import chain, compress
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist

from rankbook._rank.compat.patches import patch
from rankbook._rank.compat.tensors import hide_from_dynamo

Tensors = list[torch.Tensor]

# Operator: the op's name, and which arguments are its inputs and its outputs.
_OPERATORS: dict[str, tuple[str, int | None, int | None]] = {
    "broadcast_": ("broadcast", 0, 0),
    "reduce_": ("reduce", 0, 0),
    "allreduce_": ("all_reduce", 0, 0),
    "allreduce_coalesced_": ("all_reduce", 0, 0),
    "gather_": ("gather", 1, 0),
    "gather_into_tensor_": ("gather", 1, 0),
    "allgather_": ("all_gather", 1, 0),
    "_allgather_base_": ("all_gather", 1, 0),
    "allgather_coalesced_": ("all_gather", 1, 0),
    "allgather_into_tensor_coalesced_": ("all_gather", 1, 0),
    "scatter_": ("scatter", 1, 0),
    "reduce_scatter_": ("reduce_scatter", 1, 0),
    "_reduce_scatter_base_": ("reduce_scatter", 1, 0),
    "reduce_scatter_tensor_coalesced_": ("reduce_scatter", 1, 0),
    "alltoall_": ("all_to_all", 1, 0),
    "alltoall_base_": ("all_to_all", 1, 0),
    "send": ("send", 0, None),
    "recv_": ("recv", None, 0),
    "recv_any_source_": ("recv", None, 0),
    "barrier": ("barrier", None, None),
    "monitored_barrier_": ("barrier", None, None),
}
# The operators that take a list with a tensor for each member.
_LISTED = {"allgather_", "reduce_scatter_", "alltoall_"}
_REDUCE_OPS = {op.value: name for name, op in dist.ReduceOp.RedOpType.__members__.items()}
_native: Any = torch._C._distributed_c10d
_libraries: list[torch.library.Library] = []


class Operator:
    def __init__(self, name: str) -> None:
        overload = getattr(torch.ops.c10d, name).default
        self.redispatch = overload._handle.redispatch_boxed
        self.index = {arg.name: i for i, arg in enumerate(overload._schema.arguments)}
        self.group, self.reduce_op = self.index["process_group"], self.index.get("reduce_op")
        self.op, inputs, outputs = _OPERATORS[name]
        self.sides = (inputs,) if inputs == outputs else (inputs, outputs)
        self.listed = name in _LISTED
        # Only its root gives such a list.
        self.root_lists = name in ("gather_", "scatter_")
        self.monitored = name == "monitored_barrier_"
        self.returns_outputs = len(overload._schema.returns) > 1
        kinds = [str(arg.type) for arg in overload._schema.arguments]
        self.is_setting = ["Tensor" not in kind and "classes" not in kind for kind in kinds]
        self.hashable = {*compress(kinds, self.is_setting)} <= {"int", "bool"}


class Request:
    """One call's arguments. Ranks are those within the group.

    `caller` is None on a thread that runs only C++.
    """

    # It has no `__init__`, which would be one more Python call for every collective.
    __slots__ = (
        *("args", "caller", "group", "inputs", "keys", "operator", "outputs", "result", "settings"),
    )
    operator: Operator
    keys: Any
    args: tuple[Any, ...]
    caller: FrameType | None
    group: dist.ProcessGroup
    inputs: Tensors
    outputs: Tensors
    # Equal for two calls of an operator that differ only in their tensors and their group.
    settings: object
    result: Any

    def get(self, name: str, default: Any = None) -> Any:
        # The dispatcher leaves out trailing arguments that have their default value.
        index = self.operator.index.get(name)
        return default if index is None or index >= len(self.args) else self.args[index]

    def reduce_op(self) -> str | None:
        index = self.operator.reduce_op
        return None if index is None else _REDUCE_OPS.get(self.args[index].op(), "custom")

    def forward(self, group: dist.ProcessGroup) -> dist.Work | None:
        """Hand the call to the transport, on `group`."""
        args, operator = self.args, self.operator
        if group is not self.group:
            args = (*args[: operator.group], group.boxed(), *args[operator.group + 1 :])
        result = self.result = operator.redispatch(self.keys, *args)
        boxed = result[-1] if operator.returns_outputs else result
        return None if boxed is None else dist.Work.unbox(boxed)

    def forget_work(self) -> None:
        """Give the caller a work that is over, and holds no tensors."""
        self._give(finished_work())

    def substitute(self, future: Any) -> dist.Work:
        """Give the caller a work that ends with `future`."""
        return self._give(_native._create_work_from_future(future))

    def _give(self, work: dist.Work) -> dist.Work:
        boxed = work.boxed()
        self.result = (self.args[0], boxed) if self.operator.returns_outputs else boxed
        return work


def new_future(devices: list[torch.device]) -> Any:
    """Without the Python subclass, whose every method costs as much again."""
    return torch._C.Future(devices)


def finished_work() -> dist.Work:
    future = new_future([])
    future.set_result([])
    work: dist.Work = _native._create_work_from_future(future)
    return work


def _kernel(operator: Operator, below: Any, on_call: Callable[[Request], None]) -> Any:
    unbox = dist.ProcessGroup.unbox

    def intercept(keys: Any, *args: Any) -> Any:
        request = Request()
        request.operator, request.keys, request.args = operator, keys & below, args
        request.group, request.result = unbox(args[operator.group]), None
        try:
            request.caller = sys._getframe(1)
        except ValueError:
            request.caller = None
        sides = []
        for index in operator.sides:
            side = [] if index is None else args[index]
            if type(side) is not list:
                side = [side]
            elif side and type(side[0]) is list:
                side = [*chain(*side)]
            sides.append(side)
        request.inputs, request.outputs = sides[0], sides[-1]
        settings = tuple(compress(args, operator.is_setting))
        # As an attribute, the method is found only after an AttributeError.
        op = operator.reduce_op and args[operator.reduce_op]._get_method("op")()
        request.settings = settings if operator.hashable else repr(settings), op
        on_call(request)
        return request.result

    hide_from_dynamo(intercept)
    return intercept


def install(
    on_call: Callable[[Request], None],
    on_wait: Callable[[dist.Work | torch.Tensor, float | None, Callable[[], Any]], Any],
    on_known: Callable[[dist.Work, bool], Any],
) -> None:
    """`on_call` must forward each request. `on_wait` gets what is awaited, a timeout in seconds,
    and the wait itself. `on_known` is told when the user learns of a work's end another way,
    and whether that is by its future, for which it may return another."""
    select = torch._C.DispatchKey.BackendSelect
    below = torch._C._dispatch_keyset_full_after(select)

    library = torch.library.Library("c10d", "IMPL")
    for name in _OPERATORS:
        if hasattr(torch.ops.c10d, name):
            library.impl(
                name, _kernel(Operator(name), below, on_call), "BackendSelect", with_keyset=True
            )

    functional = torch.library.Library("_c10d_functional", "IMPL")
    waits = torch.ops._c10d_functional
    redispatch = waits.wait_tensor.default._handle.redispatch_boxed

    def wait_tensor(keys: Any, tensor: torch.Tensor) -> Any:
        return on_wait(tensor, None, lambda: redispatch(keys & below, tensor))

    def wait_tensors(keys: Any, tensors: Tensors) -> Any:
        for tensor in tensors:
            wait_tensor(keys, tensor)
        return waits.wait_tensors.default._handle.redispatch_boxed(keys & below, tensors)

    for kernel in (wait_tensor, wait_tensors):
        if hasattr(waits, kernel.__name__):
            functional.impl(kernel.__name__, kernel, "BackendSelect", with_keyset=True)
    _libraries.extend((library, functional))
    hide_from_dynamo(wait_tensor, wait_tensors)
    _watch_works(on_wait, on_known)


def is_installed() -> bool:
    return bool(_libraries)


def _watch_works(on_wait: Callable[..., Any], on_known: Callable[[dist.Work, bool], Any]) -> None:
    def wait(self: dist.Work, timeout: Any = None) -> Any:
        if timeout is None:
            return on_wait(self, None, partial(plain_wait, self))
        seconds = timeout.total_seconds() if hasattr(timeout, "total_seconds") else timeout
        # A work that was made from a future takes no timeout.
        limit = () if plain_completed(self) else (timeout,)
        return on_wait(self, seconds or None, lambda: plain_wait(self, *limit))

    def get_future(self: dist.Work) -> Any:
        future = plain_future(self)
        return on_known(self, True) or future

    def is_completed(self: dist.Work) -> Any:
        if completed := plain_completed(self):
            on_known(self, False)
        return completed

    for method in (wait, get_future, is_completed):
        patch("torch.distributed.Work", method.__name__, method)
    future_class: Any = torch._C.Future
    plain_future_wait = future_class.wait

    def future_wait(self: Any) -> Any:
        """This frame on its stack is what shows that a thread waits for a future."""
        return plain_future_wait(self)

    patch("torch._C.Future", "wait", future_wait)
    hide_from_dynamo(future_wait, wait, get_future, is_completed)


plain_wait = dist.Work.wait
plain_completed: Callable[[Any], bool] = dist.Work.is_completed
plain_future = dist.Work.get_future


def future_of(work: dist.Work) -> Any:
    """None if the work only ends in `wait()`."""
    try:
        return plain_future(work)
    except RuntimeError:
        return None


def failed(future: Any) -> bool:
    """For the future, if there is one, of a work that is over."""
    try:
        if future and future.done():
            future.value()
    except RuntimeError:
        return True
    return False


def has_error(work: Any) -> bool:
    """Whether a queued backend has reported an error or a timeout for the call."""
    try:
        result = work.get_future_result()
    except RuntimeError:  # Only NCCL's works have one.
        return False
    return bool(result.done() and result.value())


def has_network_error(backend: Any) -> bool:
    """Whether the first error that a queued backend's watchdog has seen was not a timeout."""
    try:
        return bool(backend.get_error().name == "COMM_ERROR")
    except (AttributeError, RuntimeError):  # Not every backend keeps one.
        return False


def has_run(work: dist.Work) -> bool:
    """NCCL's work is also "completed" after an error, while its kernel still waits for a peer."""
    return plain_completed(work) and not has_error(work)


def source_rank(work: dist.Work) -> int:
    return int(work._source_rank())
