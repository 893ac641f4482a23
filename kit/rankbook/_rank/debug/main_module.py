"""The module in which a script runs, as `python train.py` or `python -m package.train` makes it."""

import importlib
import importlib.util
import sys
from types import ModuleType

from rankbook._core.protocol import Script


def create(file: str, script: Script | None) -> ModuleType:
    # multiprocessing gives a spawned worker this name, so the `__main__` guard is skipped.
    module = ModuleType("__mp_main__" if script and script.call else "__main__")
    if script:
        module.__file__ = file
    if script and script.module:
        module.__spec__ = importlib.util.spec_from_file_location(script.module, file)
        module.__package__ = script.module.rpartition(".")[0]
    return module


def enter(module: ModuleType, file: str, script: Script) -> list[str]:
    """Make it the main module, and its own modules importable. Returns its `sys.argv`."""
    sys.modules["__main__"] = sys.modules[module.__name__] = module
    root = str(script.root(file))
    # An installed package must not come before the standard library.
    if not (script.module and root in sys.path):
        sys.path.insert(0, root)
    return [file if script.module else script.argv[0], *script.argv[1:]]


def import_package(module: ModuleType) -> None:
    if module.__package__:
        importlib.import_module(module.__package__)
