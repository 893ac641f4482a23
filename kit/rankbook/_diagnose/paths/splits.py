"""Chooses what explains a hang or a mismatch, of all that was compared."""

import ast
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from rankbook._core.paths import Iteration
from rankbook._core.records import Call
from rankbook._diagnose.paths import forks, judging, leads, program
from rankbook._diagnose.paths.changes import RANK, is_set, is_uniform
from rankbook._diagnose.paths.forks import Fork
from rankbook._diagnose.paths.judging import ForkComparison, Strength
from rankbook._diagnose.paths.leads import Lead
from rankbook._diagnose.scene import Scene
from rankbook._diagnose.schedule import is_message

_MOST_SHOWN = 3


class Order(NamedTuple):
    """A loop in which the ranks have come to different items."""

    loop: Fork
    # "set", "dict" or "list"
    container: str
    # Whether the ranks have the same items, as far as is known.
    same_items: bool
    # By rank, the first items, where they are known.
    items: Mapping[int, tuple[str, ...]]
    # The ranks' items were seen to differ, which is more than that a set's order may.
    seen: bool


@dataclass
class Split:
    """Why the ranks disagree. It is false if nothing was found."""

    # The fork that did it, or else those that may have.
    forks: list[ForkComparison] = field(default_factory=list)
    sure: bool = False
    order: Order | None = None
    # Two loops, one that sends and one that receives, each with its length.
    loops: list[tuple[int, Fork, int]] = field(default_factory=list)
    # By rank, where ranks are at one line in different iterations of a loop.
    iterations: dict[int, Iteration] = field(default_factory=dict)
    # Nothing was found, but the ranks may be in different iterations of this loop.
    unplaced: Fork | None = None
    # By rank, the parameters for whose gradients DDP is still waiting there.
    idle: dict[int, tuple[str, ...]] = field(default_factory=dict)
    # The exception that ended the search.
    problem: str = ""

    def __bool__(self) -> bool:
        return bool(self.forks or self.order or self.loops or self.iterations or self.idle)


def of_hang(scene: Scene, stuck: Mapping[int, Call]) -> Split:
    found = leads.of_hang(scene, stuck)
    split = _choose(scene, found)
    if not split.sure and (loops := _message_loops(scene, found)):
        return Split(sure=True, loops=loops)
    return split


def of_mismatch(scene: Scene, calls: Mapping[int, Call]) -> Split:
    found = leads.of_mismatch(scene, calls)
    first = next(iter(calls.values()))
    routes = {leads.route_to(scene, call) for call in calls.values()}
    one_line = len({(c.file, c.line) for c in calls.values()}) == 1 and len(routes - {()}) <= 1
    together = one_line and () not in routes
    here = next((lead for lead in found if lead.site[:2] == (first.file, first.line)), None)
    if here and one_line and (order := _order(scene, here, [*calls])):
        return Split(sure=order.seen, order=order)
    iterations = _iterations(scene, [*calls]) if together else {}
    made = leads.counts(scene, first, [*calls]).values()
    lockstep = all(each == next(iter(made)) for each in made)
    lockstep &= len({(call._step, call.module, call.op) for call in calls.values()}) == 1
    split = _choose(scene, found)
    if is_message(first):
        return split if split.sure and split.forks[0].fork.kind != "for" else Split()
    if one_line and not iterations:
        # The ranks have met where they should, unless a fork shows otherwise beyond doubt.
        uneven = split.sure and split.forks[0].fork.loops and split.forks[0].fork.kind != "if"
        if (lockstep and not uneven) or not split.sure:
            return Split(unplaced=here and _unplaced(scene, here))
    split.iterations = iterations
    return split


def _choose(scene: Scene, found: Sequence[Lead]) -> Split:
    split = _choose_fork(scene, found)
    for lead in (lead for lead in found if lead.call._via.stage == "gradient" and not split.sure):
        everywhere = leads.trail(scene, lead.call.rank).idle
        idle = {
            rank: own
            for rank in lead.others
            if (own := tuple(n for n in leads.trail(scene, rank).idle if n not in everywhere))
        }
        if idle:
            return Split(idle=idle)
    return split


def _choose_fork(scene: Scene, found: Sequence[Lead]) -> Split:
    compared = []
    with_stack = {lead.site for lead in found if lead.live}
    for lead in found:
        each = judging.compare(scene, lead, forks.course(lead.route))
        least = _least(scene, lead, lead.site in with_stack)
        compared += [one for one in each if one.strength >= least]
    compared = [one for one in compared if one.lead.live or not _has_twin(scene, one, found)]
    compared.sort(key=lambda one: (-one.strength, not one.lead.live, one.fork.kind == "for"))
    distinct = {(one.fork.file, one.fork.line, one.fork.kind): one for one in reversed(compared)}
    best = [one for one in compared if one in distinct.values()]
    if not best:
        return Split()
    if best[0].strength >= Strength.BALANCED:
        return Split(best[:1], sure=True)
    top = [one for one in best if one.strength == best[0].strength]
    top = [one for one in top if one.hop.frame.user] or top[-1:]
    if best[0].strength == Strength.LIKELY and len(top) == 1:
        alone = len(best) == 1 or _names_ranks(best[0].fork)
        return Split(top, sure=alone and bool(scene.readings) and not best[0].lead.answers)
    return Split(top[:_MOST_SHOWN] if len(top) <= 2 * _MOST_SHOWN else [])


