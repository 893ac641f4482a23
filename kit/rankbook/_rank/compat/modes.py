"""A dispatch mode. Import it only where the probe for "memory" holds."""

from collections.abc import Callable
from typing import Any

from torch.utils._python_dispatch import TorchDispatchMode


class ResultMode(TorchDispatchMode):
    """Shows `observe` the result of every operator."""

    supports_higher_order_operators = True

    def __init__(self, observe: Callable[[Any], None]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.observe = observe

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # Otherwise the first use imports dynamo, which takes seconds.
        return False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        # Otherwise torch.compile silently runs eagerly from then on.
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(hasattr(kind, "__tensor_flatten__") for kind in types):
            # Let a DTensor or the like unwrap itself; the plain operators come back here.
            return NotImplemented
        result = func(*args, **(kwargs or {}))
        self.observe(result)
        return result
