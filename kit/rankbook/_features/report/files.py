"""The user's own files: which of them a report includes, where it puts them, and what it lacks.

A file under the working directory keeps its path from there. A module from elsewhere goes where
its name says.
"""

import ast
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

from rankbook._cluster.history.entry import Entry
from rankbook._cluster.history.modules import find_local, locate, read_source
from rankbook._cluster.history.reads import MAX_TEXT, MAX_TEXTS, Reads, as_text
from rankbook._core import source
from rankbook._core.protocol import is_users
from rankbook._core.text import bytes_label, plural
from rankbook._features.report.model import FOLDER
from rankbook._scrub import credentials

MAX_BYTES = 4 << 20
# Of a folder with more files than this, a report says only how many were read.
MOST_OF_A_FOLDER = 10
# Patterns could miss the secret in such a file, so it is included only if asked for.
_PRIVATE = re.compile(
    r"(?i)(^|/)\.|secret|credential|passw|(^|[/_.-])(token|keys?|auth|creds?)(\.|$)|(^|/)id_\w+$"
    r"|api.?key|service.?account|kaggle\.json|\.(pem|env|crt|ppk)$"
)


@dataclass
class Files:
    base: Path
    # The search path of the ranks, and the text of the files as they were at the failure.
    path: list[str]
    kept: dict[Path, str]
    began: float
    # By their places in the report: Python, and other text or bytes.
    modules: dict[str, str] = field(default_factory=dict)
    data: dict[str, str | bytes] = field(default_factory=dict)
    origins: dict[Path, str] = field(default_factory=dict)
    # The folders in the report from which modules are imported, apart from its top.
    roots: dict[str, None] = field(default_factory=dict)
    # The edited files whose earlier text was kept, and the other edited ones.
    restored: list[str] = field(default_factory=list)
    lost: list[str] = field(default_factory=list)
    size: int = 0

    def inside(self, file: Path) -> str:
        """Its path from the working directory, or nothing if it is elsewhere."""
        for base in (self.base / FOLDER, self.base):
            for path in (file, file.parent.resolve() / file.name):
                if path.is_relative_to(base):
                    return path.relative_to(base).as_posix()
        return ""

    def add(self, file: Path, place: str) -> None:
        if place in self.modules or place in self.data:
            return
        then = self.kept.get(file.resolve())
        now = _read(file)
        content = now if then is None else then
        if content is None:
            raise ValueError(f"{file} cannot be read, so it cannot be included.")
        if then is None and file.stat().st_mtime > self.began:
            self.lost.append(place)
        elif content != now:
            self.restored.append(place)
        if place.endswith(".py") and isinstance(content, str):
            self.modules[place] = content
        else:
            self.data[place] = content
        self.origins[file] = place
        self.size += len(content)

    def add_root(self, folder: Path) -> None:
        if (place := self.inside(folder)) not in ("", "."):
            self.roots[place] = None

    def add_asked(self, include: Any) -> None:
        """Modules, their names, or the paths of files and folders."""
        for item in [include] if isinstance(include, str | Path | ModuleType) else include:
            name = item.__name__ if isinstance(item, ModuleType) else str(item).strip()
            found = Path(os.path.normpath(_find(item, name, self.path).absolute()))
            members = _members(found)
            if not members:
                raise ValueError(
                    f"A report can include a file, a folder or a local module, and there is none "
                    f"called {name!r} in {Path.cwd()} or on sys.path."
                )
            if (size := self.size + sum(file.stat().st_size for file in members)) > MAX_BYTES:
                raise ValueError(
                    f"With {name}, the included files come to {bytes_label(size)}, and a report "
                    f"can hold {bytes_label(MAX_BYTES)}. Send it beside the report instead."
                )
            for file in members:
                self.add(file, self.inside(file) or file.relative_to(found.parent).as_posix())
            if members[0].suffix == ".py" and str(found.parent) in self.path:
                self.add_root(found.parent)

    def add_imported(self, modules: dict[Path, str]) -> None:
        """A package goes in whole or not at all, since a part of it would hide the rest."""
        packages: dict[str, dict[Path, str]] = defaultdict(dict)
        for file, name in sorted(modules.items(), key=lambda each: not self.inside(each[0])):
            if (place := self.inside(file) or _by_name(file, name)) and self._size_of(file) >= 0:
                packages[name.partition(".")[0]][file] = place
        for places in packages.values():
            new = [file for file in places if file not in self.origins]
            if self.size + sum(map(self._size_of, new)) > MAX_BYTES:
                continue
            for file, place in places.items():
                if not _PRIVATE.search(place):
                    self.add(file, place)
                if by_name := _by_name(file, modules[file]):
                    self.add_root(file.parents[by_name.count("/")])

    def add_opened(self, files: Iterable[Path]) -> None:
        room = min(MAX_TEXTS, MAX_BYTES - self.size)
        for file in files:
            place = self.inside(file)
            # A link may lead anywhere.
            if not (place and self.inside(file.resolve())) or _PRIVATE.search(place):
                continue
            if 0 <= (size := self._size_of(file)) <= min(MAX_TEXT, room):
                text = self.kept.get(file.resolve(), _read(file))
                if isinstance(text, str) and not _is_a_key(text):
                    self.add(file, place)
                    room -= size

    def _size_of(self, file: Path) -> int:
        """-1 if it is gone."""
        if (text := self.kept.get(file.resolve())) is not None:
            return len(text)
        return file.stat().st_size if file.is_file() and os.access(file, os.R_OK) else -1

    def place_script(self, cell: Entry, file: Path) -> str:
        module = cell.script.module if cell.script else ""
        return self.inside(file) or _by_name(file, module) or file.name

    def unincluded(self, reads: Reads, cells: list[Entry], scripts: Iterable[Path]) -> list[Path]:
        """The files that were read, and those that the code names, since native code reads too."""
        codes = dict.fromkeys([*(cell.code for cell in cells), *self.modules.values()])
        nodes = [node for code in codes for node in source.nodes(code)]
        texts = [node.value for node in nodes if isinstance(node, ast.Constant)]
        texts += [word.rpartition("=")[2] for c in cells if c.script for word in c.script.argv[1:]]
        named = (self._named(text) for text in dict.fromkeys(texts) if isinstance(text, str))
        found = dict.fromkeys([*reads.modules, *reads.files, *filter(None, named)])
        known = {
            file.resolve() for file in (*self.origins, *scripts, *reads.written - {*reads.files})
        }
        return [file for file in found if file.is_file() and file.resolve() not in known]

    def _named(self, text: str) -> Path | None:
        if not text.strip("./~ ") or text.startswith(("/dev/", "/proc/", "/sys/", FOLDER)):
            return None
        # Unlike pathlib, os.path takes any string without raising.
        path = os.path.join(self.base, os.path.expanduser(text))  # noqa: PTH111, PTH118
        return Path(os.path.normpath(path)) if os.path.isfile(path) else None  # noqa: PTH113

    def notes(self, files: list[Path]) -> Iterator[tuple[str, str]]:
        """For the files that are not included, each name and a sentence."""
        folders: dict[Path, list[Path]] = defaultdict(list)
        for file in files:
            folders[file.parent].append(file)
        if len(folders) > MOST_OF_A_FOLDER:
            # A data set may have a folder for each class.
            parents = [folder.parent for folder in folders]
            for folder in [f for f in folders if parents.count(f.parent) > MOST_OF_A_FOLDER]:
                folders[folder.parent] += folders.pop(folder)
        for folder, own in folders.items():
            many = len(own) > MOST_OF_A_FOLDER
            for path, members in [(folder, own)] if many else [(file, [file]) for file in own]:
                name = self.inside(path) or str(path)
                size = bytes_label(sum(file.stat().st_size for file in members))
                size = f"{plural(len(members), 'file')} read, {size}" if many else size
                yield name, f"`{name}` is on disk and is not included ({size})."

    def unimported(self, cells: list[Entry], reads: Reads) -> list[str]:
        """The local modules that the code has an import for, which no rank here has reached."""
        codes = dict.fromkeys([*(cell.code for cell in cells), *self.modules.values()])
        names = {name for code in codes for name in source.imports(code)}
        names -= {name.partition(".")[0] for name in reads.modules.values()} | {"torch", "rankbook"}
        places = [*self.modules, *(cell.name for cell in cells if cell.script)]
        names -= {part.removesuffix(".py") for place in places for part in place.split("/")}
        found = {name: find_local(name, self.path) for name in sorted(names)}
        # An environment may take packages from another one's site-packages.
        return [name for name, file in found.items() if file and is_users(str(file))]


