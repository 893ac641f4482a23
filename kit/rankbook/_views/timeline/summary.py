"""The timeline in words: where a step's time goes, and which rank holds the others up."""

from collections import Counter, defaultdict
from statistics import fmean, median, median_low
from typing import Any, NamedTuple

from rankbook._core.devices import SHARED_NOTE
from rankbook._core.records import Call, CellResult
from rankbook._core.text import agree, duration_label, plural, ranks_label
from rankbook._diagnose import step_time
from rankbook._diagnose.step_time import (
    DATA,
    OTHER,
    PARTS,
    PHASES,
    TRANSFER,
    WAITING,
    Cover,
    RankProfile,
    Spot,
    Steps,
    TimeUse,
)
from rankbook._diagnose.stragglers import Straggling, by_rank, find_lead, spans
from rankbook._plot import captions
from rankbook._plot.captions import bold, escape, shorten

LINES_LISTED, MOST_COLUMNS = 4, 9
# As shares of a step: ranks whose parts are this close share a column, and a line is listed.
_ALIKE, _LISTED = 0.08, 0.02
# A mean step of this many times the median is remarked on.
_UNEVEN = 1.25
_UNSAMPLED = "To see data, forward passes and lines too, run the cell with --timeline."
_TRACKED = "--memory slows every operator. For true times, run it again without that flag."
_ON_DEVICE = (
    "Passes and lines are timed on the host, so a line that waits for the device, such as item(), "
    "gets the time of the work before it. Calls on a stream count in full, also where they overlap."
)


class TimelineSummary(NamedTuple):
    """The headlines and the tables' lines are markup, and the notes plain text."""

    headlines: list[str]
    tables: list[str]
    notes: list[str]


def summarize(result: CellResult, calls: list[Call], width: int) -> TimelineSummary:
    """Of these calls. The tables are at most `width` characters wide."""
    if result._shared:
        return TimelineSummary([bold(SHARED_NOTE)], [], [])
    profiles: dict[int, RankProfile] = result._records.get(step_time.PROFILES, {})
    own = by_rank(calls)
    # Where early calls were dropped, the time before the first that is left cannot be split.
    profiles = {
        rank: each._replace(began=max(each.began, own[rank][0].start))
        if rank in own and own[rank][0].seq > 1 and result.dropped
        else each
        for rank, each in profiles.items()
    }
    steps = step_time.find_steps(own, profiles)
    lead = find_lead(calls, steps, profiles)
    if not steps and any(each.times is not None for each in profiles.values()):
        steps = Steps({rank: [(p.began, p.ended)] for rank, p in profiles.items()}, "", 0)
    ended = " in the calls that ended" * any(call.end is None for call in calls)
    if not steps or not all(steps.durations):
        alone = "No single rank is named, since there are too few calls to compare."
        said = [_about_lead(lead, "", ended) or alone] * bool(result.calls)
        return TimelineSummary(said, [], [_UNSAMPLED] * any(p.passes for p in profiles.values()))
    split = _Split(result, calls, steps, profiles)
    about_lead = _about_lead(lead, steps.unit, ended)
    apart = lead.ranks if lead and lead.holds_up else ()
    headlines = [split.headline(apart), *split.uneven(), about_lead]
    if lead and lead.holds_up:
        headlines[-1] += split.cause(lead)
        if lead.seconds >= max(split.common_lines().values(), default=0):
            headlines.insert(0, headlines.pop())
    tables = [*split.parts_table(apart, width), *split.lines_table(width)]
    return TimelineSummary([*filter(None, headlines)], tables, split.notes())


def _about_lead(lead: Straggling | None, unit: str, ended: str) -> str:
    if lead is None:
        return ""
    who, time = ranks_label(lead.ranks), duration_label(lead.seconds)
    share = f"{lead.share:.0%}" if lead.share >= 0.01 else "under 1%"
    if lead.steps == 1:
        measured = f"{time} longer than any other rank, which is {share} of the time"
    else:
        measured = (
            f"{time} longer than any other rank in {'a' if lead.steady else 'the mean'} {unit} "
            f"({share} of it), and {agree('were', lead.ranks)} the slowest in {lead.slowest:,} of "
            f"{plural(lead.steps, unit)}"
        )
    if lead.holds_up and len(lead.ranks) == 1:
        return f"{bold(f'{who.capitalize()} is the straggler')}: it works {measured}."
    if lead.holds_up:
        return f"{bold(f'{who.capitalize()} hold the others up')}: they work {measured}."
    if lead.steady:
        return f"Steadily the slowest: {who} work{'s' * (len(lead.ranks) == 1)} {measured}."
    if lead.slowest == lead.steps and lead.share >= 0.05 and lead.seconds >= 0.005:
        return f"Too little was measured to name a straggler{ended}: {who} works {measured}."
    turns = f" The ranks take turns: the slowest of each {unit} leads by {lead.turns:.0%} of it."
    text = f"No single rank stands out{ended}: {who} works {measured}."
    return text + turns * (lead.steps > 1 and lead.turns >= max(0.2, 2 * lead.share))


