"""What has been done on the ranks since they started, in order and in bounded memory."""

import contextlib
import linecache
import sys
import time
import weakref
import zlib
from collections import deque
from dataclasses import replace
from pathlib import Path
from typing import Any

from rankbook._cluster.history.entry import STOPPED, Entry, Symptom
from rankbook._cluster.history.modules import local_sources, module_texts
from rankbook._cluster.history.reads import Reads
from rankbook._cluster.scripts import script_cell
from rankbook._core import source
from rankbook._core.findings import INTERRUPTED, TIMED_OUT, Finding, Kind
from rankbook._core.protocol import Cell, working_directory
from rankbook._core.records import CellResult
from rankbook._core.text import file_label

# In characters: a rank's output in one cell, all output, and all pushed values. A replay compares
# output as it was cut, so the first two are part of the report format.
MAX_OUTPUT, MAX_OUTPUTS, MAX_PUSHED = 10_000, 2_000_000, 5_000_000
# Whole results, which figures are drawn from.
MAX_RESULTS = 4


class History:
    def __init__(self, folder: Path | None = None) -> None:
        """`folder` is the lab's."""
        self.reads = Reads(folder)
        self.entries: list[Entry] = []
        self.results: deque[tuple[Entry, CellResult]] = deque(maxlen=MAX_RESULTS)
        # Their files, and the folders from which they import.
        self.scripts: dict[Path, Path] = {}
        # The entries of the results that the user still holds.
        self.known: weakref.WeakKeyDictionary[CellResult, Entry] = weakref.WeakKeyDictionary()
        # The text of local modules and small files at each failure. The user edits them to fix it.
        self.modules: dict[Entry, dict[Path, str]] = {}
        self._imported: set[str] = set()
        self._scanned = 0
        # Cells that had not ended at the last look, and the size of the lab.
        self._running: list[tuple[Entry, CellResult, int]] = []
        # Cells that still hold their output, and its size.
        self._printing: deque[tuple[Entry, int]] = deque()
        self._printed = self._pushed = 0

    def sent(self, cell: Cell, result: CellResult, *, timeout: float | None, size: int) -> None:
        """`result` is filled in when the cell ends. Whether that was awaited shows at the next."""
        name = Path(cell.file).name if cell.script else file_label(cell.file)
        entry = self.known[result] = Entry(cell.code, name, result._ranks, cell.script)
        entry.options, entry.timeout, entry.began = cell.options, timeout, time.time()
        entry.directory, entry.file = working_directory(), cell.file
        if cell.options.reference_script:
            entry.reference = script_cell(cell.options.reference)
        if cell.script:
            self.scripts[Path(cell.file)] = cell.script.root(cell.file)
        self._add(entry)
        self._running.append((entry, result, size))

    def pushed(self, name: str, value: Any) -> None:
        """Written out now, since the notebook may change the value later."""
        from rankbook._cluster.history.pushes import assignment

        code, missing = assignment(name, value, room=self._pushed < MAX_PUSHED)
        self._pushed += len(code)
        self._add(Entry(code, name, missing=missing))

    def search_path(self) -> list[str]:
        """Where the ranks find local modules, as far as the notebook knows."""
        return [*map(str, self.scripts.values()), working_directory(), *sys.path]

    def keep_modules(self, failed: CellResult) -> None:
        entry = self.known[failed]
        for each in self.entries[self._scanned :]:
            if "import" in each.code:
                self._imported.update(source.imports(each.code))
        self._scanned = len(self.entries)
        # A file that was edited while the cell ran is no longer what it imported.
        self.reads.update()
        texts = self.modules[entry] = self.reads.small_texts(entry.began)
        with contextlib.suppress(OSError):  # The working directory may be gone.
            texts |= local_sources(self._imported, self.search_path(), entry.began)
        texts |= module_texts(self.reads.modules, entry.began)

    def _add(self, entry: Entry) -> None:
        self.settle()
        for earlier, _, _ in self._running:
            earlier.block = False
        self.entries.append(entry)

    def settle(self, but: CellResult | None = None) -> None:
        """Summarize the cells that have ended, and free their calls."""
        ended = [item for item in self._running if item[1]._outputs and item[1] is not but]
        self._running = [item for item in self._running if item not in ended]
        for entry, result, ranks in ended:
            _digest(entry, result, ranks)
            pictures = any("image/png" in data for data in displayed(result))
            if result.findings or entry.options.chosen() or pictures:
                self.results.append((entry, result))
            if size := sum(map(len, [*entry.stdout.values(), *entry.stderr.values()])):
                self._printing.append((entry, size))
                self._printed += size
        while self._printed > MAX_OUTPUTS and len(self._printing) > 1:
            entry, size = self._printing.popleft()
            self._printed -= size
            entry.stdout, entry.stderr = {0: "… output left out …\n"}, {}


