"""The lines of a finding that say why the ranks disagree."""

import ast
import re
from collections import Counter
from collections.abc import Mapping, Sequence

from rankbook._core.findings import indented
from rankbook._core.paths import Caught, Decision, Iteration, Values
from rankbook._core.protocol import Frame
from rankbook._core.text import alike, line_label, listed, plural, ranks_label
from rankbook._diagnose.paths import leads, program
from rankbook._diagnose.paths.forks import Fork
from rankbook._diagnose.paths.judging import ForkComparison, Strength
from rankbook._diagnose.paths.splits import Order, Split
from rankbook._diagnose.scene import Activity, Scene, table

_MOST_VALUES, _MOST_ROWS = 3, 4
_TIMES = ("not at all", "once", "twice", "three times", "four times", "five times", "six times")
_STALE = "These are the values at the stop, and may have changed since that line ran."


def describe(scene: Scene, split: Split, ranks: Sequence[int]) -> list[str]:
    """`ranks` are those that have a part in the failure."""
    lines = [f"rankbook could not compare the ranks' paths: {split.problem}"] * bool(split.problem)
    if split.order:
        lines += _order(scene, split.order)
    elif split.idle:
        lines += [
            f"On {ranks_label(own)} there is no gradient for "
            f"{listed([f'`{name}`' for name in names], 4)}, so DDP has not begun to reduce there."
            for names, own in [*alike(split.idle).items()][:_MOST_ROWS]
        ]
    elif split.loops:
        runs = [f"the loop on {_place(scene, loop)} {_times(n)}" for _, loop, n in split.loops]
        (one, _, _), (other, _, _) = split.loops
        lines.append(f"Rank {one} runs {runs[0]}, and rank {other} {runs[1]}.")
        lines += indented(_quote(scene, loop.file, loop.line) for _, loop, _ in split.loops)
    elif len(split.forks) == 1:
        one_fork = split.forks[0]
        lines += _KINDS[one_fork.fork.kind](scene, one_fork, split.sure)
    elif split.forks:
        lines.append("The ranks may have taken different paths at one of these lines:")
        for each in sorted(split.forks, key=lambda each: (each.fork.depth, each.fork.line)):
            lines += indented([_quote(scene, each.fork.file, each.fork.line)])
            lines += indented(indented(_rows(_decisions(each), only_differing=True)))
        lines += [_STALE] * (len(lines) > len(split.forks) + 1)
    if loop := split.unplaced:
        lines.append(
            "Without the ranks' variables, it was not checked whether they are in different "
            f"iterations of {_quote(scene, loop.file, loop.line)}"
        )
    if split.iterations:
        first_turn = next(iter(split.iterations.values()))
        lines.append(f"The calls are from different iterations of {_quote(scene, *first_turn[:2])}")
        lines += indented(_table({rank: _turn(each) for rank, each in split.iterations.items()}))
    if not (split.sure and any(each.fork.kind == "try" for each in split.forks)):
        lines += caught_by_some(scene, ranks) if split else []
    return lines


def _quote(scene: Scene, file: str, line: int) -> str:
    """A library's file goes by its path inside the package."""
    return re.sub(r"^[^,]*-packages/", "", line_label(file, line, scene.cell))


def _place(scene: Scene, where: Fork | Iteration | Frame) -> str:
    return _quote(scene, where.file, where.line).partition(": ")[0]


def _times(count: int) -> str:
    """Never beginning with a digit, since it follows a line's number."""
    return _TIMES[count] if count < len(_TIMES) else f"a total of {count:,} times"


def _ordinal(number: int) -> str:
    """From 0."""
    count = number + 1
    ending = "th" if count % 100 in (11, 12, 13) else {1: "st", 2: "nd", 3: "rd"}.get(count % 10)
    return f"{count}{ending or 'th'}"


def _table(rows: Mapping[int, str]) -> list[str]:
    lines = table({rank: Activity("", text) for rank, text in rows.items()}) if rows else []
    return lines if len(lines) <= _MOST_ROWS + 1 else [*lines[:_MOST_ROWS], "…"]


def _assigned(values: Values) -> str:
    return ", ".join(f"{name} = {value}" for name, value in values[:_MOST_VALUES])


def _turn(turn: Iteration) -> str:
    known = "" if turn.number is None else f"in its {_ordinal(turn.number)} iteration"
    return ", with ".join(filter(None, [known, _assigned(turn.values)]))


def _ranks(one: ForkComparison) -> list[int]:
    return [one.other] if one.lead.answers else sorted({*one.lead.owners, *one.lead.others})


def _decisions(one: ForkComparison) -> dict[int, Decision]:
    readings = {rank: one.reading(rank) for rank in _ranks(one)}
    if (item := one.item) is not None:
        return {rank: each.loose[item] for rank, each in readings.items() if item < len(each.loose)}
    if one.key is None:
        return {rank: reading.now for rank, reading in readings.items()}
    return {rank: each.firm[one.key] for rank, each in readings.items() if one.key in each.firm}


