"""Checks the reader's function on real ranks."""

from __future__ import annotations

import keyword
import re
import sys
from collections.abc import Callable, Iterable
from typing import Any

from rankbook import _wire
from rankbook._lab import Lab, current
from rankbook._notebook.exercise_verdict import Try, Verdict, broken_rules
from rankbook._ops import OPS, find_op
from rankbook._output import publish
from rankbook._records import FAILURES, CellResult, Kind
from rankbook._text import ranks_label

Limit = float | Callable[[list[Any]], float] | None

# A diagnosis quotes the last line, where it reads as the call that it is.
_CELL = """from rankbook._engine.exercise import attempt as _attempt
with _attempt({number}) as ({name}, inputs, results):
    results.append({name}(*inputs))"""


def check_exercise(
    name: str | Callable[..., Any],
    answer: str | Callable[..., Any] | None = None,
    *,
    inputs: Callable[[int, int], Iterable[Any]] | None = None,
    expected: Callable[[list[Any], int], Any] | None = None,
    forbid: str | Iterable[str] = (),
    max_bytes: Limit = None,
    max_calls: Limit = None,
    lab: Lab | None = None,
) -> Verdict:
    """Try the function called `name`, or `answer`, on the ranks, and show how it did.

    A wrong answer raises nothing: the result is true if the exercise is solved. For an exercise
    of your own, `inputs(rank, world_size)` lists a rank's argument, or tuple of arguments, for
    each try, and `expected(given, rank)` gives a rank's result from all the ranks' arguments.
    `forbid` names ops, or "collectives". `max_bytes` and `max_calls` limit each rank in each try,
    and may be functions of `given`.
    """
    if (lab := lab or current()) is None:
        raise RuntimeError(
            "No lab is running here. Call rankbook.start() first, and check_exercise in an "
            "ordinary cell, not under %%px."
        )
    if callable(name):
        name, answer = getattr(name, "__name__", "answer"), answer or name
    if not isinstance(name, str):
        raise TypeError(f"An exercise is named by a string or a function, not by {name!r}.")
    name, rules = name.strip(), None
    if inputs is None and expected is None and (forbid, max_bytes, max_calls) == ((), None, None):
        name = _built_in(lab, name)
    else:
        rules = _rules(inputs, expected, forbid, max_bytes, max_calls)
    verdict = _check(lab, name, name if answer is None else answer, rules)
    publish(verdict._bundle())
    return verdict


def _built_in(lab: Lab, name: str) -> str:
    known: list[str] = lab._call("exercise:catalogue", on=0)[0]
    if (spelled := re.sub(r"[\s-]+", "_", name.lower())) not in known:
        raise ValueError(
            f"There is no exercise called {name!r}. Choose from {', '.join(known)}; or, for one "
            "of your own, give `inputs` and `expected`."
        )
    return spelled


def _rules(inputs: Any, expected: Any, forbid: str | Iterable[str], *limits: Limit) -> _wire.Packed:
    if not (callable(inputs) and callable(expected)):
        raise TypeError(
            "An exercise of your own needs two functions: inputs(rank, world_size), which lists a "
            "rank's input for each try, and expected(given, rank)."
        )
    ops: list[str] = []
    for item in re.findall(r"[^\s,]+", forbid) if isinstance(forbid, str) else forbid:
        op = str(getattr(item, "__name__", item)).rpartition(".")[2]
        ops += set(OPS) - {"send/recv"} if op == "collectives" else [find_op(op).name]
    rules = {"inputs": inputs, "expected": expected, "forbid": ops}
    for key, limit in zip(("max_bytes", "max_calls"), limits, strict=True):
        if not (limit is None or callable(limit) or isinstance(limit, int | float)):
            raise TypeError(f"{key} is a number or a function of the inputs, not {limit!r}.")
        rules[key] = limit
    return _pickled(rules, "The exercise")


def _pickled(value: Any, what: str) -> _wire.Packed:
    try:
        return _wire.dumps(value)
    except Exception as error:
        raise TypeError(
            f"{what} uses something that cannot be sent to the ranks: {error}."
        ) from None


def _locate(lab: Lab, answer: Any, notes: list[str]) -> str | _wire.Packed:
    """A name on the ranks, or a function of the notebook's, pickled."""
    if not isinstance(answer, str):
        if not callable(answer):
            raise TypeError(f"An answer is a function or its name, not {answer!r}.")
        return _pickled(answer, "The answer")
    local = vars(sys.modules["__main__"]).get(answer)
    missing = [rank for rank, has in enumerate(lab._call("exercise:defines", answer)) if not has]
    if callable(local) and missing:
        return _pickled(local, f"`{answer}`")
    if callable(local):
        notes.append(
            f"This is the `{answer}` on the ranks. For the notebook's own, use answer={answer}."
        )
    elif missing:
        notes.append(f"There is no function called `{answer}` on {ranks_label(missing)}.")
    return answer


def _check(lab: Lab, name: str, answer: Any, rules: _wire.Packed | None) -> Verdict:
    verdict = Verdict(name)
    facts = lab._call("exercise:prepare", name, _locate(lab, answer, verdict._notes), rules)
    first = facts[0]
    if all("inputs" in each for each in facts):
        verdict._planned = len(first["inputs"])
    elif first["starter"]:
        verdict._notes.append(f"{first['task']} Start from this:\n\n%%px\n{first['starter']}")
    usable = name.isidentifier() and not keyword.iskeyword(name)
    called = name if usable and name not in ("inputs", "results") else "answer"
    for number in range(verdict._planned):
        result = lab._scratch(_CELL.format(number=number, name=called))
        limits = first["forbid"], first["max_bytes"][number], first["max_calls"][number]
        problems = _findings(result) or broken_rules(result, *limits)
        if (limits[0] or limits[1:] != (None, None)) and not lab._cluster.watching:
            problems.append(
                "The exercise limits your calls, but with the watcher off none is seen."
            )
        rows = lab._call("exercise:judge", number) if result.ok else []
        verdict._tries.append(Try(first["inputs"][number], result, rows, problems))
        if not verdict._tries[-1].ok:
            break
    lab._call("exercise:forget")
    return verdict


def _findings(result: CellResult) -> list[str]:
    """A misused buffer fails a try too, since its result is then a matter of luck."""
    kinds = {Kind.HAZARD} if result.ok else FAILURES
    return [finding.message for finding in result.findings if finding.kind in kinds]
