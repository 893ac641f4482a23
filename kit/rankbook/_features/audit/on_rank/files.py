"""A rank keeps a copy of each file before it changes it. The reference run notes what it reads."""

import contextlib
import json
import os
from pathlib import Path

from rankbook._confine import file_calls
from rankbook._confine.view import CHANGES, Use, View, within

# What must be copied so that the real call leaves the view as it was.
_TO_KEEP = {Use.WRITE: Use.UPDATE, Use.REMOVE: Use.MOVE}
# For the next audited cell on a rank of the lab: the folder of the view in which it keeps files.
keep_in = ""


def keeping() -> contextlib.AbstractContextManager[object]:
    view, caches = View(keep_in), _caches()

    def keep(path: str, use: Use) -> None:
        if use in CHANGES and not within(path, *caches):
            # The user's run goes on whatever happens. A file that was not kept is noticed later.
            with contextlib.suppress(OSError):
                view.locate(path, _TO_KEEP.get(use, use))

    # A rank that is confined itself, or is on another machine, cannot write there.
    usable = keep_in and file_calls.view is None and Path(keep_in).is_dir()
    return file_calls.listening(keep) if usable else contextlib.nullcontext()


def note_uses(journal: str, since: float) -> None:
    """Writes, and uses of files that are newer than `since`. Workers note theirs too."""
    caches = _caches()

    def note(path: str, use: Use) -> None:
        with contextlib.suppress(OSError):
            changed = os.path.isfile(path) and Path(path).stat().st_ctime >= since  # noqa: PTH113
            if (changed or use in (Use.WRITE, Use.REMOVE)) and not within(
                path, str(Path(journal).parent), *caches, "/proc", "/sys"
            ):
                with Path(journal).open("a") as file:
                    file.write(json.dumps([path, use.name]) + "\n")

    file_calls.listener = note


def _caches() -> list[str]:
    """What a run downloads to these is no part of its state, and the reference run needs it too."""
    variables = "XDG_CACHE_HOME", "HF_HOME", "HF_HUB_CACHE", "HF_DATASETS_CACHE", "TORCH_HOME"
    folders = ["~/.cache", *filter(None, map(os.environ.get, variables))]
    return [str(Path(folder).expanduser().resolve()) for folder in folders]