def _differing(decisions: Mapping[int, Decision]) -> list[str]:
    values = [dict(decision.values) for decision in decisions.values()]
    names = dict.fromkeys(name for own in values for name in own)
    return [name for name in names if len({own[name] for own in values if name in own}) > 1]


def _rows(
    decisions: Mapping[int, Decision], only_differing: bool = False, leaves: str = ""
) -> list[str]:
    """A row for each outcome, with the values that differ, or else those that only some have."""
    known = Counter(name for each in decisions.values() for name, _ in each.values)
    partial = [name for name, count in known.items() if count < max(len(decisions), 2)]
    names = (_differing(decisions) or partial * (not only_differing))[:_MOST_VALUES]
    outcomes = {rank: each.outcome for rank, each in decisions.items()}
    groups = alike(outcomes if len({*outcomes.values()}) > 1 else decisions)
    rows: dict[int, str] = {}
    for ranks in groups.values():
        values = [dict(decisions[rank].values) for rank in ranks]
        found = {name: [*dict.fromkeys(v[name] for v in values if name in v)] for name in names}
        separator = "; " if any(len(each) > 1 for each in found.values()) else ", "
        text = separator.join(f"{name} = {listed(each, 3)}" for name, each in found.items() if each)
        if text and leaves and outcomes[ranks[0]] is False:
            text += f", which leads to `{leaves}`"
        rows |= dict.fromkeys(ranks if text else (), text)
    return _table(rows)


def _origin(scene: Scene, one: ForkComparison, names: Sequence[str]) -> list[str]:
    """Where a variable that differs was computed, if one line does that."""
    for name in (each.removeprefix("len(").removesuffix(")") for each in names):
        body = one.hop.body
        match program.assignments(body, name) if body and name.isidentifier() else []:
            case [ast.Assign() | ast.AnnAssign() as binding] if "rank" not in name:
                return [f"`{name}` comes from {_quote(scene, one.fork.file, binding.lineno)}"]
    return []


def _condition(scene: Scene, one: ForkComparison, sure: bool) -> list[str]:
    fork, decisions = one.fork, _decisions(one)
    differing = _differing(decisions)
    telling = (n for n, test in fork.conditions if any(d in ast.unparse(test) for d in differing))
    line = next(telling, fork.line) if len(fork.conditions) > 1 else fork.line
    verb = "took" if sure else "probably took"
    rows = _rows(decisions, leaves=fork.leaves)
    lines = [f"The ranks {verb} different paths at {_quote(scene, fork.file, line)}"]
    lines += indented(rows)
    if not differing:
        lines += _tally(scene, one)
    if one.key:
        loops = {loop.line: loop for loop in fork.loops}
        turns = [
            f"the {_ordinal(number)} iteration of the loop on {_place(scene, loops[at])}"
            for at, number in one.key
        ]
        lines.append(f"That was in {' and '.join(turns)}.")
    if one.item is not None:
        loop = fork.loops[-1]
        variables = program.names_in(loop.target) if loop.target else []
        named = tuple(pair for pair in decisions[one.owner].values if pair[0] in variables)[:1]
        turn = (
            f"That was in the {_ordinal(one.item)} iteration of the loop on {_place(scene, loop)}"
        )
        lines.append(", with ".join(filter(None, [turn, _assigned(named)])) + ".")
    if fork.leaves and not any("leads to" in row for row in rows):
        lines.append(f"A rank that takes its `{fork.leaves}` skips the {one.lead.site.op}.")
    return lines + [_STALE] * bool(rows and one.key is None) + _origin(scene, one, differing)


def _tally(scene: Scene, one: ForkComparison) -> list[str]:
    """How often each rank has made the call, if the records reach back to the first."""
    site, ranks = one.lead.site, _ranks(one)
    made = {rank: own[site] for rank, own in leads.counts(scene, one.lead.call, ranks).items()}
    if not all(leads.trail(scene, rank).whole for rank in ranks) or site.op in ("send", "recv"):
        return []
    place = _place(scene, Frame(site.file, site.line, "", True))
    groups = sorted(alike(made).items(), reverse=True)
    if len(groups) < 2:
        return []
    (most, first), *rest = groups[:_MOST_ROWS]
    others = ", ".join(f"{ranks_label(own)} {_times(count)}" for count, own in rest)
    who = ranks_label(first).capitalize()
    return [f"{who} came to the {site.op} on {place} {_times(most)}, and {others}."]


def _lengths(scene: Scene, one: ForkComparison) -> dict[int, int]:
    """How often each rank runs a loop, from what it runs over or else from the calls in it."""
    fork, site, ranks = one.fork, one.lead.site, _ranks(one)
    known = {rank: d.outcome for rank, d in _decisions(one).items() if d.outcome is not None}
    known = known if fork.kind == "for" else {}
    if {one.owner, one.other} <= {*known}:
        return dict(known)
    made = {rank: own[site] for rank, own in leads.counts(scene, one.lead.call, ranks).items()}
    # Each iteration makes the call once if nothing else decides that, and no helper makes it.
    plain = one.course.forks[-1] is fork and fork.depth == len(one.course.hops) - 1
    once = plain and not one.lead.call._via and len(one.course.forks) == 1
    number = one.number(one.owner, fork)
    begun = known.get(one.owner) if number is None else number + 1
    once |= plain and begun == made[one.owner]
    whole = all(leads.trail(scene, rank).whole for rank in ranks)
    uneven = len({*made.values()}) > 1
    return made | known if once and whole and uneven and not fork.loops else {}


