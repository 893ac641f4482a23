"""Looking at tensors without the user's modes, or rankbook's own, noticing."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter
from typing import Any

import torch

from rankbook._rank import clock
from rankbook._rank.compat.probes import supports

# The function with which torch.distributions draws from a gamma distribution.
GAMMA = "_standard_gamma"
# The mode behind `with torch.device(...)` and `set_default_device`.
DEVICE_CONTEXT = "torch.utils._device.DeviceContext"


def leaves(tree: Any) -> list[Any]:
    return list(torch.utils._pytree.tree_leaves(tree))


class unobserved:  # noqa: N801
    """Inside, no mode sees an operator, and autograd records none.

    It is entered at every call, and a generator around `torch.no_grad` takes five times as long.
    """

    __slots__ = ("dispatch", "functions", "grad")

    def __enter__(self) -> None:
        self.functions = torch._C.DisableTorchFunction()
        self.functions.__enter__()
        self.dispatch = torch._C._DisableTorchDispatch()
        self.dispatch.__enter__()
        self.grad = torch.is_grad_enabled()
        torch._C._set_grad_enabled(False)

    def __exit__(self, *error: Any) -> None:
        torch._C._set_grad_enabled(self.grad)
        self.dispatch.__exit__(*error)
        self.functions.__exit__(*error)


def no_functions() -> contextlib.AbstractContextManager[Any]:
    """Inside, no `__torch_function__` is called, not even a mode's."""
    return torch._C.DisableTorchFunction()


# Inside, tensor subclasses' `__torch_function__` is not called.
plain_functions: Callable[[], contextlib.AbstractContextManager[Any]] = getattr(
    torch._C, "DisableTorchFunctionSubclass", contextlib.nullcontext
)


def is_innermost(mode: object) -> bool:
    """Whether this `TorchFunctionMode` is the one that was entered last."""
    return supports("function modes") and torch.overrides._get_current_function_mode() is mode


def is_leaf(tensor: torch.Tensor) -> bool:
    """torch refuses to say for a view from `split` whose base has been written to since."""
    try:
        return tensor.is_leaf
    except RuntimeError:
        return False


# With its base's dtype, all that describes a call's tensor, unless it `may_be_complex`.
traits, base = attrgetter("shape", "dtype", "device", "layout"), attrgetter("_base")


def version(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else int(tensor._version)


def may_be_complex(tensor: torch.Tensor) -> bool:
    """Whether `as_given` could change a tensor with these `traits`."""
    return tensor._base is not None and tensor._base.is_complex() and tensor.shape[-1:] == (2,)


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    """A DTensor's shard, with no operator run."""
    return getattr(tensor, "_local_tensor", tensor)


def plain_parts(tensor: Any) -> list[torch.Tensor]:
    """The tensors inside a wrapper such as DTensor, or else the tensor itself."""
    if not hasattr(type(tensor), "__tensor_flatten__"):
        return [tensor]
    inner = [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
    return [part for each in inner if isinstance(each, torch.Tensor) for part in plain_parts(each)]


def is_fake(tensor: torch.Tensor) -> bool:
    return hasattr(tensor, "fake_mode")


def as_given(tensor: torch.Tensor) -> torch.Tensor:
    """Undo the `view_as_real` with which torch.distributed passes on a complex tensor."""
    base = tensor._base
    if base is not None and base.is_complex() and tensor.shape[-1:] == (2,):
        if tensor.is_complex():
            return tensor
        with contextlib.suppress(RuntimeError):
            return torch.view_as_complex(tensor)
    return tensor


# A number that is the same all through one backward pass, and -1 outside.
backward_pass: Callable[[], int] = getattr(torch._C, "_current_graph_task_id", lambda: -1)


def uses(tensors: Sequence[Any]) -> int:
    return sum(tensor._use_count() for tensor in tensors)


def await_release(tensors: Sequence[torch.Tensor], before: int) -> None:
    """gloo's worker lets go of a call's tensors a moment after the call ends."""
    clock.holds_within(0.25, lambda: uses(tensors) <= before)


@contextlib.contextmanager
def beneath_other_modes(mode: object) -> Iterator[None]:
    """Enter a function mode whatever others are open, since those may be left first.

    Only the mode of `set_default_device` insists on the lowest place.
    """
    modes = _take_modes()
    default = getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None)
    modes.insert(int(bool(modes) and modes[0] is default), mode)
    _put_modes(modes)
    try:
        yield
    finally:
        _put_modes([each for each in _take_modes() if each is not mode])


def _take_modes() -> list[Any]:
    count = torch._C._len_torch_function_stack()
    return [torch._C._pop_torch_function_stack() for _ in range(count)][::-1]


def _put_modes(modes: list[Any]) -> None:
    for mode in modes:
        torch._C._push_on_torch_function_stack(mode)


def hide_from_dynamo(*functions: Callable[..., Any]) -> None:
    """Keep torch.compile from tracing these functions and whatever they call."""
    if supports("compile"):
        frames: Any = torch._C._dynamo.eval_frame
        skip = frames._FrameAction.SKIP
        for function in functions:
            frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))


def storage_address(value: object) -> int:
    """0 for anything that is not a tensor with memory of its own."""
    if isinstance(value, torch.Tensor) and has_storage(value):
        return value.untyped_storage().data_ptr()
    return 0


def has_storage(tensor: torch.Tensor) -> bool:
    """False for sparse, meta and fake tensors, and for wrappers such as DTensor."""
    if type(tensor) is torch.Tensor:
        return torch._C._has_storage(tensor) and not tensor.is_meta
    return (
        torch._C._has_storage(tensor)
        and not torch.nn.parameter.is_lazy(tensor)
        and not tensor.is_meta
        and not torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python)
    )
