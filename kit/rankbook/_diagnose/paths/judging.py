"""How strongly the evidence says that one fork sent two ranks different ways."""

import ast
import re
from collections.abc import Sequence
from enum import IntEnum
from functools import cached_property

from rankbook._core.paths import MOST_DECISIONS, Caught, Decision, Iterations, Reading
from rankbook._core.text import alike
from rankbook._diagnose.paths import leads, program
from rankbook._diagnose.paths.changes import RANK, is_counter, is_uniform
from rankbook._diagnose.paths.forks import Course, Fork
from rankbook._diagnose.paths.leads import Lead
from rankbook._diagnose.scene import Scene
from rankbook._diagnose.schedule import is_message

# Around a send or a recv, a condition on these is meant to differ.
_ROLE = re.compile(r"rank|stage|first|last|prev|next|peer|src|dst|left|right", re.IGNORECASE)
_MOST_OTHERS = 16
_UNREAD = Reading(Decision(None), {})


class Strength(IntEnum):
    NONE = 0
    # Nothing shows that it differs, or it may only have followed another difference.
    WEAK = 1
    # It may have gone either way.
    OPEN = 2
    # It differs with the values at the stop.
    LIKELY = 3
    # It differs, but its other side makes calls too, so it may be meant to.
    BALANCED = 4
    PROVED = 5


