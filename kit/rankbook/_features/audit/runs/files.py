"""The user's files as they were before an audited cell, and the reads that this cannot serve."""

import json
import shutil
import tempfile
from pathlib import Path

from rankbook._confine.scratch import Scratch
from rankbook._confine.view import Use, View, within
from rankbook._core.protocol import working_directory

# Seconds by which a cell may outlast the time that is recorded for it, and by which a file's time
# may lag behind the clock.
SLACK, TICK = 0.05, 0.004


class FilesBefore:
    """The working directory is copied at once. The ranks add each file before they change it."""

    def __init__(self) -> None:
        self.scratch = Scratch()
        self.view = View(str(self.scratch.path))
        self.view.reset()
        if working_directory():
            self.view.copy_ahead(working_directory())

    def changed_at(self, path: str) -> float:
        """When the file that the view shows got its contents, or 0 if it shows none."""
        found = Path(self.view.locate(path, Use.READ))
        if not found.is_file():
            return 0.0
        # A copy keeps the time of the last write. For the file itself, a rename counts too.
        return found.stat().st_ctime if str(found) == path else found.stat().st_mtime


class FileReads:
    """Follows one reference run, to find a file that it read in another state than the ranks."""

    def __init__(self, before: FilesBefore, journal: Path) -> None:
        self.before, self.journal = before, journal
        self.journal.write_text("")
        # The files that it has written anew, and when the ranks' cell that did the same ended.
        self.own: dict[str, float] = {}

    def of_earlier_cell(self, began: float, ended: float) -> str | None:
        """A file that changed during the cell was made by it, unless it saves what it read."""
        read = set()
        for path, use in self._take(ended):
            if use is Use.READ and self.before.changed_at(path) > ended + SLACK:
                return path
            if use is Use.READ and self.before.changed_at(path) >= began:
                read.add(path)
            elif use in (Use.WRITE, Use.REMOVE) and path in read:
                return path
        return None

    def restore(self, view: View) -> None:
        """Undo the earlier cells' writes to files that the user has since changed or deleted."""
        for path, ended in list(self.own.items()):
            theirs, ours = (
                Path(self.before.view.locate(path, Use.READ)),
                Path(view.locate(path, Use.READ)),
            )
            deleted = not theirs.exists() and not self._is_temporary(path)
            if ours.is_file() and (deleted or self.before.changed_at(path) > ended - TICK):
                del self.own[path]
                (ours := Path(view.locate(path, Use.REMOVE))).unlink()
                if not deleted:
                    shutil.copy2(theirs, ours)

    def _is_temporary(self, path: str) -> bool:
        """The ranks' file of that kind has another name."""
        folder, temporary = Path(path).parent, Path(tempfile.gettempdir()).resolve()
        return folder == temporary or (folder.is_relative_to(temporary) and not folder.exists())

    def of_audited_cell(self, began: float) -> str | None:
        reads = (path for path, use in self._take(began) if use in (Use.READ, Use.UPDATE, Use.LOOK))
        return next((path for path in reads if self.before.changed_at(path) >= began), None)

    def _take(self, ended: float) -> list[tuple[str, Use]]:
        uses = []
        for path, name in map(json.loads, self.journal.read_text().splitlines()):
            if path not in self.own and not within(path, self.before.view.folder):
                uses.append((path, Use[name]))
            if Use[name] in (Use.WRITE, Use.REMOVE):
                self.own[path] = ended
        self.journal.write_text("")
        return uses
