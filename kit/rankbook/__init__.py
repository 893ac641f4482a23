"""Learn and debug torch.distributed in a Jupyter notebook."""

import sys
from typing import TYPE_CHECKING, Any

if sys.platform == "win32":
    raise ImportError(
        "rankbook needs POSIX signals and process groups, which Windows lacks. Install WSL2 with "
        "`wsl --install`, and install and run rankbook in its shell."
    )

from rankbook._core.findings import Finding
from rankbook._core.records import Call, CellError, CellResult, MemorySample, Snapshot
from rankbook._lab import Lab
from rankbook._notebook.plan_magic import register as _register
from rankbook._notebook.start import start
from rankbook._version import __version__

if TYPE_CHECKING:
    from rankbook._features.exercises.check import check_exercise
    from rankbook._features.memory.log import log_memory, read_memory_log
    from rankbook._features.plan.result import Plan, Plans
    from rankbook._features.plan.run import plan
    from rankbook._features.recording.live.view import explain
    from rankbook._features.recording.start import record
    from rankbook._features.recording.view import read_recording
    from rankbook._features.sweep.result import Sweep
    from rankbook._notebook.explore import explore

__all__ = [
    "Call",
    "CellError",
    "CellResult",
    "Finding",
    "Lab",
    "MemorySample",
    "Plan",
    "Plans",
    "Snapshot",
    "Sweep",
    "__version__",
    "check_exercise",
    "explain",
    "explore",
    "log_memory",
    "plan",
    "read_memory_log",
    "read_recording",
    "record",
    "start",
]

# These bring in ipywidgets or plotly, which a start should not wait for.
_LAZY = {
    "Plan": "_features.plan.result",
    "Plans": "_features.plan.result",
    "Sweep": "_features.sweep.result",
    "check_exercise": "_features.exercises.check",
    "explain": "_features.recording.live.view",
    "explore": "_notebook.explore",
    "log_memory": "_features.memory.log",
    "plan": "_features.plan.run",
    "read_memory_log": "_features.memory.log",
    "read_recording": "_features.recording.view",
    "record": "_features.recording.start",
}
_register()


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'rankbook' has no attribute {name!r}")
    import importlib

    return getattr(importlib.import_module(f"rankbook.{_LAZY[name]}"), name)


def __dir__() -> list[str]:
    return __all__
