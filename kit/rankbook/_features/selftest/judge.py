"""Runs a case on a lab, and compares what happens with the case's headers."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Protocol

from rankbook._core.findings import FAILURES, TIMED_OUT, Finding, Kind
from rankbook._core.records import CellResult
from rankbook._core.text import ranks_label
from rankbook._features.selftest.case import MARK, OK, Case

_SUM = "total = torch.tensor([rank + 1.0], device=device); dist.all_reduce(total)"


class Runs(Protocol):
    """What a case needs of a `Lab`."""

    def run(self, code: str, *, check: bool, timeout: float, **options: Any) -> CellResult: ...

    def __getitem__(self, name: str) -> list[Any]: ...


class CaseError(Exception):
    """The lab did not do what the case expects."""


def run_case(case: Case, lab: Runs, timeout: float) -> None:
    """Raises `CaseError` unless the lab gives the case's finding, and works afterwards."""
    _passes(lab.run("keepsake = rank + 100", check=False, timeout=timeout), "The cell before it")
    options: dict[str, Any] = {"audit": case.audit} if case.audit else {}
    result = lab.run(case.code, check=False, timeout=timeout, on=case.on, **options)
    if result.audit_outcome != case.outcome:
        raise CaseError(
            f"The audit's outcome is {result.audit_outcome}, not {case.outcome}.\n{result.audit}"
        )
    if case.kinds == (OK,):
        _passes(result, "A correct program")
        if not re.search(case.says, result.audit):
            raise CaseError(f"The audit does not say {case.says!r}.\n{result.audit}")
        return
    finding = _only_finding(case, result)

    _passes(lab.run(_SUM, check=False, timeout=timeout), "The all_reduce after it")
    if (totals := lab["total.item()"]) != [total := case.size * (case.size + 1) / 2] * case.size:
        raise CaseError(f"The all_reduce after it gave {totals}, not {total} on every rank.")
    lost = finding.ranks if finding.kind == Kind.CRASH else case.numbered(case.replaced)
    kept = lab["globals().get('keepsake')"]
    if kept != [None if rank in lost else rank + 100 for rank in range(case.size)]:
        fresh = [rank for rank, value in enumerate(kept) if value != rank + 100]
        raise CaseError(
            f"It should replace {_who(lost)}, but it replaced {_who(fresh)}.\n{_text(finding)}"
        )


def check_finding(case: Case, finding: Finding) -> None:
    """Raises `CaseError` unless this is the finding that the case expects."""
    lines = dict(enumerate(case.code.splitlines(), 1))
    marked = [number for number, line in lines.items() if line.rstrip().endswith(MARK)]
    if finding._error == TIMED_OUT:
        problem = "The cell timed out without a diagnosis."
    elif finding.kind not in case.kinds:
        problem = f"The finding's kind is {finding.kind}, not {' or '.join(case.kinds)}."
    elif case.ranks is not None and finding.ranks != (ranks := case.numbered(case.ranks)):
        problem = f"The finding names {_who(finding.ranks)}, not {_who(ranks)}."
    elif not re.search(case.says, finding.message, re.IGNORECASE):
        problem = f"The finding does not say {case.says!r}."
    elif finding.kind in FAILURES and marked and finding.line not in marked:
        problem = f"The finding is at line {finding.line}, not {' or '.join(map(str, marked))}."
    else:
        return
    raise CaseError(f"{problem}\n{_text(finding)}")


def _only_finding(case: Case, result: CellResult) -> Finding:
    if not result.findings:
        raise CaseError(f"There is no {' or '.join(case.kinds)} finding.\n{result.audit}".strip())
    finding = result.findings[0]
    check_finding(case, finding)
    if result.ok == (finding.kind in FAILURES):
        raise CaseError(f"The cell's ok is {result.ok} with this finding.\n{_text(finding)}")
    # The fault that an audit finds may also make the replicas diverge.
    counted = [f for f in result.findings if f.kind != Kind.DIVERGENCE or not case.audit]
    if len(counted) != 1:
        messages = "\n".join(map(_text, result.findings))
        raise CaseError(f"There are {len(counted)} findings, not one.\n{messages}")
    return finding


def _passes(result: CellResult, what: str) -> None:
    if result.findings or not result.ok:
        ending = "got a warning." if result.ok else "failed."
        raise CaseError("\n".join([f"{what} {ending}", *map(_text, result.findings)]))


def _text(finding: Finding) -> str:
    """Its lab is gone by the time that this is read, so it cannot write a bug report."""
    return replace(finding._parts, reportable=False).render()


def _who(ranks: Sequence[int]) -> str:
    return ranks_label(ranks) if ranks else "no rank"
