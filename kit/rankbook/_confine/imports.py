"""For finders that change a module as soon as it has been imported."""

from collections.abc import Callable
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any


def find_spec(name: str, path: Any, afterwards: Callable[[ModuleType], None]) -> ModuleSpec | None:
    if not (spec := PathFinder.find_spec(name, path)):
        return None
    loader: Any = spec.loader
    execute = loader.exec_module

    def execute_and_tell(module: ModuleType) -> None:
        del loader.exec_module
        execute(module)
        afterwards(module)

    loader.exec_module = execute_and_tell
    return spec
