"""Runs the explorer's choice on real ranks."""

from dataclasses import replace
from typing import NamedTuple

from rankbook._cluster.session import Session
from rankbook._core.devices import SHARED_NOTE
from rankbook._core.findings import FAILURES
from rankbook._core.ops import OPS
from rankbook._core.options import CellOptions
from rankbook._core.records import CellResult, MemorySample
from rankbook._core.text import plural, ranks_label
from rankbook._features.explorer.check import Check, check_code, read_check
from rankbook._features.explorer.choice import BUILT_IN, Choice, ChoiceError
from rankbook._plot.captions import announce
from rankbook._plot.markup import BAD
from rankbook._plot.theme import Figure
from rankbook._views.memory.figure import memory_figure
from rankbook._views.tensors.collective import collective_figure
from rankbook._views.tensors.steps import steps_figure


class Drawing(NamedTuple):
    ok: bool
    verdict: str
    figure: Figure
    # The run, with the memory samples that belong to the op.
    result: CellResult

    @property
    def memory(self) -> Figure:
        """Drawn on demand, so that the main figure need not wait for it."""
        return memory_figure(self.result, own=True)


def run(session: Session, choice: Choice) -> Drawing:
    result = _run(session, choice, f"{choice.code()}\n{check_code(choice)}", memory=True)
    checks = {rank: read_check(text) for rank, text in result.stdout.items()}
    memory = {rank: _held(checks[rank], samples) for rank, samples in result.memory.items()}
    ok, verdict = _verdict(choice, result, checks)
    figure = _figure(session, choice, result)
    return Drawing(
        ok,
        f"{verdict} {SHARED_NOTE}" if session.cluster.plan.shared else verdict,
        figure if ok else announce(figure, f"✗ {verdict}", BAD),
        replace(result, memory=memory, _largest={}),
    )


def _held(check: Check, samples: list[MemorySample]) -> list[MemorySample]:
    """What the code shown holds: neither the lab's other tensors, nor what the check allocates."""
    kept = [sample for sample in samples if sample.time <= check.time]
    if check.sample:
        kept.append(replace(MemorySample(**check.sample), _seq=samples[-1]._seq))
    if not kept:
        return []
    others = kept[0].allocated
    return [
        replace(
            sample,
            allocated=max(sample.allocated - others, 0),
            max_allocated=max(sample.max_allocated - others, 0),
            # The end is drawn one place after the last call.
            _seq=sample._seq + (sample is kept[-1]),
        )
        for sample in kept
        # Samples that the clock took have no place on an axis of calls.
        if sample._op or sample is kept[0] or sample is kept[-1]
    ]


def _figure(session: Session, choice: Choice, result: CellResult) -> Figure:
    if choice.algorithm != BUILT_IN:
        # A run of its own, since buffers are not followed while memory is measured.
        return steps_figure(
            _run(session, choice, choice._replace(iterations=1).code(), memory=False)
        )
    # Later iterations repeat the first. Its parts are drawn joined, so the title names the whole.
    first = {
        call.rank: replace(call, shape=choice.shape, _splits=None, line=0)
        for call in reversed(result.calls)
    }
    return collective_figure([first[rank] for rank in sorted(first)], dim=choice.dim)


def _run(session: Session, choice: Choice, code: str, *, memory: bool) -> CellResult:
    result = session.scratch(code, CellOptions(show=True, memory=memory))
    if result.ok:
        return result
    failure = next(finding for finding in result.findings if finding.kind in FAILURES)
    raise ChoiceError(f"{choice.op} with {session.backend}: {failure._parts.headline}")


def _verdict(choice: Choice, result: CellResult, checks: dict[int, Check]) -> tuple[bool, str]:
    if not OPS[choice.op].has_data:
        # The host takes a sample as it enters a call. The call's times on a device may be late.
        last = max(sample.time for own in result.memory.values() for sample in own if sample._op)
        if early := [rank for rank, check in checks.items() if check.time < last]:
            return False, f"Not as expected: {ranks_label(early)} left before the last arrived."
        return True, "As expected: no rank left before the last arrived."
    if wrong := [rank for rank, check in checks.items() if check.wrong]:
        count = plural(sum(check.wrong for check in checks.values()), "element")
        return False, f"Differs from the expected result in {count} on {ranks_label(wrong)}."
    where = ranks_label(rank for rank, check in checks.items() if check.compared)
    if overflowed := sum(check.overflowed for check in checks.values()):
        count = plural(overflowed, "element")
        where = ranks_label(rank for rank, check in checks.items() if check.overflowed)
        cure = "smaller numbers" if choice.dtype.endswith("64") else "a wider dtype"
        return False, f"{choice.dtype} overflowed in {count} on {where}: try {cure}."
    return True, f"Equals the expected result on {where}."
