"""The record of a report: what a replay needs beside the program (docs/report-format.md).

It is kept in a Markdown cell's text, because editors drop outputs and metadata but keep that.
"""

import json
import re
from typing import Any, NamedTuple

from rankbook._cluster.history.entry import Symptom
from rankbook._cluster.history.history import printed
from rankbook._features.report.model import Report

FORMAT = 3
_KEY = "rankbook_report"
_STORED = ("kind", "op", "source", "error", "message")
_BLOCK = re.compile(rf'^`{{3,}}json\s*(?=\{{\s*"{_KEY}")', re.MULTILINE)


class Record(NamedTuple):
    title: str
    expected: str
    finding: Symptom | None
    other_findings: list[Symptom]
    printed: dict[str, str]
    missing: list[str]
    environment: dict[str, str]
    # For a sentence of `missing`, the variable, module or file that it is about.
    names: dict[str, str]
    # The environment variables whose values it lacks.
    withheld: tuple[str, ...] = ()

    def is_finding(self, found: Symptom) -> bool:
        return self.finding is not None and found.is_like(self.finding)

    def is_other(self, found: Symptom) -> bool:
        return any(map(found.is_like, self.other_findings))


def format_of(report: Report) -> int:
    """The oldest that can hold it, so that as many readers as possible can."""
    if report.inside:
        return 3
    return 2 if any(cell.options.audit for cell in report.cells) else 1


def dumps(report: Report) -> str:
    others = {found.key: found for cell in report.cells for found in cell.symptoms}
    if report.symptom:
        del others[report.symptom.key]
    fields = {
        _KEY: format_of(report),
        "title": report.title,
        "expected": report.expected,
        "finding": _stored(report.symptom) if report.symptom else None,
        "other_findings": list(map(_stored, others.values())),
        "printed": {} if report.symptom else printed(report.cells),
        "missing": report.missing,
        "missing_names": {sentence: name for name, sentence in report.named},
        "environment": report.facts,
        "withheld_env": report.withheld,
    }
    return json.dumps(fields, indent=1, ensure_ascii=False)


def _stored(symptom: Symptom) -> dict[str, str]:
    return {name: getattr(symptom, name) for name in _STORED}


def find(markdown: str) -> tuple[Any, dict[str, Any]] | None:
    """The format and the fields of the last record in the text."""
    if not (blocks := list(_BLOCK.finditer(markdown))):
        return None
    fields, _ = json.JSONDecoder().raw_decode(markdown, blocks[-1].end())
    return fields[_KEY], fields


def load(fields: dict[str, Any]) -> Record:
    def symptom(found: dict[str, Any]) -> Symptom:
        kind, op, source, error, message = (str(found[name]) for name in _STORED)
        return Symptom(kind, op, source, error, message, headline=message.partition("\n")[0])

    def texts(name: str) -> dict[str, str]:
        return {key: str(value) for key, value in fields[name].items()}

    missing = list(map(str, fields["missing"]))
    return Record(
        title=str(fields["title"]),
        expected=str(fields["expected"]),
        finding=symptom(fields["finding"]) if fields["finding"] else None,
        other_findings=list(map(symptom, fields["other_findings"])),
        printed=texts("printed"),
        missing=missing,
        environment=texts("environment"),
        # Without the key, any sentence may be about what a smaller program still needs.
        names=texts("missing_names") if "missing_names" in fields else dict.fromkeys(missing, ""),
        withheld=tuple(map(str, fields.get("withheld_env", ()))),
    )
