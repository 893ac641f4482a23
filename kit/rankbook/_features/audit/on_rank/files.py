"""Keeps the twin from writing over what the ranks wrote outside its folder."""

import os
import sys
from pathlib import Path
from typing import Any

import torch

from rankbook._rank.compat.patches import patch

# Python's audit events that destroy a file, each with the place of its path among the arguments.
_DESTROYS = {"open": 0, "os.rename": 1, "os.remove": 0, "os.truncate": 0, "shutil.rmtree": 0}
_CACHES = ("__pycache__", ".cache", "torchinductor_", ".triton")
_save = torch.save
_folder, _span = Path(), (0.0, 0.0)
# Why the current cell was stopped.
refused: list[str] = []


class WouldOverwrite(BaseException):
    """No `except Exception` of the program's may go on to write the rest of a checkpoint."""

    __module__ = "builtins"


def confine(folder: str, span: tuple[float, float]) -> None:
    """The ranks ran between those two times."""
    global _folder, _span
    if not any(_span):
        sys.addaudithook(_heard)
        patch("torch", "save", _save_inside)
    _folder, _span = Path(folder), span


def _save_inside(value: Any, f: Any, *args: Any, **kwargs: Any) -> None:
    if isinstance(f, str | os.PathLike):
        if not Path(f).parent.resolve().is_relative_to(_folder):
            f = _folder / Path(f).name
        if Path(f).is_symlink():
            Path(f).unlink()
    _save(value, f, *args, **kwargs)


def _heard(event: str, arguments: tuple[Any, ...]) -> None:
    if event not in _DESTROYS or (event == "open" and not arguments[2] & os.O_TRUNC):
        return
    if not isinstance(given := arguments[_DESTROYS[event]], str | bytes | os.PathLike):
        return
    path = Path(os.fsdecode(given)).resolve()
    if path.is_relative_to(_folder) or any(part.startswith(_CACHES) for part in path.parts):
        return
    if (path.is_file() or path.is_dir()) and _span[0] <= path.stat().st_mtime <= _span[1]:
        refused.append(f"it would have written over {path}")
        raise WouldOverwrite(f"{refused[-1]}. Give the program a relative path.")