def _least(scene: Scene, lead: Lead, has_stack: bool) -> int:
    """How strong the evidence must be for a fork of this lead to be named."""
    mine = leads.trail(scene, lead.owners[0])
    if not lead.live and lead.site in mine.shared:
        # The source does not say which of its callers use this group.
        return Strength.PROVED + 1
    theirs = leads.trail(scene, lead.others[0])
    turns = [[each.number for each in trail.iterations] for trail in (mine, theirs)]
    waits = scene.stuck.get(lead.others[0])
    if waits and is_message(lead.call) and is_message(waits):
        # Messages go wrong in many ways that need no difference in the paths.
        return Strength.PROVED
    if mine.stack and mine.stack == theirs.stack and turns[0] == turns[1]:
        return Strength.LIKELY
    # A helper has many callers, of which the source alone does not say which have run.
    return Strength.LIKELY if has_stack and not lead.live else Strength.OPEN


def _names_ranks(fork: Fork) -> bool:
    return bool(fork.test and RANK.search(ast.unparse(fork.test)))


def _has_twin(scene: Scene, one: ForkComparison, found: Sequence[Lead]) -> bool:
    """Whether the other rank reaches the same line by a route of its own, which makes up for it."""
    for lead in found:
        if lead.site == one.lead.site and lead.route != one.lead.route and not lead.live:
            turned = lead._replace(owners=lead.others, others=lead.owners)
            each = judging.compare(scene, turned, forks.course(lead.route))
            if any(c.strength == Strength.PROVED and c.fork.kind == "if" for c in each):
                return True
    return False


def _iterations(scene: Scene, ranks: Sequence[int]) -> dict[int, Iteration]:
    """In the outermost loop in which the ranks' iterations are known to differ."""
    for turns in zip(*(leads.trail(scene, rank).iterations for rank in ranks), strict=False):
        numbers = {each.number for each in turns}
        if None not in numbers and len(numbers) > 1:
            return dict(zip(ranks, turns, strict=True))
    return {}


def _order(scene: Scene, lead: Lead, ranks: Sequence[int]) -> Order | None:
    course = forks.course(lead.route)
    read = [scene.readings.get(rank, {}).get(lead.route) for rank in ranks]
    for loop in course.loops:
        readings = (each[course.forks.index(loop)] if each else None for each in read)
        own = {r: one for r, one in zip(ranks, readings, strict=True) if one and one.container}
        turns = [
            each.values
            for rank in ranks
            for each in leads.trail(scene, rank).iterations
            if each[:2] == (loop.file, loop.line) and lead.live
        ]
        opaque = all(value.startswith("<") for values in turns for _, value in values)
        # Only ranks that are known to be at one item rule the order out.
        apart = len(turns) < len(ranks) or len({*turns}) > 1
        if len(own) < len(ranks):
            body, module = course.hops[loop.depth].body, program.read(loop.file).tree
            if loop.test and body and is_set(loop.test, body, module) and (apart or opaque):
                return Order(loop, "set", True, dict.fromkeys(ranks, ()), len({*turns}) > 1)
            continue
        orders = {rank: reading.items for rank, reading in own.items()}
        same = len({tuple(sorted(items)) for items in orders.values()}) == 1
        container, items = own[ranks[0]].container, orders[ranks[0]]
        if len({*orders.values()}) > 1 and apart and (same or container != "list"):
            return Order(loop, container, same, orders, True)
        # Objects that have no names still have an order, which their addresses decide.
        if container == "set" and len({*items}) < len(items):
            return Order(loop, container, True, orders, False)
    return None


def _unplaced(scene: Scene, lead: Lead) -> Fork | None:
    """Without the ranks' variables: an inner loop or one over a dict, which may differ."""
    course = forks.course(lead.route)
    for loop in reversed(() if scene.readings else course.loops):
        body, module = course.hops[loop.depth].body, program.read(loop.file).tree
        if loop.test and body and not is_uniform(loop.test, body, module):
            keyed = ast.unparse(loop.test).endswith((".items()", ".values()", ".keys()"))
            return loop if loop.loops or keyed else None
    return None


def _message_loops(scene: Scene, found: Sequence[Lead]) -> list[tuple[int, Fork, int]]:
    """A loop of sends and a loop of receives, if their lengths are the numbers of messages."""
    for waiting in (lead for lead in found if lead.live and is_message(lead.call)):
        owner, other = waiting.owners[0], waiting.others[0]
        made = leads.counts(scene, waiting.call, [other])[other].total()
        for answer in (each for each in found if each.call is waiting.call and not each.live):
            mine, theirs = _length(scene, waiting, owner), _length(scene, answer, other)
            if (
                mine
                and theirs
                and mine[1].node is not theirs[1].node
                and mine[2] > theirs[2] == made
            ):
                return [mine, theirs]
    return []


def _length(scene: Scene, lead: Lead, rank: int) -> tuple[int, Fork, int] | None:
    course, own = forks.course(lead.route), scene.readings.get(rank, {}).get(lead.route)
    for loop in course.loops[-1:] if own else ():
        reading = own and own[course.forks.index(loop)]
        if loop.kind == "for" and reading and reading.now.outcome is not None:
            return rank, loop, reading.now.outcome
    return None