class _Split:
    def __init__(
        self, result: CellResult, calls: list[Call], steps: Steps, profiles: dict[int, RankProfile]
    ) -> None:
        self.result, self.steps, self.durations = result, steps, steps.durations
        self.sampled = any(each.times is not None for each in profiles.values())
        self.queued = any(call._queued for call in calls)
        self.names = {
            WAITING: "waiting for peers",
            TRANSFER: "transfer" if self.queued else "transfer not hidden",
            OTHER: "other code" if self.sampled else "the rest" if profiles else "outside calls",
        }
        own, ready = by_rank(calls), {span.call: span.ready for span in spans(calls)}
        horizon = max(windows[-1][1] for windows in steps.windows.values())
        self.each: dict[int, list[TimeUse]] = {}
        for rank, windows in steps.windows.items():
            made, profile = own.get(rank, []), profiles.get(rank)
            passes = profile.passes if profile else []
            blocked = step_time.blocked_in(made, passes, horizon)
            waits = ((a, min(b, ready[call])) for call, (a, b) in zip(made, blocked, strict=True))
            covers = {WAITING: Cover(w for w in waits if w[0] < w[1]), TRANSFER: Cover(blocked)}
            for phase in PHASES:
                covers[phase] = Cover((p.start, p.end) for p in passes if p.phase == phase)
            self.each[rank] = step_time.usages(windows, covers, profile)
        self.usual = {r: step_time.median_step(own, self.durations) for r, own in self.each.items()}
        self.mean = {rank: step_time.average(own) for rank, own in self.each.items()}
        self.seconds = median(self.durations)

    def place(self, spot: Spot, width: int = 72) -> str:
        inside = "" if spot.function.startswith("<") else f"{shorten(spot.function, 24)}(), "
        return inside + captions.place(spot.file, spot.line, self.result._file, width - len(inside))

    def common_lines(self) -> dict[Spot, float]:
        """Outside the model, in the median step of the median rank."""
        each = [_outside(use) for use in self.usual.values()]
        return {spot: median_low(own.get(spot, 0) for own in each) for spot in set().union(*each)}

    def headline(self, stragglers: tuple[int, ...]) -> str:
        ranks = [rank for rank in self.usual if rank not in stragglers] or list(self.usual)
        parts = step_time.average([self.usual[rank] for rank in ranks]).parts
        part, whole = max(PARTS, key=parts.__getitem__), sum(parts.values())
        subject = f"The median {self.steps.unit} takes" if self.steps.unit else "The code took"
        text = f"{subject} {duration_label(self.seconds)}"
        lines = self.common_lines()
        spot = max(lines, key=lines.__getitem__, default=None)
        named = bold(self.names.get(part, part))
        where = f" on {ranks_label(ranks)}" * bool(stragglers)
        text += f", and{where} its largest part is {named}, with {parts[part] / whole:.0%}."
        if spot and lines[spot] >= 0.15 * whole:
            time = duration_label(lines[spot])
            text += f" Outside the model, {time} go to {bold(escape(self.place(spot)))}"
        return text

    def uneven(self) -> list[str]:
        """A median hides what happens only now and then, such as a checkpoint."""
        excess = fmean(self.durations) - self.seconds
        if excess < max((_UNEVEN - 1) * self.seconds, 0.002):
            return []
        text = f"Some take longer, so the mean is {duration_label(self.seconds + excess)}."
        extra = Counter[Any]()
        for rank, use in self.mean.items():
            extra |= Counter(_outside(use)) - Counter(_outside(self.usual[rank]))
        for spot, seconds in extra.most_common(1):
            text += f" That is mostly {escape(self.place(spot))}" * (seconds > excess / 2)
        return [text]

    def cause(self, lead: Straggling) -> str:
        """Where the slow ranks spend the time that the others do not."""
        uses = self.usual if lead.steady else self.mean
        slow = [use for rank, use in uses.items() if rank in lead.ranks]
        rest = [use for rank, use in uses.items() if rank not in lead.ranks]
        if not (slow and rest and self.sampled):
            return ""
        own, others = step_time.average(slow), step_time.average(rest)
        lines = {key: seconds - others.lines.get(key, 0) for key, seconds in own.lines.items()}
        parts = {p: own.parts[p] - others.parts[p] for p in PARTS if p not in (WAITING, TRANSFER)}
        excess = sum(parts.values())
        spot, phase = key = max(lines, key=lines.__getitem__, default=(None, ""))
        if spot and spot.line and lines[key] >= excess / 2:  # type: ignore[index]
            during = f" during {phase}" * (phase in PHASES)
            return f" The time is lost{during} in {bold(escape(self.place(spot)))}"
        most = [self.names.get(part, part) for part in parts if parts[part] >= excess / 4]
        return f" No one line explains it: the time goes to {' and '.join(most)}." * bool(most)

    def parts_table(self, apart: tuple[int, ...], width: int) -> list[str]:
        groups: list[list[int]] = []
        for rank, use in sorted(self.usual.items()):
            for group in groups:
                first = self.usual[group[0]].parts
                close = all(abs(use.parts[p] - first[p]) <= _ALIKE * self.seconds for p in PARTS)
                if close and (rank in apart) == (group[0] in apart):
                    group.append(rank)
                    break
            else:
                groups.append([rank])
        shown = sorted(sorted(groups, key=lambda group: group[0] not in apart)[:MOST_COLUMNS])
        uses = [step_time.average([self.usual[rank] for rank in group]).parts for group in shown]
        parts = [part for part in PARTS if any(use[part] for use in uses)]
        parts[:0] = [DATA] * (self.sampled and parts[0] == "forward")
        heading = f"Median {self.steps.unit}" if self.steps.unit else "In all"
        labels = [heading, *(self.names.get(part, part) for part in parts)]
        columns = [
            (shorten(ranks_label(group), 13), *(duration_label(use[part]) for part in parts))
            for group, use in zip(shown, uses, strict=True)
        ]
        room = width - max(map(len, labels))
        most = room // (2 + max(len(cell) for column in columns for cell in column))
        lines = []
        for start in range(0, len(columns), most):
            rows = list(zip(labels, *columns[start : start + most], strict=True))
            lines += [*captions.table(rows, right=range(1, most + 1)), " "]
        if rest := [rank for group in groups if group not in shown for rank in group]:
            lines[-1:-1] = captions.remarks([f"Not shown: {ranks_label(rest)}."])
        return lines

    def lines_table(self, width: int) -> list[str]:
        times: dict[Spot, dict[int, float]] = defaultdict(dict)
        for rank, use in self.mean.items():
            for spot, seconds in _outside(use).items():
                times[spot][rank] = seconds
        rows = []
        for spot in sorted(times, key=lambda spot: -max(times[spot].values()))[:LINES_LISTED]:
            longest = max(times[spot].values())
            slow = {rank: time for rank, time in times[spot].items() if time >= 0.85 * longest}
            if longest >= _LISTED * self.seconds:
                time, who = duration_label(fmean(slow.values())), shorten(ranks_label(slow), 16)
                rest = [times[spot].get(rank, 0) for rank in self.mean if rank not in slow]
                others = duration_label(fmean(rest)) if rest else ""
                rows.append((time, who, others, self.place(spot, min(width, 64))))
        if not rows:
            return []
        each = f"per {self.steps.unit}" if self.steps.unit else "time"
        header = each, "on", "elsewhere" * any(row[2] for row in rows), "line"
        table = captions.narrow_table([header, *rows], [0, 2], [3], width)
        return [bold("Slowest lines outside the model"), *table, " "]

    def notes(self) -> list[str]:
        unit, count, notes = self.steps.unit, len(self.durations), []
        if self.steps.warm_up:
            first = (
                f"{self.steps.warm_up:,} {unit}s are" if self.steps.warm_up > 1 else f"{unit} is"
            )
            notes.append(f"Of {plural(count, unit)}. The first {first} left out as warm-up.")
        elif unit:
            notes.append(f"Of the last {plural(count, unit)}, after the warm-up.")
        else:
            notes.append("No step repeats, so the times include any warm-up.")
        if self.result._recorded:
            notes.append("A recording has no passes and no lines, only calls.")
        elif not self.sampled:
            notes.append(_UNSAMPLED)
        return notes + [_ON_DEVICE] * self.queued + [_TRACKED] * bool(self.result._breakdowns)


def _outside(use: TimeUse) -> dict[Spot, float]:
    """A line may have two spots, of which only one is inside a loader."""
    own: dict[Spot, float] = defaultdict(float)
    for (spot, part), seconds in use.lines.items():
        if part == OTHER and spot.line:
            own[spot._replace(loads_data=False)] += seconds
    return own
