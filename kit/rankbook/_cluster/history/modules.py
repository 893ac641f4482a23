"""Finds and reads the user's own modules, without importing them."""

import contextlib
import functools
import site
import sys
import sysconfig
import tokenize
from collections.abc import Iterable
from importlib.machinery import PathFinder
from itertools import islice
from pathlib import Path

from rankbook._core import source

MAX_BYTES = 1 << 20
# Of one package, at a failure. A folder of data can bear the name of an import.
MAX_LOOKED_AT = 2000
_INSTALLED = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())


def local_sources(names: Iterable[str], path: list[str], before: float) -> dict[Path, str]:
    """The text of the local modules among `names`, and of those that they import in turn."""
    texts: dict[Path, str] = {}
    waiting, seen, room = list(names), {"torch", "rankbook", *sys.stdlib_module_names}, MAX_BYTES
    while waiting:
        if (name := waiting.pop()) in seen:
            continue
        seen.add(name)
        if not (found := find_local(name, path)):
            continue
        for file in [found, *islice(found.rglob("*"), MAX_LOOKED_AT)]:
            with contextlib.suppress(OSError, SyntaxError, ValueError):
                status = file.stat()
                if file.suffix == ".py" and status.st_size <= room and status.st_mtime <= before:
                    room -= status.st_size
                    # Interned, so that many failures hold one copy.
                    text = texts[file.resolve()] = sys.intern(read_source(file))
                    waiting += _imports(text)
    return texts


def module_texts(files: Iterable[Path], before: float) -> dict[Path, str]:
    """Of those that have not changed since `before`."""
    texts = {}
    for file in islice(files, MAX_LOOKED_AT):
        with contextlib.suppress(OSError, SyntaxError, ValueError):
            if file.stat().st_mtime <= before:
                texts[file.resolve()] = sys.intern(read_source(file))
    return texts


@functools.lru_cache(256)
def _imports(text: str) -> frozenset[str]:
    return frozenset(source.imports(text))


def find_local(name: str, path: list[str]) -> Path | None:
    found = locate(name, path)
    return None if str(found).startswith(_INSTALLED) else found


def read_source(file: Path) -> str:
    with tokenize.open(file) as stream:
        return stream.read()


def locate(name: str, path: list[str]) -> Path | None:
    """Without importing it."""
    PathFinder.invalidate_caches()
    spec = PathFinder.find_spec(name, path) if name else None
    found = spec and [*(spec.submodule_search_locations or []), spec.origin][0]
    return Path(found) if found else None
