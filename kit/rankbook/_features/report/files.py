"""The user's own files: carrying those that were named, and noticing those that were not."""

import ast
import contextlib
import functools
import os
import site
import sys
import sysconfig
import tokenize
from collections.abc import Iterable
from importlib.machinery import PathFinder
from itertools import islice
from pathlib import Path
from types import ModuleType
from typing import Any

from rankbook._core.text import bytes_label
from rankbook._features.report import source
from rankbook._features.report.model import FOLDER, Entry

MAX_BYTES = 1 << 20
# Of one package, at a failure. A folder of data can bear the name of an import.
MAX_LOOKED_AT = 2000
_INSTALLED = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())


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
            f"The included modules come to {bytes_label(size)}, and a report carries "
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
        modules.append((name, _read(file) if then is None else then))
        if then is None and file.stat().st_mtime > began:
            lost.append(name)
        elif then is not None and not _reads(file, then):
            restored.append(name)
    return modules, restored, lost


def _reads(file: Path, text: str) -> bool:
    try:
        return _read(file) == text
    except (SyntaxError, ValueError):
        return False


def local_sources(names: Iterable[str], path: list[str], before: float) -> dict[Path, str]:
    """The text of the local modules among `names`, and of those that they import in turn."""
    texts: dict[Path, str] = {}
    waiting, seen, room = list(names), {"torch", "rankbook", *sys.stdlib_module_names}, MAX_BYTES
    while waiting:
        if (name := waiting.pop()) in seen:
            continue
        seen.add(name)
        if not (found := _local(name, path)):
            continue
        for file in [found, *islice(found.rglob("*"), MAX_LOOKED_AT)]:
            with contextlib.suppress(OSError, SyntaxError, ValueError):
                status = file.stat()
                if file.suffix == ".py" and status.st_size <= room and status.st_mtime <= before:
                    room -= status.st_size
                    # Interned, so that many failures hold one copy.
                    text = texts[file.resolve()] = sys.intern(_read(file))
                    waiting += _imports(text)
    return texts


@functools.lru_cache(256)
def _imports(text: str) -> frozenset[str]:
    return frozenset(source.imports(text))


def _local(name: str, path: list[str]) -> Path | None:
    found = _locate(name, path)
    return None if str(found).startswith(_INSTALLED) else found


def _read(file: Path) -> str:
    with tokenize.open(file) as stream:
        return stream.read()


def left_behind(
    cells: list[Entry], modules: list[tuple[str, str]], path: list[str]
) -> list[tuple[str, str]]:
    """The name of each local module and data file that the program needs, and a sentence."""
    codes = dict.fromkeys([*(cell.code for cell in cells), *(text for _, text in modules)])
    imported = {name for code in codes for name in source.imports(code)}
    carried = {name.partition("/")[0].removesuffix(".py") for name, _ in modules}
    carried |= {cell.name.removesuffix(".py") for cell in cells if cell.script}
    notes = [
        (name, f'`{name}` is a local module and is not carried. Add it: include=["{name}"].')
        for name in sorted(imported - carried - {"torch", "rankbook"})
        if _local(name, path)
    ]
    nodes = [node for code in codes for node in source.nodes(code)]
    texts = [node.value for node in nodes if isinstance(node, ast.Constant)]
    texts += [word.rpartition("=")[2] for c in cells if c.script for word in c.script.argv[1:]]
    names = sorted(filter(_is_data, {text for text in texts if isinstance(text, str)}))
    return notes + [(name, f"`{name}` is on disk and is not carried.") for name in names]


def _find(item: Any, name: str, path: list[str]) -> Path:
    if isinstance(item, ModuleType):
        if "." not in name and getattr(item, "__file__", None):
            return Path(getattr(item, "__path__", [str(item.__file__)])[0])
    elif "/" in name or Path(name).is_file():
        return Path(name).expanduser()
    # A submodule cannot be imported without its package.
    return _locate(name.partition(".")[0], path) or Path(name)


def _locate(name: str, path: list[str]) -> Path | None:
    """Without importing it."""
    PathFinder.invalidate_caches()
    spec = PathFinder.find_spec(name, path) if name else None
    found = spec and [*(spec.submodule_search_locations or []), spec.origin][0]
    return Path(found) if found else None


def _is_data(text: str) -> bool:
    if not text.strip("./~ ") or text.startswith(("/dev/", "/proc/", "/sys/", FOLDER)):
        return False
    # Unlike pathlib, os.path takes any string without raising.
    path = os.path.expanduser(text)  # noqa: PTH111
    return os.path.isfile(path) or ("/" in text[1:] and os.path.isdir(path))  # noqa: PTH112, PTH113
