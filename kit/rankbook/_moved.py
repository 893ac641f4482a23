"""Keeps the module names that stored files hold: pickles of results, and reports that push one."""

import importlib
import sys
import types
from importlib.machinery import ModuleSpec
from typing import Any

MOVED = {
    "_records": "_core.records",
    "_protocol": "_core.protocol",
    "_memory_log": "_features.memory.log",
    "_sweep": "_features.sweep",
    "_sweep.result": "_features.sweep.result",
    "_sweep_curves": "_features.sweep.curves",
    "_figures": "_plot",
    "_figures.theme": "_plot.theme",
    "_notebook.exercise": "_features.exercises",
    "_notebook.exercise.verdict": "_features.exercises.verdict",
}


class Finder:
    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        moved = name.startswith("rankbook.") and name.removeprefix("rankbook.") in MOVED
        return ModuleSpec(name, self, is_package=True) if moved else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        """An ordinary module will do."""

    def exec_module(self, module: types.ModuleType) -> None:
        home = f"rankbook.{MOVED[module.__name__.removeprefix('rankbook.')]}"
        vars(module)["__getattr__"] = lambda name: getattr(importlib.import_module(home), name)


sys.meta_path.insert(0, Finder())
