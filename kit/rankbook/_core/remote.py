"""Names functions that run on the ranks, which the notebook cannot import without torch.

    if TYPE_CHECKING:
        from rankbook._rank import values
    else:
        values = RemoteModule("rankbook._rank.values")

mypy then checks a job's arguments and its result against the function itself.
"""

import importlib
from typing import Any


class Remote:
    """Stands for a function, which is imported when it is called."""

    def __init__(self, module: str, name: str) -> None:
        self.module, self.name = module, name

    def __call__(self, *args: Any) -> Any:
        return getattr(importlib.import_module(self.module), self.name)(*args)


class RemoteModule:
    def __init__(self, module: str) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Remote:
        if name.startswith("_"):
            raise AttributeError(name)
        return Remote(self._module, name)
