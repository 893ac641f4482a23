"""Checks the reader's function on real ranks."""

from __future__ import annotations

import inspect
import keyword
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

from rankbook._cluster.session import Session, current
from rankbook._core import wire
from rankbook._core.ops import OPS, find_op
from rankbook._core.records import FAILURES, CellResult, Kind
from rankbook._core.refusals import plainly
from rankbook._core.remote import RemoteModule
from rankbook._core.text import ranks_label
from rankbook._features.exercises.rules import Rules
from rankbook._features.exercises.verdict import Row, Try, Verdict
from rankbook._plot.display import publish

if TYPE_CHECKING:
    from rankbook._features.exercises.on_rank import trial
    from rankbook._features.exercises.on_rank.course import Limit
else:
    trial = RemoteModule("rankbook._features.exercises.on_rank.trial")

_CELL = """from rankbook._features.exercises.on_rank.trial import attempt as _attempt
with _attempt({number}) as ({name}, inputs, results):
    results.append({name}(*inputs))"""
# A diagnosis may quote that call, which the reader never wrote, or warn of inputs that are gone.
_BESIDE_THE_POINT = re.compile(r"\n +line 3: results\.append\(.*|; `.* may hold partial data [^.]*")


@plainly
def check_exercise(
    name: str | Callable[..., Any],
    answer: str | Callable[..., Any] | None = None,
    *,
    inputs: Callable[[int, int], Iterable[Any]] | None = None,
    expected: Callable[[list[Any], int], Any] | None = None,
    forbid: str | Iterable[str] = (),
    max_bytes: Limit = None,
    max_calls: Limit = None,
) -> Verdict:
    """Try the function called `name`, or `answer`, on the ranks, and show how it did.

    A wrong answer raises nothing: the result is true if the exercise is solved. For an exercise
    of your own, `inputs(rank, world_size)` lists a rank's argument, or tuple of arguments, for
    each try, and `expected(given, rank)` gives a rank's result from all the ranks' arguments.
    `forbid` names ops, or "collectives". `max_bytes` and `max_calls` limit each rank in each try,
    and may be functions of `given`.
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
    exercise: str | wire.Packed
    if forbid or any(part is not None for part in (inputs, expected, max_bytes, max_calls)):
        name, task, starter = name.strip(), "", ""
        exercise = _own_exercise(inputs, expected, forbid, max_bytes=max_bytes, max_calls=max_calls)
    else:
        name, task, starter = _course_exercise(session, name)
        exercise = name
    function, note = _locate(session, name if answer is None else answer)
    if function is None:
        verdict = Verdict(name, note=f"{note}\n{task}".strip(), starter=starter)
    else:
        plans = list(zip(*session.call(trial.prepare, exercise, function), strict=True))
        verdict = Verdict(name, list(_tries(session, name, plans)), len(plans), note)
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


def _own_exercise(
    inputs: Any, expected: Any, forbid: str | Iterable[str], **limits: Limit
) -> wire.Packed:
    try:
        for function in inputs, expected:
            inspect.signature(function).bind(0, 0)
    except TypeError:
        raise TypeError(
            "An exercise of your own needs two functions: inputs(rank, world_size), which lists a "
            "rank's input for each try, and expected(given, rank)."
        ) from None
    for key, limit in limits.items():
        if not (limit is None or callable(limit) or isinstance(limit, int | float)):
            raise TypeError(f"{key} is a number or a function of the inputs, not {limit!r}.")
    fields = {"inputs": inputs, "expected": expected, "forbid": _ops(forbid), **limits}
    return _pickled(fields, "The exercise")


def _ops(forbid: Any) -> list[str]:
    """From names or torch's functions: one, several, or several names in one string."""
    items = [forbid] if isinstance(forbid, str) or callable(forbid) else forbid
    text = " ".join(str(getattr(item, "__name__", item)) for item in items)
    ops: list[str] = []
    for word in (word.rpartition(".")[2] for word in text.replace(",", " ").split()):
        ops += set(OPS) - {"send/recv"} if word == "collectives" else [find_op(word).name]
    return ops


def _pickled(value: Any, what: str) -> wire.Packed:
    try:
        return wire.dumps(value)
    except Exception as error:
        raise TypeError(
            f"{what} uses something that cannot be sent to the ranks: {error}."
        ) from None


def _locate(session: Session, answer: object) -> tuple[str | wire.Packed | None, str]:
    """A name on the ranks, a function of the notebook's, pickled, or None; and a remark on it."""
    if callable(answer):
        return _pickled(answer, "The answer"), ""
    if not isinstance(answer, str):
        raise TypeError(f"An answer is a function or its name, not {answer!r}.")
    local = vars(sys.modules["__main__"]).get(answer)
    defined = session.call(trial.defines, answer)
    if all(defined):
        both = f"This is the `{answer}` on the ranks. For the notebook's own, use answer={answer}."
        return answer, both if callable(local) else ""
    if callable(local):
        return _pickled(local, f"`{answer}`"), ""
    missing = ranks_label(rank for rank, has in enumerate(defined) if not has)
    return None, f"There is no function called `{answer}` on {missing}."


def _tries(session: Session, name: str, plans: list[tuple[dict[str, Any], ...]]) -> Iterator[Try]:
    """Up to the first that fails. `plans[n][r]` is rank r's account of try n."""
    if not name.isidentifier() or keyword.iskeyword(name) or name in ("inputs", "results"):
        name = "answer"
    for number, plan in enumerate(plans):
        result = session.scratch(_CELL.format(number=number, name=name))
        rules = Rules(*plan[0]["rules"])
        problems = _findings(result) or rules.broken_by(result, watched=session.cluster.watching)
        judged: list[Any] = session.call(trial.judge, number) if result.ok else [()] * len(plan)
        rows = [Row(own["given"], *judgement) for own, judgement in zip(plan, judged, strict=True)]
        uneven = len({own["label"] for own in plan}) > 1
        this = Try(plan[0]["label"] + " on rank 0" * uneven, result, rows, problems)
        yield this
        if not this.ok:
            return


def _findings(result: CellResult) -> list[str]:
    """A misused buffer fails a try too, since its result is then a matter of luck."""
    kinds = {Kind.HAZARD} if result.ok else FAILURES
    messages = [finding.message for finding in result.findings if finding.kind in kinds]
    return [_BESIDE_THE_POINT.sub("", message) for message in messages]
