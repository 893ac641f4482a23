"""Fills the twin's folder, so that it reads what the ranks read and writes over none of it."""

import contextlib
import os
import shutil
from collections import deque
from pathlib import Path

MAX_ENTRIES, MAX_COPIED = 2000, 1 << 26


def mirror(source: Path, target: Path, text: str, lab_began: float, cell_began: float) -> None:
    """What the program's `text` names comes first.

    A file that the cell wrote is left out. One that is too large to copy is linked, but only if it
    is older than the lab: then the ranks did not write it, and the same code will not.
    """
    folders, entries, room = deque([Path()]), 0, MAX_COPIED
    while folders:
        inside = folders.popleft()
        (target / inside).mkdir(exist_ok=True)
        with contextlib.suppress(OSError), os.scandir(source / inside) as listing:
            found = sorted(listing, key=lambda entry: entry.name not in text)
            if inside.parts and entries + len(found) > MAX_ENTRIES:
                newest = max(entry.stat().st_mtime for entry in found)
                if inside.parts[0] in text and newest < lab_began:
                    (target / inside).rmdir()
                    (target / inside).symlink_to(source / inside)
                continue
            for entry in found[:MAX_ENTRIES]:
                entries, named = entries + 1, entry.name in text
                if entry.name.startswith((".", "__pycache__")) and not named:
                    continue
                with contextlib.suppress(OSError):
                    stat, path = entry.stat(), target / inside / entry.name
                    if entry.is_dir():
                        if Path(entry) != target.parent:
                            (folders.appendleft if named else folders.append)(inside / entry.name)
                    elif not entry.is_file() or stat.st_mtime >= cell_began:
                        continue
                    elif stat.st_size <= room or (named and stat.st_mtime >= lab_began):
                        room -= stat.st_size
                        shutil.copy(entry, path)
                    elif stat.st_mtime < lab_began:
                        path.symlink_to(entry)
