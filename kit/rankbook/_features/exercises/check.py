"""Checks the reader's function on real ranks."""

from __future__ import annotations

import inspect
import itertools
import math
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from types import ModuleType
from typing import TYPE_CHECKING, Any

from rankbook._cluster.session import Session, current
from rankbook._core import wire
from rankbook._core.findings import FAILURES, Kind
from rankbook._core.ops import OPS
from rankbook._core.records import CellResult, Channel
from rankbook._core.refusals import plainly
from rankbook._core.remote import RemoteModule
from rankbook._core.text import call_label, line_label, ranks_label
from rankbook._features.exercises.modules import follow
from rankbook._features.exercises.rules import carries, group_traffic, op_names, over_group_limits
from rankbook._features.exercises.verdict import CaseSpec, RankResult, Try, Verdict
from rankbook._plot.display import publish

if TYPE_CHECKING:
    from rankbook._features.exercises.on_rank import trial
    from rankbook._features.exercises.on_rank.exercise import GroupLimit, Limit
else:
    trial = RemoteModule("rankbook._features.exercises.on_rank.trial")

_CELL = """from rankbook._features.exercises.on_rank.trial import attempt
attempt({number})"""
# Findings leave out the lines of a file of this name, which the reader never wrote.
_FILE = "<exercise>"
_TAMPERED_SECONDS = 10
_DROPPED = "A call from before the check was still unanswered. It was dropped, to start clean."


@plainly
def check_exercise(
    name: str | Callable[..., Any],
    answer: str | Callable[..., Any] | None = None,
    *,
    inputs: Callable[[int, int], Iterable[Any]] | None = None,
    expected: Callable[[list[Any], int], Any] | None = None,
    forbid: str | Iterable[str] = (),
    require: str | Iterable[str] = (),
    max_bytes: Limit = None,
    max_calls: Limit = None,
    max_steps: Limit = None,
    max_peers: Limit = None,
    max_group_bytes: GroupLimit = None,
    in_place: bool | None = None,
    through_calls: bool | None = None,
    rtol: float | None = None,
    atol: float | None = None,
) -> Verdict:
    """Try the function called `name`, or `answer`, on the ranks, and show how it did.

    A wrong answer raises nothing: the result is true if the exercise is solved. For an exercise
    of your own, `inputs(rank, world_size)` lists a rank's argument, or tuple of arguments, for
    each test case, and `expected(given, rank)` gives a rank's result from all the ranks' arguments.
    `forbid` names ops, or "collectives", and `require` the ops that must be used. The limits hold
    for each case, and may be functions of `given`. With `in_place=True` the result must be in the
    first argument, and with `in_place=False` it must be returned.

    `max_group_bytes(given, op, ranks)` limits what a rank gives to one op among those ranks. With
    `through_calls`, a result must change when the calls deliver other data. That is the default if
    a rule names or limits calls that carry data. `rtol` and `atol` replace the default tolerance.
    """
    if (session := current()) is None:
        raise RuntimeError(
            "No lab is running here. Call rankbook.start() first, and check_exercise in an "
            "ordinary cell, not under %%px."
        )
    if callable(name):
        name, answer = getattr(name, "__name__", "answer"), answer or name
    if not isinstance(name, str):
        raise TypeError(f"An exercise is named by a string or a function, not by {name!r}.")
    limits = {"max_bytes": max_bytes, "max_calls": max_calls}
    limits |= {"max_steps": max_steps, "max_peers": max_peers}
    exercise: str | wire.Packed
    modules = set[str]()
    fields: dict[str, Any] = {"inputs": inputs, "expected": expected, "in_place": in_place}
    fields |= {"through_calls": through_calls, "rtol": rtol, "atol": atol}
    fields |= {"max_group_bytes": max_group_bytes, **limits}
    if forbid or require or any(value is not None for value in fields.values()):
        # Frame 1 is that of `plainly`.
        follow([str(sys._getframe(2).f_globals.get("__name__"))])
        _validate(fields, limits)
        name, task, starter = name.strip(), "", ""
        fields |= _op_rules(forbid, require)
        if through_calls is None:
            limited = max_group_bytes or any(limits.values())
            fields["through_calls"] = bool(forbid or limited or _carrying(fields["require"]))
        exercise = _pickled(fields, "The exercise", modules)
        follow(sorted(modules))
    else:
        name, task, starter = _course_exercise(session, name)
        exercise = name
    function, note = _locate(session, name if answer is None else answer, modules)
    if function is None:
        verdict = Verdict(name, note=f"{note}\n{task}".strip(), starter=starter)
    else:
        plans = _plans(session, exercise, function, modules)
        if session.unanswered():
            session.rebuild()
            note = f"{note}\n{_DROPPED}".strip()
        tries = list(_tries(session, plans))
        if tries[-1].ok and (bypass := _bypass(session, plans)):
            tries[-1].problems.append(bypass)
        verdict = Verdict(name, tries, len(plans), note)
        session.call(trial.forget)
    publish(verdict._bundle())
    return verdict


