"""The routes worth examining: those of the calls that some ranks made and others did not."""

import ast
import itertools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from rankbook._core.paths import CallSite, Route, Trail
from rankbook._core.protocol import Frame, State
from rankbook._core.records import Call
from rankbook._core.text import alike
from rankbook._diagnose import deadlock
from rankbook._diagnose.paths import forks, program
from rankbook._diagnose.paths.changes import RANK
from rankbook._diagnose.scene import Scene, has_gone_on, innermost
from rankbook._diagnose.schedule import is_message

_MOST_SITES, _MOST_CHAINS, _MOST_LEADS = 4, 6, 24


class Lead(NamedTuple):
    route: Route
    site: CallSite
    # The call at issue, from which this was found.
    call: Call
    # The ranks that made the call at `site` more often, and those that they are compared with.
    owners: tuple[int, ...]
    others: tuple[int, ...]
    # The owners are on this route now. Otherwise it was worked out from the source.
    live: bool
    # The line at which the other ranks make the call at issue, if that is another one.
    counterpart: CallSite | None = None

    @property
    def guessed(self) -> bool:
        """Whether only the source suggests that the owners have come this way."""
        return not self.live and self.site != self.counterpart

    @property
    def answers(self) -> bool:
        """Whether this is the other rank's route, to its own side of the call."""
        replies = is_message(self.call) and self.site.op != self.call.op
        return replies or self.site == self.counterpart


def trail(scene: Scene, rank: int) -> Trail:
    """Where a rank was not asked, its state has the user's frames."""
    if known := scene.trails.get(rank):
        return known
    stack = scene.states.get(rank, State()).stack
    return Trail(forks.flattened([frame for frame in stack if frame.user]))


def route_to(scene: Scene, call: Call) -> tuple[Frame, ...]:
    """The stack of a call's rank, unless the rank has gone on since."""
    stack, state = tuple(trail(scene, call.rank).stack), scene.states.get(call.rank, State())
    place = innermost(stack)
    if not place or call.thread != "MainThread" or has_gone_on(state, call):
        return ()
    if place[:2] == (call.file, call.line):
        return stack
    return _rewound(stack, call) if call._queued else ()


def _rewound(stack: tuple[Frame, ...], call: Call) -> tuple[Frame, ...]:
    """After a queued call, a rank goes on until it needs the result, often in the same function."""
    code = program.read(call.file)
    body = code.body_at(call.line)
    loops = (n for n in program.own_nodes(body) if isinstance(n, ast.For | ast.While))
    if body is not code.tree and not any(program.spans(loop, call.line) for loop in loops):
        for depth, frame in enumerate(stack):
            if frame.file == call.file and frame.line > call.line and code.body_of(frame) is body:
                return (*stack[:depth], frame._replace(line=call.line))
    return ()


def counts(scene: Scene, call: Call, ranks: Sequence[int]) -> dict[int, Counter[CallSite]]:
    """Each rank's calls on a channel, up to this one, over the stretch that all have on record."""
    channel, last = call._sequence
    sites = {rank: trail(scene, rank).sites.get(channel, {}) for rank in ranks}
    cut = [min(own) for rank, own in sites.items() if own and not trail(scene, rank).whole]
    first = max(cut, default=0)
    return {
        rank: Counter(site for number, site in own.items() if first <= number <= last)
        for rank, own in sites.items()
    }


def of_hang(scene: Scene, stuck: Mapping[int, Call]) -> list[Lead]:
    def place(call: Call) -> object:
        return call._sequence, call.file, call.line, route_to(scene, call)

    found: list[Lead] = []
    for ranks in alike({rank: place(call) for rank, call in stuck.items()}).values():
        call = stuck[ranks[0]]
        others = [
            rank
            for rank in sorted(deadlock.needed(call, scene.states, scene.deaths))
            if rank in scene.sent_to and rank in scene.states
            if rank in scene.stuck or rank not in scene.running
            if rank not in scene.raised and rank not in scene.deaths
        ]
        if others and len(found) < _MOST_LEADS:
            found += _leads(scene, call, tuple(ranks), tuple(others))
    return sorted(found, key=lambda lead: not lead.live)[:_MOST_LEADS]