def _loop(scene: Scene, one: ForkComparison, sure: bool) -> list[str]:
    fork, decisions = one.fork, _decisions(one)
    quoted, rows = _quote(scene, fork.file, fork.line), _rows(decisions, only_differing=True)
    groups = sorted(alike(_lengths(scene, one)).items(), reverse=True)
    if len(groups) > 1:
        (most, first), *rest = groups[:_MOST_ROWS]
        number = one.number(first[0], fork)
        verb = "would run" if number is not None and number + 1 < most else "ran"
        others = ", ".join(f"{ranks_label(own)} {_times(count)}" for count, own in rest)
        who = ranks_label(first).capitalize()
        lines = [f"{who} {verb} the loop on {_place(scene, fork)} {_times(most)}, and {others}."]
        lines += indented([quoted, *rows])
    else:
        who = ranks_label(one.lead.owners).capitalize()
        verb = "ran" if sure else "probably ran"
        lines = [f"{who} {verb} more iterations than rank {one.other} of the loop on {quoted}"]
        lines += [*indented(rows), *_tally(scene, one)]
    stale = [_STALE] * bool(rows and one.key is None)
    return lines + stale + _origin(scene, one, _differing(decisions))


def _try(scene: Scene, one: ForkComparison, sure: bool) -> list[str]:
    fork = one.fork
    caught = {rank: own[0] for rank in _ranks(one) if (own := one.caught(rank))}
    line = next((each.handler.line for each in caught.values()), fork.line)
    verb = "took" if sure or one.strength == Strength.PROVED else "probably took"
    lines = [f"The ranks {verb} different paths at {_quote(scene, fork.file, line)}"]
    for each, ranks in [*alike(caught).items()][:2]:
        lines += indented(_caught(scene, each, ranks))
    if caught and (rest := [rank for rank in _ranks(one) if rank not in caught]):
        lines += indented([f"{ranks_label(rest)} caught nothing there"])
    if not caught and (handling := one.lead.call._handling) and one.lead.live:
        who, text = ranks_label(one.lead.owners), handling.text.partition("\n")[0]
        lines += indented([f"{who} caught {text}"])
    return lines if caught else lines + _tally(scene, one)


def _caught(scene: Scene, caught: Caught, ranks: Sequence[int]) -> list[str]:
    details = [f"raised at {scene.line(caught.source)}"] if caught.source else []
    for turn in caught.iterations[-2:]:
        loop = f"the loop on {_place(scene, turn)}"
        if turn.number is not None:
            loop = f"the {_ordinal(turn.number)} iteration of {loop}"
        details.append(", with ".join(filter(None, [f"in {loop}", _assigned(turn.values)])))
    if caught.step and all(turn.number is None for turn in caught.iterations):
        details.append(f"after {plural(caught.step, 'optimizer step')}")
    again = f" (the first of {caught.times:,} there)" * (caught.times > 1)
    return [f"{ranks_label(ranks)} caught {caught.text}{again}", *indented(details)]


def caught_by_some(scene: Scene, ranks: Sequence[int]) -> list[str]:
    """An exception that only some ranks caught, which may be what a condition has tested."""
    caught = {rank: {c.handler[:2]: c for c in leads.trail(scene, rank).caught} for rank in ranks}
    for rank, own in caught.items():
        for place, each in own.items():
            some = [other for other in ranks if place in caught[other]]
            if len(some) < len(ranks) and not each.text.startswith(("Import", "ModuleNot")):
                opening = f"Only {ranks_label(some)} went through {scene.line(each.handler)}"
                return [opening, *indented(_caught(scene, each, [rank]))]
    return []


def _order(scene: Scene, order: Order) -> list[str]:
    loop, differs = order.loop, "differs" if order.seen else "can differ"
    if not order.same_items:
        how = f"whose {'keys' if order.container == 'dict' else 'items'} differ"
    elif order.container == "dict":
        how = "whose keys are in another order on each rank"
    else:
        how = f"whose order {differs} between the ranks"
    rows = {
        rank: _assigned(turn.values)
        for rank in order.items
        for turn in leads.trail(scene, rank).iterations
        if turn[:2] == (loop.file, loop.line) and turn.values
    }
    keys = {rank: listed(items, 4) for rank, items in order.items.items()}
    if len({*keys.values()}) > 1 and max(map(len, keys.values())) < 60:
        rows = {r: f"{rows[r]} (of {text})" if r in rows else text for r, text in keys.items()}
    shown = indented(_table(rows)) if len({*rows.values()}) > 1 else []
    quoted = _quote(scene, loop.file, loop.line)
    return [f"The calls follow a {order.container} {how}, at {quoted}", *shown]


_KINDS = {"if": _condition, "for": _loop, "while": _loop, "try": _try}
