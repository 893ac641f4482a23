"""Dispatch modes. Import them only where the probe for "memory" or "buckets" holds."""

from collections.abc import Callable
from typing import Any

from torch.utils._python_dispatch import TorchDispatchMode


class _Mode(TorchDispatchMode):
    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # Otherwise the first use imports dynamo, which takes seconds.
        return False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        # Otherwise torch.compile silently runs eagerly from then on.
        return True


class NoZeros(_Mode):
    """Notes each operator's first argument, and gives an empty tensor for it."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.originals: list[Any] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.originals.append(args[0])
        return args[0].new_empty(0)


class ResultMode(_Mode):
    """Shows `observe` every operator, with its arguments and its result."""

    def __init__(self, observe: Callable[[Any, Any, Any], None]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.observe = observe

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(hasattr(kind, "__tensor_flatten__") for kind in types):
            # Let a DTensor or the like unwrap itself; the plain operators come back here.
            self.observe(func, args, None)
            return NotImplemented
        result = func(*args, **(kwargs or {}))
        self.observe(func, args, result)
        return result