class ForkComparison:
    """One fork, between the first owner of its lead and one of the other ranks."""

    def __init__(self, scene: Scene, lead: Lead, course: Course, fork: Fork, other: int) -> None:
        self.scene, self.lead, self.course, self.fork = scene, lead, course, fork
        self.owner, self.other = lead.owners[0], other
        self.hop = course.hops[fork.depth]
        # The iterations in which the firm decisions first differ, if they do.
        self.key: Iterations | None = None
        # Or else the item of the innermost loop for which the loose ones do.
        self.item: int | None = None
        self.strength = self._strength()

    def reading(self, rank: int, fork: Fork | None = None) -> Reading:
        own = self.scene.readings.get(rank, {}).get(self.lead.route)
        return (own and own[self.course.forks.index(fork or self.fork)]) or _UNREAD

    def caught(self, rank: int) -> list[Caught]:
        places = [(self.fork.file, line) for line in self.fork.handlers]
        return [c for c in leads.trail(self.scene, rank).caught if c.handler[:2] in places]

    def number(self, rank: int, loop: Fork) -> int | None:
        """The iteration of a loop that a rank is in, if that is known."""
        turns = leads.trail(self.scene, rank).iterations if self._is_in(rank, loop) else ()
        return next((each.number for each in turns if each[:2] == (loop.file, loop.line)), None)

    def _strength(self) -> Strength:
        fork = self.fork
        if self._is_ahead_of(self.other) or (self.lead.guessed and self._is_ahead_of(self.owner)):
            return Strength.NONE
        if fork.kind == "try":
            found = self._of_try()
        elif fork.kind == "if":
            found = self._of_condition()
        else:
            found = self._of_loop()
        if not self.hop.frame.user:
            return self._in_library() if found > Strength.OPEN else Strength.NONE
        if found > Strength.OPEN and self._is_balanced():
            return min(found, Strength.BALANCED) if self.lead.live else Strength.NONE
        return found

    def _in_library(self) -> Strength:
        """A library has many conditions, and some are meant to differ."""
        text = ast.unparse(self.fork.test) if self.fork.test else ""
        if self.fork.kind == "for" or RANK.search(text):
            return Strength.LIKELY
        # A trainer's flags, such as `should_stop`, are set by the user's callbacks.
        return Strength.OPEN if "should_" in text else Strength.NONE

    # Where the other rank is

    def _line(self, rank: int, depth: int) -> int | None:
        """A rank's line in a frame of the route, if the same lines have led it into that frame."""
        stack, frames = leads.trail(self.scene, rank).stack, self.lead.route.frames
        if not self.lead.live:
            stack = [frame for frame in stack if frame.user]
        if len(stack) > depth and tuple(stack[:depth]) == frames[:depth]:
            return stack[depth].line if stack[depth][::2] == frames[depth][::2] else None
        return None

    def _is_in(self, rank: int, fork: Fork) -> bool:
        line = self._line(rank, fork.depth)
        node = fork.node
        if isinstance(node, ast.comprehension):
            node = program.read(fork.file).parents[node]
        return line is not None and program.spans(node, line)

    def _in_step(self, loops: Sequence[Fork]) -> bool:
        """Whether both ranks are known to be in the same iteration of these loops."""
        pairs = ((self.number(self.owner, loop), self.number(self.other, loop)) for loop in loops)
        return all(mine is not None and mine == theirs for mine, theirs in pairs)

    @cached_property
    def _called_back(self) -> bool:
        """A library or an unknown caller may have run the fork's function any number of times."""
        frames = self.lead.route.frames[: self.fork.depth + 1]
        return frames[0].function != program.MODULE or not all(frame.user for frame in frames)

    def _is_ahead_of(self, rank: int) -> bool:
        """Whether a rank has yet to come to the fork, and never has before."""
        frames = self.lead.route.frames
        for depth in range(self.fork.depth + 1):
            if (line := self._line(rank, depth)) is None or not frames[depth].user:
                return False
            wanted = self.fork.line if depth == self.fork.depth else frames[depth].line
            if line != frames[depth].line:
                shared = [loop for loop in self.fork.loops if self._is_in(rank, loop)]
                first = all(self.number(rank, loop) == 0 for loop in shared)
                return line < wanted and (first or (self.lead.live and self._in_step(shared)))
        return False

    def _has_finished_loop(self) -> bool:
        """Whether the other rank has made the call before, and has left a loop around it since."""
        made = leads.counts(self.scene, self.lead.call, [self.other])[self.other][self.lead.site]
        return bool(made) and not all(self._is_in(self.other, loop) for loop in self.fork.loops)

    def _fits_messages(self) -> bool:
        """Loops of messages often differ by design, as in the warm-up of a pipeline."""
        made = leads.counts(self.scene, self.lead.call, [self.other])[self.other].total()
        return made == self.reading(self.other).now.outcome == self.number(self.owner, self.fork)

    def _is_balanced(self) -> bool:
        away = self.fork.away
        files = leads.user_files(self.scene, [self.owner, self.other])
        places = [(self.fork.file, node) for node in away] + [
            entry
            for entry in program.reached(away, files)
            if getattr(entry[1], "name", "") not in ("forward", "__call__")
        ]
        sites = leads.trail(self.scene, self.other).sites.get(self.lead.call._sequence.channel, {})
        return any(
            file == site.file and program.spans(node, site.line)
            for site in {*sites.values()}
            for file, node in places
        )

    # The kinds of fork

    def _of_try(self) -> Strength:
        def summary(rank: int) -> list[object]:
            return [(c.times, [each.number for each in c.iterations]) for c in self.caught(rank)]

        if summary(self.owner) != summary(self.other):
            return Strength.PROVED
        if self.fork.file in leads.trail(self.scene, self.other).noted:
            return Strength.NONE
        lines = (self._line(rank, self.fork.depth) or 0 for rank in (self.owner, self.other))
        handling = {any(program.spans(h, line) for h in self.fork.away) for line in lines}
        return Strength.PROVED if len(handling) > 1 else Strength.OPEN

    def _of_condition(self) -> Strength:
        fork, mine, theirs = self.fork, self.reading(self.owner), self.reading(self.other)
        assert fork.test
        if is_message(self.lead.call) and _ROLE.search(ast.unparse(fork.test)):
            return Strength.NONE
        if self.lead.answers:
            return self._of_answer()
        if self.lead.counterpart and self._is_role():
            return Strength.NONE
        if self._differs_firmly():
            return Strength.PROVED
        line = self._line(self.other, fork.depth) or 0
        once = self._in_step(fork.loops) and not self._called_back
        elsewhere = self.lead.live and line != self.hop.frame.line
        if elsewhere and any(program.spans(node, line) for node in fork.away):
            return Strength.PROVED if once else Strength.LIKELY
        passed = line > fork.line if fork.leaves else program.spans(fork.node, line)
        on_one_line = isinstance(fork.node, ast.expr) or fork.line == self.hop.frame.line
        if passed and once and not (fork.loops or on_one_line):
            return Strength.NONE
        if self._agrees_firmly():
            return Strength.NONE
        for item, (one, other) in enumerate(zip(mine.loose, theirs.loose, strict=False)):
            if {one.outcome, other.outcome} == {True, False}:
                self.item = item
                return Strength.LIKELY
        taken = self.lead.live or mine.now.outcome
        if taken and theirs.now.outcome is False:
            if self._only_counts():
                return Strength.WEAK
            # A flag may well have another value after the loop, as `training` has.
            after = not fork.leaves and self._has_finished_loop()
            return Strength.OPEN if after else Strength.LIKELY
        return self._doubt()

    def _is_role(self) -> bool:
        """Whether the fork only chooses on which of two lines a rank makes the call."""
        named = self.fork.test and RANK.search(ast.unparse(self.fork.test))
        around = self.fork.file == self.lead.site.file and not self.fork.leaves
        return bool(named) and around and program.spans(self.fork.node, self.lead.site.line)

    def _of_answer(self) -> Strength:
        """Only the other rank runs this condition, before its side of the call."""
        firm = self.reading(self.other).firm
        # A condition that is the same on all ranks may still come between their two lines.
        uniform = self._is_uniform() and not self.lead.counterpart
        if uniform or (firm and all(each.outcome for each in firm.values())):
            return Strength.NONE
        self.key = next((key for key, each in firm.items() if each.outcome is False), None)
        return Strength.OPEN if self.key is None else Strength.LIKELY

    def _is_uniform(self) -> bool:
        test, body = self.fork.test, self.hop.body
        return bool(test and body and is_uniform(test, body, program.read(self.fork.file).tree))

    def _of_loop(self) -> Strength:
        fork, mine, theirs = self.fork, self.reading(self.owner), self.reading(self.other)
        above = program.read(fork.file).ancestors(fork.node)
        managers = [item for node in above if isinstance(node, ast.With) for item in node.items]
        if any("join(" in ast.unparse(item).lower() for item in managers):
            return Strength.NONE
        if (
            is_message(self.lead.call)
            and mine.now.outcome is not None
            and not self._fits_messages()
        ):
            return Strength.NONE
        inside = self._is_in(self.owner, fork) and self._is_in(self.other, fork)
        differs = fork.kind == "for" and self._differs_firmly()
        together = inside and self._in_step(fork.loops) and not self._called_back
        # A rank whose calls are only queued can catch up after an iteration in which they differed.
        if together and not (differs and self._is_past(self.key or ())):
            return Strength.NONE
        if differs:
            unsure = inside and any(self.number(self.other, each) is None for each in fork.loops)
            return Strength.LIKELY if unsure else Strength.PROVED
        if self._agrees_firmly():
            return Strength.NONE
        one, other = mine.now.outcome, theirs.now.outcome
        if fork.kind == "while":
            return Strength.LIKELY if other is False else Strength.OPEN
        if one is None or other is None:
            return Strength.OPEN
        if one > other:
            return Strength.LIKELY
        return Strength.WEAK if not fork.loops or one == other else Strength.OPEN

    def _differs_firmly(self) -> bool:
        mine, theirs = self.reading(self.owner).firm, self.reading(self.other).firm
        for key in sorted(mine.keys() & theirs.keys(), key=lambda key: [n for _, n in key]):
            one, other = mine[key].outcome, theirs[key].outcome
            if one is None and not key and self.lead.live and self.fork.kind == "if":
                one = True
            if one is None or other is None or one == other or not self._was_reached(key):
                continue
            # Only an earlier iteration can have gone the other way round.
            if one > other or (key and self.lead.live):
                self.key = key
                return True
        never = theirs and all(decision.outcome is False for decision in theirs.values())
        if never and self.lead.live and not self.fork.leaves and len(theirs) < MOST_DECISIONS:
            self.key = next(iter(theirs))
            return True
        return False

    def _is_past(self, key: Iterations) -> bool:
        now = {loop.line: self.number(self.owner, loop) or 0 for loop in self.fork.loops}
        return [number for _, number in key] < [now.get(line, 0) for line, _ in key]

    def _was_reached(self, key: Iterations) -> bool:
        """Whether the ranks have come to an iteration, and past the conditions before the fork."""
        numbers = dict(key)
        for loop in self.fork.loops[:1]:
            now = self.number(self.owner, loop), self.number(self.other, loop)
            if now[0] is not None and numbers.get(loop.line, 0) > max(now[0], now[1] or 0):
                return False
        earlier = self.course.forks[: self.course.forks.index(self.fork)]
        return not any(
            decision.outcome is False and {*at} <= {*key}
            for fork in earlier
            if fork.kind == "if" and fork.line < self.course.hops[fork.depth].frame.line
            for at, decision in self.reading(self.owner, fork).firm.items()
        )

    def _agrees_firmly(self) -> bool:
        mine, theirs = self.reading(self.owner).firm, self.reading(self.other).firm
        if self._is_uniform():
            return True
        pairs = [(mine[key], theirs[key]) for key in mine.keys() & theirs.keys()]
        if not pairs or any(None in (one.outcome, other.outcome) for one, other in pairs):
            return False
        return len(pairs) < MOST_DECISIONS or all(one == other for one, other in pairs)

    def _only_counts(self) -> bool:
        """Whether the ranks differ only in how far they have counted, which is no cause."""
        mine, theirs = (dict(self.reading(rank).now.values) for rank in (self.owner, self.other))
        body = self.hop.body
        differing = [name for name in mine if theirs.get(name, mine[name]) != mine[name]]
        targets = [name for f in self.fork.loops if f.target for name in program.names_in(f.target)]
        return bool(differing) and all(
            mine[name].isdigit()
            and (name in targets or "step" in name or (body and is_counter(body, name)))
            for name in differing
        )

    def _doubt(self) -> Strength:
        """For a condition that the values at the stop do not decide."""
        assert self.fork.test
        mine, theirs = self.reading(self.owner).now, self.reading(self.other).now
        if mine.outcome is None or theirs.outcome is None:
            named = self.lead.live and RANK.search(ast.unparse(self.fork.test))
            return Strength.LIKELY if named and not self.scene.readings else Strength.OPEN
        if self._only_counts():
            return Strength.WEAK
        varies = self.hop.body and any(
            program.assignments(self.hop.body, name) for name in program.names_in(self.fork.test)
        )
        return Strength.OPEN if varies or mine.values != theirs.values else Strength.WEAK


def compare(scene: Scene, lead: Lead, course: Course) -> list[ForkComparison]:
    """For each fork, with the rank for which the evidence is strongest."""
    # Without readings, ranks that are in the same place are alike.
    places = {rank: rank in scene.readings and rank + 1 for rank in lead.others}
    groups = alike({r: (own, *leads.trail(scene, r).stack) for r, own in places.items()})
    others = [ranks[0] for ranks in groups.values()][:_MOST_OTHERS]
    if lead.guessed and _is_unused(scene, lead, others[0] if lead.answers else lead.owners[0]):
        return []
    return [
        max(
            (ForkComparison(scene, lead, course, fork, other) for other in others),
            key=lambda comparison: comparison.strength,
        )
        for fork in course.forks
    ]


def _is_unused(scene: Scene, lead: Lead, rank: int) -> bool:
    """Whether a rank's values show that it has never taken a route which the source suggests."""
    own = scene.readings.get(rank, {}).get(lead.route)
    firm = [reading.firm.values() for reading in own or () if reading and reading.firm]
    return own == [] or any(all(d.outcome is not None and not d.outcome for d in f) for f in firm)
