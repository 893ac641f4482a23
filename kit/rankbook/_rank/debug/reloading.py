"""Makes the next `import` of a local module see the file as it is now."""

import contextlib
import importlib.util
import sys
from pathlib import Path

from rankbook._rank import stacks


class LocalModules:
    def __init__(self) -> None:
        self.stamps: dict[str, tuple[Path, tuple[int, int] | None]] = {}
        self.seen: set[str] = set()
        self.count = 0

    def note(self) -> None:
        """Remember the files of the modules that have been imported since the last time."""
        if len(sys.modules) == self.count:
            return
        self.count = len(sys.modules)
        for name in sys.modules.keys() - self.seen:
            file = getattr(sys.modules[name], "__dict__", {}).get("__file__")
            if not isinstance(file, str) or not file.endswith(".py") or name.startswith("__"):
                continue
            if stacks.owner(file) == "user" and Path(file).is_absolute():
                self.stamps[name] = Path(file), _stamp(Path(file))
        self.seen = set(sys.modules)

    def refresh(self, folder: Path | None = None) -> None:
        """Forget them all if any has changed, as they import from each other, and otherwise
        those in a script's `folder`, whose state must not carry over from the last run."""
        edited = [path for path, stamp in self.stamps.values() if _stamp(path) != stamp]
        for path in edited:
            # Cached bytecode misses an edit of the same length within the same second.
            with contextlib.suppress(OSError):
                Path(importlib.util.cache_from_source(str(path))).unlink()
        for name, (path, _) in list(self.stamps.items()):
            if edited or (folder and path.is_relative_to(folder)):
                sys.modules.pop(name, None)
                self.seen.discard(name)
                self.count = 0
                del self.stamps[name]
        if edited or folder:
            importlib.invalidate_caches()


def _stamp(path: Path) -> tuple[int, int] | None:
    with contextlib.suppress(OSError):
        status = path.stat()
        return status.st_mtime_ns, status.st_size
    return None