def _course_exercise(session: Session, typed: str) -> tuple[str, str, str]:
    """Its name, task and starter."""
    (known,) = session.call(trial.catalogue, on=0)
    if (name := re.sub(r"[\s-]+", "_", typed.strip().lower())) not in known:
        raise ValueError(
            f"There is no exercise called {typed!r}. Choose from {', '.join(known)}; or, for one "
            "of your own, give `inputs` and `expected`."
        )
    task, starter = known[name]
    return name, task, starter


def _validate(fields: dict[str, Any], limits: dict[str, Limit]) -> None:
    try:
        for function in fields["inputs"], fields["expected"]:
            inspect.signature(function).bind(0, 0)
    except TypeError:
        raise TypeError(
            "An exercise of your own needs two functions: inputs(rank, world_size), which lists a "
            "rank's input for each test case, and expected(given, rank)."
        ) from None
    for key, limit in limits.items():
        if not (limit is None or callable(limit) or isinstance(limit, int | float)):
            raise TypeError(f"{key} is a number or a function of the inputs, not {limit!r}.")
    for key in "in_place", "through_calls":
        if fields[key] not in (None, True, False):
            raise TypeError(f"{key} is True, False or None, not {fields[key]!r}.")
    for key in "rtol", "atol":
        if not ((value := fields[key]) is None or (isinstance(value, int | float) and value >= 0)):
            raise ValueError(f"{key} is a number from 0 upwards, not {value!r}.")
    if not ((limit := fields["max_group_bytes"]) is None or callable(limit)):
        raise TypeError(f"max_group_bytes is a function of (given, op, ranks), not {limit!r}.")


def _op_rules(forbid: Any, require: Any) -> dict[str, list[str]]:
    forbid, require = op_names(forbid), op_names(require)
    if both := sorted({*forbid} & {*require}):
        raise ValueError(f"{both[0]} is both required and forbidden, so no answer could pass.")
    return {"forbid": forbid, "require": require}


def _pickled(value: Any, what: str, modules: set[str]) -> wire.Packed:
    """Adds to `modules` those that the ranks will import for it."""

    def note(part: object) -> None:
        if isinstance(part, ModuleType):
            modules.add(part.__name__)
        elif inspect.isfunction(part) or inspect.isclass(part):
            modules.add(str(part.__module__))

    try:
        return wire.dumps(value, note)
    except Exception as error:
        raise TypeError(
            f"{what} uses something that cannot be sent to the ranks: {error}."
        ) from None


def _locate(
    session: Session, answer: object, modules: set[str]
) -> tuple[str | wire.Packed | None, str]:
    """A name on the ranks, a function of the notebook's, pickled, or None; and a remark on it."""
    if callable(answer):
        return _pickled(answer, "The answer", modules), ""
    if not isinstance(answer, str):
        raise TypeError(f"An answer is a function or its name, not {answer!r}.")
    local = vars(sys.modules["__main__"]).get(answer)
    defined = session.call(trial.defines, answer)
    if all(defined):
        both = f"This is the `{answer}` on the ranks. For the notebook's own, use answer={answer}."
        return answer, both if callable(local) else ""
    if callable(local):
        return _pickled(local, f"`{answer}`", modules), ""
    missing = ranks_label(rank for rank, has in enumerate(defined) if not has)
    return None, f"There is no function called `{answer}` on {missing}."