def of_mismatch(scene: Scene, calls: Mapping[int, Call]) -> list[Lead]:
    def place(call: Call) -> object:
        route = route_to(scene, call)
        turns = [each.number for each in trail(scene, call.rank).iterations if route]
        return call._signature, call._unit and call._unit.name, call.line, route, *turns

    found: list[Lead] = []
    for ranks in [*alike({rank: place(call) for rank, call in calls.items()}).values()][:4]:
        if others := tuple(sorted({*calls} - {*ranks})):
            found += _leads(scene, calls[ranks[0]], tuple(ranks), others)
    return sorted(found, key=lambda lead: not lead.live)[:_MOST_LEADS]


def _leads(
    scene: Scene, call: Call, owners: tuple[int, ...], others: tuple[int, ...]
) -> Iterator[Lead]:
    here = CallSite(call.file, call.line, call.op)
    there = None if is_message(call) else _counterpart(here)
    if live := route_to(scene, call):
        yield Lead(Route(live, call.op), here, call, owners, others, True, there)
    made = counts(scene, call, [owners[0], others[0]])
    mine, theirs = made[owners[0]], made[others[0]]
    if is_message(call):
        surplus = dict.fromkeys([*[here] * (not live), *[*theirs][-1:]], True)
    else:
        paired = _paired(scene, call, owners[0], others[0])
        surplus = {
            site: mine[site] > theirs[site]
            for site in [*mine, *theirs]
            if mine[site] != theirs[site] and site not in paired
        }
        surplus |= {} if live else {here: True}
        surplus |= {there: True} if there and mine[here] > theirs[there] else {}
    files = [*user_files(scene, [*owners[:1], *others[:1]]), *(site.file for site in surplus)]
    for site in [*surplus][-_MOST_SITES:]:
        sides = (owners, others) if surplus[site] else (others, owners)
        frame = program.read(site.file).frame_at(site.line)
        for chain in itertools.islice(program.chains(frame, dict.fromkeys(files)), _MOST_CHAINS):
            if site.line and chain != tuple(each for each in live if each.user):
                yield Lead(Route(chain, site.op), site, call, *sides, False, there)


def _counterpart(site: CallSite) -> CallSite | None:
    """As when rank 0 goes first: the others wait in one barrier, and it comes to a later one."""
    code = program.read(site.file)
    calls = [
        (node, guard)
        for node in program.own_nodes(code.body_at(site.line))
        if isinstance(node, ast.Call) and program.callee(node) == site.op
        if isinstance(guard := code.parents[code.parents[node]], ast.If)
        if RANK.search(ast.unparse(guard.test))
    ]
    lines = {program.line_of(node) for node, _ in calls}
    if len(calls) == len({ast.unparse(guard.test) for _, guard in calls}) == 2:
        return site._replace(line=min(lines - {site.line})) if lines > {site.line} else None
    return None


def _paired(scene: Scene, call: Call, one: int, other: int) -> set[CallSite]:
    """The lines whose calls have always met those of a line that only the other rank runs.

    A correct program does that where one rank broadcasts in an `if`, and the others in its `else`.
    """
    channel, last = call._sequence
    mine, theirs = (trail(scene, rank).sites.get(channel, {}) for rank in (one, other))
    own, foreign = {*mine.values()} - {*theirs.values()}, {*theirs.values()} - {*mine.values()}
    pairs = {(mine[n], theirs[n]) for n in mine.keys() & theirs.keys() if n < last}
    return {site for pair in pairs if pair[0] in own and pair[1] in foreign for site in pair}


def user_files(scene: Scene, ranks: Sequence[int]) -> list[str]:
    stacks = (frame.file for rank in ranks for frame in trail(scene, rank).stack if frame.user)
    return [*dict.fromkeys([scene.cell, *stacks])]
