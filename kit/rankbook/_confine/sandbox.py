"""The process that wants a confined run makes a `Sandbox`, and the run's processes `enter` it."""

import os
import sys
import tempfile
from collections.abc import Mapping

from rankbook._confine import FOLDER_VARIABLE, file_calls, offline, ports, system
from rankbook._confine.scratch import Scratch
from rankbook._confine.view import Use, View

# Set once the system's restriction holds, which every process that is started afterwards inherits.
_RESTRICTED = "RANKBOOK_SANDBOX_RESTRICTED"
# Compilers write here from child processes, which cannot be redirected.
_BUILD_FOLDERS = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "TORCH_EXTENSIONS_DIR")


class NoConfinementError(RuntimeError):
    def _render_traceback_(self) -> list[str]:
        """IPython shows this in place of rankbook's own frames."""
        return [str(self)]


def _is_set(variable: str) -> bool:
    return os.environ.get(variable, "").strip().lower() in ("1", "true", "yes", "on")


def require(what: str) -> None:
    """`what` is the run that is wanted, such as "a plan"."""
    if not (system.available() or _is_set("RANKBOOK_UNCONFINED")):
        raise NoConfinementError(
            f"This system cannot keep {what} from changing your files: that needs Landlock, which "
            "Linux has from 5.13 on unless it is turned off. Files that Python, torch.save, "
            "safetensors or sqlite3 write would still go to a scratch folder, but other native "
            "code and shell commands could overwrite or delete any file of yours, such as a "
            "checkpoint or a database. To accept that, set RANKBOOK_UNCONFINED=1."
        )


class Sandbox:
    """A scratch folder with a view of the user's files, and the only place that the run changes."""

    def __init__(self, what: str) -> None:
        require(what)
        self._scratch = Scratch()
        self.folder, self.remove = self._scratch.path, self._scratch.remove
        self.view = View(str(self.folder))
        self.reset()

    def reset(self, source: View | None = None) -> None:
        """Drop what the run has written to the view."""
        self.view.reset(source)
        # By a short name, since a Unix socket's path has at most 108 bytes.
        (self.folder / "tmp").unlink(missing_ok=True)
        (self.folder / "tmp").symlink_to(self.view.locate(tempfile.gettempdir(), Use.ENTER))

    def environment(self, env: Mapping[str, str]) -> dict[str, str]:
        """`env`, with what the run's first process needs on top of it."""
        own = {FOLDER_VARIABLE: str(self.folder), "TMPDIR": str(self.folder / "tmp")}
        own |= {name: str(self.folder / name.lower()) for name in _BUILD_FOLDERS}
        own |= {
            name: os.environ.get(name, "") for name in ("RANKBOOK_NETWORK", "RANKBOOK_UNCONFINED")
        }
        cache_only = {} if _is_set("RANKBOOK_NETWORK") else offline.CACHE_ONLY
        return {**env, **own, **offline.TRACKERS_OFF, **cache_only}


def enter() -> None:
    """Confine this process and all that it starts, if it belongs to a sandbox.

    It must have no other thread yet. Modules that it imports later use the redirected calls.
    """
    if not (folder := os.environ.get(FOLDER_VARIABLE)):
        return
    online = _is_set("RANKBOOK_NETWORK")
    if not (_is_set("RANKBOOK_UNCONFINED") or os.environ.get(_RESTRICTED) == folder):
        system.restrict(folder, None if online else ports.claim())
        os.environ[_RESTRICTED] = folder
    if not online:
        offline.refuse_connections()
        ports.avoid_refused()
    # Each import would try to, and be refused.
    sys.dont_write_bytecode = True
    file_calls.redirect(View(folder))
