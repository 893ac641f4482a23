"""Decides which finding a report is about, and readies the cells for it."""

import dataclasses
import re
from typing import Any

from rankbook._core.records import CellResult, Kind
from rankbook._features import FEATURES
from rankbook._features.report import source
from rankbook._features.report.history import History, displayed
from rankbook._features.report.model import PATIENCE, STOPPED, Entry, Symptom
from rankbook._plot.call_grid import call_grid

# Of those that the ranks displayed in one cell.
MAX_PICTURES = 8
_UNPARSED = ("SyntaxError", "IndentationError", "TabError")
_SLIPS = (*_UNPARSED, "NameError", "ModuleNotFoundError")


def choose(
    history: History, about: Symptom | None, prelude: list[Entry]
) -> tuple[list[Entry], int, Symptom | None, list[str]]:
    """The cells, the index of the one at issue, its finding, and notes on what was left out."""
    history.settle()
    subject, symptom = _subject(history.entries, about)
    results = dict(history.results)
    cells = list(prelude)
    index, notes = -1, []
    for entry in history.entries:
        cell = dataclasses.replace(entry)
        failure = entry.failure
        if entry in results:
            cell.displays = _displays(entry, results[entry])
        stopped = any(found.error == STOPPED for found in entry.symptoms)
        cell.timeout = (entry.timeout or PATIENCE) if stopped else None
        if entry is subject:
            index = len(cells)
        elif failure and failure.error in _UNPARSED and not source.parse(entry.code):
            notes.append(f"A failed cell is left out, since none of it ran ({failure.error}).")
            continue
        elif stopped:
            code = "" if entry.script else source.head(entry.code, entry.marked)
            rest = "the statements from the one that was running on are" if code else "it is"
            notes.append(f"A cell failed by being stopped: {rest} left out.")
            cell = Entry(code, entry.name, entry.ranks, block=entry.block)
        if cell.code.strip():
            cells.append(cell)
    _renumber(cells)
    if symptom and subject:
        symptom = cells[index].symptoms[subject.symptoms.index(symptom)]
    return cells, index if symptom else len(cells) - 1, symptom, list(dict.fromkeys(notes))


def _subject(entries: list[Entry], about: Symptom | None) -> tuple[Entry | None, Symptom | None]:
    """The newest finding. A slip of the keyboard that the user has moved on from is not one."""
    for entry in reversed(entries):
        for symptom in entry.symptoms:
            counts = entry is entries[-1] or symptom.error not in _SLIPS
            if symptom.key == about.key if about else counts:
                return entry, symptom
    return None, None


def _renumber(cells: list[Entry]) -> None:
    """Have messages count cells as the report does."""
    names = {cell.name: f"px cell {number}" for number, cell in enumerate(cells, 1)}
    for cell in cells:
        cell.symptoms = [
            symptom._replace(
                message=re.sub(r"px cell \d+", lambda m: names.get(m[0], m[0]), symptom.message)
            )
            for symptom in cell.symptoms
        ]


def _displays(entry: Entry, result: CellResult) -> list[dict[str, Any]]:
    pictures = dict.fromkeys(data["image/png"] for data in displayed(result) if "image/png" in data)
    bundles = [
        {"image/png": picture}
        for picture in list(pictures)[:MAX_PICTURES]
        if isinstance(picture, str)
    ]
    leaks = any(found.kind == Kind.LEAK for found in result.findings)
    options = dataclasses.replace(entry.options, memory=entry.options.memory or leaks)
    figures = (feature.figure(result, options) for feature in FEATURES)
    bundles += [figure._repr_mimebundle_() for figure in figures if figure is not None]
    if not result.ok and (grid := call_grid(result)):
        bundles.append(grid)
    return bundles
