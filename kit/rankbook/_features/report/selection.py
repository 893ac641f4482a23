"""Decides which finding a report is about, and readies the cells for it."""

import dataclasses
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from rankbook._cluster.feature import Feature
from rankbook._cluster.history.entry import STOPPED, Entry, Symptom
from rankbook._cluster.history.history import History, displayed
from rankbook._core import source
from rankbook._core.findings import Kind
from rankbook._core.options import CellOptions
from rankbook._core.records import CellResult
from rankbook._features.report.model import PATIENCE
from rankbook._plot.call_grid import call_grid

# Of those that the ranks displayed in one cell.
MAX_PICTURES = 8
_UNPARSED = ("SyntaxError", "IndentationError", "TabError")
_TYPOS = (*_UNPARSED, "NameError", "ModuleNotFoundError")
_HOW = "To report another cell, pass its result as about=. `%%px -o NAME` keeps a result."


class Selection(NamedTuple):
    cells: list[Entry]
    # The cell at issue: its place among `cells`, and its entry in the history.
    number: int
    entry: Entry
    symptom: Symptom | None
    # Sentences on what was left out, and on the failures that were passed over.
    notes: list[str]
    reasons: list[str]


def choose(
    history: History,
    about: CellResult | Symptom | None,
    prelude: list[Entry],
    features: Sequence[Feature],
) -> Selection:
    history.settle()
    entries, results = history.entries, dict(history.results)
    reasons: list[str] = []
    subject: Entry | None
    if about is None:
        subject, reasons = standing(entries)
        symptom = subject.symptoms[0] if subject else None
    elif isinstance(about, Symptom):
        pairs = [(e, found) for e in entries for found in e.symptoms if found.is_like(about)]
        subject, symptom = pairs[-1] if pairs else (None, None)
    else:
        subject = history.known[about]
        results[subject] = about
        symptom = next(iter(subject.symptoms), None)
        # What the ranks printed is compared as a whole, so it has to end with that cell.
        entries = entries if symptom else entries[: entries.index(subject) + 1]
    cells = list(prelude)
    index = -1
    notes: list[str] = []
    for entry in entries:
        cell = dataclasses.replace(entry)
        failure = entry.failure
        if entry in results:
            cell.displays = _displays(entry, results[entry], notes, features)
        stopped = any(found.error == STOPPED for found in entry.symptoms)
        cell.timeout = (entry.timeout or PATIENCE) if stopped else None
        if entry is subject:
            index = len(cells)
        elif failure and failure.error in _UNPARSED and not source.parse(entry.code):
            notes.append(f"A failed cell is left out, since none of it ran ({failure.error}).")
            continue
        elif stopped:
            code = "" if entry.script else source.head(entry.code, entry.marked)
            rest = "ends before the statement that was running" if code else "is left out"
            notes.append(f"A cell that had to be stopped {rest}.")
            cell = Entry(code, entry.name, entry.ranks, block=entry.block)
        if cell.code.strip():
            cells.append(cell)
    index = index if symptom else len(cells) - 1
    return Selection(cells, index, subject or entries[-1], symptom, notes, reasons)


def standing(entries: list[Entry]) -> tuple[Entry | None, list[str]]:
    """The cell whose finding still stands, and why any newer or fixed failure is not it."""
    subject: Entry | None = None
    reason = ""
    for entry in entries:
        if entry.all_communicated and subject and subject.failure:
            reason = (
                f"The earlier {subject.failure} counts as fixed, since a later cell completed "
                "its calls on all ranks."
            )
            subject = None
        if not entry.symptoms:
            continue
        if _is_unrelated(entry, subject, last=entry is entries[-1]):
            reason = f"The {entry.failure} counts as unrelated, since its cell made no call."
        elif entry.failure or not (subject and subject.failure):
            subject, reason = entry, ""
    return subject, [reason, _HOW] if reason else []


def _is_unrelated(entry: Entry, subject: Entry | None, last: bool) -> bool:
    errors = {found.error for found in entry.symptoms if found.fails}
    # A hang, a mismatch and a crash have no `error`.
    if entry.called or not errors or errors & {"", STOPPED}:
        return False
    if subject:
        return bool(subject.failure) or errors <= {*_TYPOS, "AttributeError"}
    return errors <= {*_TYPOS} and not last


def _displays(
    entry: Entry, result: CellResult, notes: list[str], features: Sequence[Feature]
) -> list[dict[str, Any]]:
    """Adds to `notes` a sentence for each figure that cannot be drawn."""
    pictures = dict.fromkeys(data["image/png"] for data in displayed(result) if "image/png" in data)
    bundles = [
        {"image/png": picture}
        for picture in list(pictures)[:MAX_PICTURES]
        if isinstance(picture, str)
    ]
    leaks = any(found.kind == Kind.LEAK for found in result.findings)
    options = dataclasses.replace(entry.options, memory=entry.options.memory or leaks)
    drawings = [partial(_figure, feature, result, options) for feature in features]
    for draw in drawings if result.ok else [*drawings, partial(call_grid, result)]:
        try:
            bundles += filter(None, [draw()])
        # The report is worth more than any of its figures.
        except Exception as error:
            notes.append(f"A figure of {entry.name} could not be drawn ({type(error).__name__}).")
    return bundles


def _figure(feature: Feature, result: CellResult, options: CellOptions) -> dict[str, Any] | None:
    figure = feature.figure(result, options)
    return None if figure is None else figure._repr_mimebundle_()