def _plans(
    session: Session, exercise: str | wire.Packed, function: str | wire.Packed, modules: set[str]
) -> list[tuple[CaseSpec, ...]]:
    """`plans[n][r]` is rank r's account of try n."""
    if modules:
        session.on_agent(trial.load, modules)
    [made] = session.call(trial.make_inputs, exercise, on=0)
    plans = list(zip(*session.on_agent(trial.prepare, exercise, function, made), strict=True))
    if not any(own.expects or any(own.rules) for plan in plans for own in plan):
        raise ValueError(
            "`expected` returned None on every rank and there is no rule, so any answer would "
            "pass. Does it lack a `return`?"
        )
    return plans


def _tries(session: Session, plans: list[tuple[CaseSpec, ...]]) -> Iterator[Try]:
    """Up to the first that fails."""
    for number, plan in enumerate(plans):
        result = session.scratch(_CELL.format(number=number), file=_FILE)
        # A misused buffer fails a test case too, since its result is then a matter of luck.
        kinds = {Kind.HAZARD} if result.ok else FAILURES
        problems = [finding.message for finding in result.findings if finding.kind in kinds]
        rows = [RankResult(own.given) for own in plan]
        if unanswered := session.unanswered():
            problems = _strays(result, unanswered) if result.ok else problems
            session.rebuild()
        if result.ok:
            judged, functions = zip(*session.call(trial.judge, number), strict=True)
            rows = [row._replace(given=own.given) for own, row in zip(plan, judged, strict=True)]
            problems = problems or plan[0].rules.broken_by(
                result, dict(enumerate(functions)), watched=session.cluster.watching
            )
            if plan[0].rules.by_group and not problems:
                sent = group_traffic(result)
                [limits] = session.call(trial.group_limits, number, list(sent), on=0)
                problems = list(over_group_limits(sent, limits))
        uneven = len({own.label for own in plan}) > 1
        this = Try(plan[0].label + " on rank 0" * uneven, result, rows, problems)
        yield this
        if not this.ok:
            problems += filter(None, session.call(trial.hint, number, result.calls, on=0))
            return


def _carrying(names: Iterable[str]) -> list[str]:
    return [name for name in names if any(carries(name, op) for op in (*OPS, "send"))]


def _bypass(session: Session, plans: list[tuple[CaseSpec, ...]]) -> str:
    """For an answer that is right: how it went round its calls, if it did."""
    needy = {rank for plan in plans for rank, own in enumerate(plan) if own.needs_others}
    if not (needy and session.cluster.watching):
        return ""
    for changed in _tampered(session, len(plans), ""):
        if not (needy := needy - changed):
            break
    else:
        return (
            f"The result on {ranks_label(needy)} did not come through the calls: it stayed the "
            "same when the check changed the data that they deliver. The ranks may exchange data "
            "only through torch.distributed."
        )
    for name in _carrying(plans[0][0].rules.require):
        if not any(_tampered(session, len(plans), name)):
            return (
                f"The exercise asks for {name}, but the result does not use it: it stayed the "
                f"same when the check changed the data that {name} delivers."
            )
    return ""


def _tampered(session: Session, cases: int, name: str) -> Iterator[set[int]]:
    """Runs the answer again and again, and gives the ranks whose result each run has changed."""
    # A maximum or a test may well survive one kind of change.
    for fill, number in itertools.product((None, 0, 127), range(cases)):
        code = _CELL.format(number=f"{number}, {(name, fill)!r}")
        # Wrong data may keep a right answer from ever converging.
        result = session.scratch(code, file=_FILE, timeout=_TAMPERED_SECONDS)
        if session.unanswered():
            session.rebuild()
        flags = session.call(trial.changed, number) if result.ok else [True] * session.world_size
        yield {rank for rank, flag in enumerate(flags) if flag}


def _strays(result: CellResult, unanswered: dict[Channel, int]) -> list[str]:
    calls = [
        c
        for c in result.calls
        if c._sequence.number >= unanswered.get(c._sequence.channel, math.inf)
    ]
    return [
        f"No rank answered the {call_label(call)} of rank {call.rank}.\n"
        f"  {line_label(call.file, call.line)}".rstrip()
        for call in calls[:1]
    ] or ["The function left a call unanswered."]