def _by_name(file: Path, module: str) -> str:
    """The path that a module's name implies, if its file has it."""
    place = module.replace(".", "/") + ("/__init__.py" if file.name == "__init__.py" else ".py")
    return place if file.as_posix().endswith(f"/{place}") else ""


def _read(file: Path) -> str | bytes | None:
    try:
        if file.suffix == ".py":
            return read_source(file)
        return data if (text := as_text(data := file.read_bytes())) is None else text
    except (SyntaxError, ValueError):
        return file.read_bytes()
    except OSError:
        return None


def _is_a_key(text: str) -> bool:
    return len(words := text.split()) == 1 and credentials.looks_random(words[0])


def _members(found: Path) -> list[Path]:
    """Of a folder with code, the code, and of another all that is not hidden."""
    if not found.is_dir():
        return [found] * found.is_file()
    files = sorted(
        file
        for file in found.rglob("*")
        if file.is_file() and not re.search(r"(^|/)\.", file.relative_to(found).as_posix())
    )
    return [file for file in files if file.suffix == ".py"] or files


def _find(item: Any, name: str, path: list[str]) -> Path:
    if isinstance(item, ModuleType):
        if "." not in name and getattr(item, "__file__", None):
            return Path(getattr(item, "__path__", [str(item.__file__)])[0])
    elif "/" in name or Path(name).is_file():
        return Path(name).expanduser()
    # A submodule cannot be imported without its package.
    return locate(name.partition(".")[0], path) or Path(name)