def printed(entries: list[Entry]) -> dict[str, str]:
    """Each rank's output, which stands for the outcome where there is no finding."""
    ranks = sorted({rank for entry in entries for rank in entry.stdout})
    return {str(rank): "".join(entry.stdout.get(rank, "") for entry in entries) for rank in ranks}


def displayed(result: CellResult) -> list[dict[str, Any]]:
    outputs = (output for outputs in result._outputs.values() for output in outputs)
    return [value["data"] for kind, value in outputs if kind == "display"]


def _digest(entry: Entry, result: CellResult, size: int) -> None:
    for rank, outputs in result._outputs.items():
        texts: dict[str, list[str]] = {"stdout": [], "stderr": []}
        for kind, value in outputs:
            if kind in texts:
                texts[kind].append(value)
            elif kind == "display":
                texts["stdout"].append(value["data"].get("text/plain", "") + "\n")
                entry.echoes = True
        for kept, pieces in zip((entry.stdout, entry.stderr), texts.values(), strict=True):
            if pieces:
                kept[rank] = _clip("".join(pieces))
    entry.symptoms = [_symptom(finding, result) for finding in result.findings]
    for call in result.calls:
        entry.seconds = max(entry.seconds, call.start - entry.began)
        if call.end:
            entry.wait = max(entry.wait, call.end - call.start)
    entry.elapsed, entry.file = result._seconds, result._file
    entry.audit = result.audit
    entry.called = bool(result.calls or result.dropped)
    entry.all_communicated = (
        result.ok and len({call.rank for call in result.calls if call.end}) == size
    )
    if not result.ok:
        places: list[Any] = [*result.findings, *result._marked]
        lines = {place.line for place in places if place.file == result._file}
        entry.marked = (*lines, *(line for found in result.findings for line in found._lines))
        entry.fatal = not {*result._endings.values()} <= {"finished", "raised", "not sent"}


def _source(file: str, line: int, result: CellResult) -> str:
    if file == result._file:
        lines = result._code.split("\n")
    else:
        linecache.checkcache(file)
        lines = linecache.getlines(file)
    return lines[line - 1].strip() if 0 < line <= len(lines) else ""


def _symptom(finding: Finding, result: CellResult) -> Symptom:
    source = _source(finding.file, finding.line, result)
    calls = result._marked if finding.kind == Kind.MISMATCH else []
    sides = tuple({(call.op, _source(call.file, call.line, result)): None for call in calls})
    error = STOPPED if finding._error in (INTERRUPTED, TIMED_OUT) else finding._error
    parts = replace(finding._parts, reportable=False)
    reason = finding._raised[0].splitlines()[0] if finding._raised else ""
    return Symptom(
        str(finding.kind), finding._op, source, error, parts.render(), parts.headline, reason, sides
    )


def _clip(text: str) -> str:
    """Cut between lines, so that no half of a secret escapes the scrubber."""
    if len(text) <= MAX_OUTPUT:
        return text
    half = MAX_OUTPUT // 2
    head, tail = text[:half].rpartition("\n")[0], text[-half:].partition("\n")[2]
    middle = text[len(head) : len(text) - len(tail)]
    # With the checksum, a replay still notices a difference in what was left out.
    checksum = zlib.crc32(middle.encode(errors="replace"))
    return f"{head}\n… {len(middle):,} characters left out (checksum {checksum:08x}) …\n{tail}"
