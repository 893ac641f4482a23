"""The user's own files: including those that were named, and noticing those that were not."""

import ast
import os
from pathlib import Path
from types import ModuleType
from typing import Any

from rankbook._cluster.history.entry import Entry
from rankbook._cluster.history.modules import MAX_BYTES, find_local, locate, read_source
from rankbook._core import source
from rankbook._core.text import bytes_label
from rankbook._features.report.model import FOLDER


def included(include: Any, path: list[str]) -> dict[str, Path]:
    """The files by their place in the report, from modules, their names or their paths."""
    files: dict[str, Path] = {}
    for item in [include] if isinstance(include, str | Path | ModuleType) else include:
        name = item.__name__ if isinstance(item, ModuleType) else str(item).strip()
        found = _find(item, name, path).absolute()
        sources = sorted(found.rglob("*.py")) if found.is_dir() else [found]
        if not sources or not all(file.suffix == ".py" and file.is_file() for file in sources):
            raise ValueError(
                f"include= takes local Python modules, and there is none called {name!r} in "
                f"{Path.cwd()} or on sys.path. Send a data file beside the report."
            )
        files |= {file.relative_to(found.parent).as_posix(): file for file in sources}
    if (size := sum(file.stat().st_size for file in files.values())) > MAX_BYTES:
        raise ValueError(
            f"The included modules come to {bytes_label(size)}, and a report can hold "
            f"{bytes_label(MAX_BYTES)}. Include fewer, or say in the issue how to install them."
        )
    return files


def as_they_ran(
    files: dict[str, Path], kept: dict[Path, str], began: float
) -> tuple[list[tuple[str, str]], list[str], list[str]]:
    """Each file's place and text; the edited ones whose earlier text was `kept`, and the others."""
    modules, restored, lost = [], [], []
    for name, file in files.items():
        then = kept.get(file.resolve())
        modules.append((name, read_source(file) if then is None else then))
        if then is None and file.stat().st_mtime > began:
            lost.append(name)
        elif then is not None and not _reads(file, then):
            restored.append(name)
    return modules, restored, lost


def _reads(file: Path, text: str) -> bool:
    try:
        return read_source(file) == text
    except (SyntaxError, ValueError):
        return False


def left_behind(
    cells: list[Entry], modules: list[tuple[str, str]], path: list[str]
) -> list[tuple[str, str]]:
    """The name of each local module and data file that the program needs, and a sentence."""
    codes = dict.fromkeys([*(cell.code for cell in cells), *(text for _, text in modules)])
    imported = {name for code in codes for name in source.imports(code)}
    carried = {name.partition("/")[0].removesuffix(".py") for name, _ in modules}
    carried |= {cell.name.removesuffix(".py") for cell in cells if cell.script}
    notes = [
        (name, f'`{name}` is a local module and is not included. Add it: include=["{name}"].')
        for name in sorted(imported - carried - {"torch", "rankbook"})
        if find_local(name, path)
    ]
    nodes = [node for code in codes for node in source.nodes(code)]
    texts = [node.value for node in nodes if isinstance(node, ast.Constant)]
    texts += [word.rpartition("=")[2] for c in cells if c.script for word in c.script.argv[1:]]
    names = sorted(filter(_is_data, {text for text in texts if isinstance(text, str)}))
    return notes + [(name, f"`{name}` is on disk and is not included.") for name in names]


def _find(item: Any, name: str, path: list[str]) -> Path:
    if isinstance(item, ModuleType):
        if "." not in name and getattr(item, "__file__", None):
            return Path(getattr(item, "__path__", [str(item.__file__)])[0])
    elif "/" in name or Path(name).is_file():
        return Path(name).expanduser()
    # A submodule cannot be imported without its package.
    return locate(name.partition(".")[0], path) or Path(name)


def _is_data(text: str) -> bool:
    if not text.strip("./~ ") or text.startswith(("/dev/", "/proc/", "/sys/", FOLDER)):
        return False
    # Unlike pathlib, os.path takes any string without raising.
    path = os.path.expanduser(text)  # noqa: PTH111
    return os.path.isfile(path) or ("/" in text[1:] and os.path.isdir(path))  # noqa: PTH112, PTH113
