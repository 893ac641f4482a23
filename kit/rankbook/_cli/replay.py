"""Run a bug report on fresh ranks. Exit 0 if it reproduces, 1 if not, 2 if it cannot run."""

from __future__ import annotations

import difflib
import re
import textwrap
from argparse import ArgumentParser, Namespace
from typing import TYPE_CHECKING, Any

from rankbook._cli import rerun
from rankbook._cli.rerun import say
from rankbook._report import environment

if TYPE_CHECKING:
    from rankbook._cli.bench import Outcome
    from rankbook._cli.reading import Program

MAX_DIFF_LINES = 20


def configure(parser: ArgumentParser) -> None:
    rerun.configure(parser)
    parser.add_argument(
        "--repeat", type=rerun.positive(int), default=1, metavar="N", help="run N times, for a rate"
    )


def run(args: Namespace) -> int:
    return rerun.guarded(args, lambda program, start: _replay(program, start, args))


def _replay(program: Program, start: dict[str, Any], args: Namespace) -> int:
    from rankbook._cli.bench import bench
    from rankbook._report.scrub import Scrubber

    say(f"Looking for: {program.finding or 'the same printed output'}")
    outcomes = []
    with bench(program) as ranks:
        for number in range(1, args.repeat + 1):
            outcomes.append(ranks.run(program.steps, start, args.timeout, program.is_finding))
            if args.repeat > 1:
                verdict = "not reproduced" if difference(program, outcomes[-1]) else "reproduced"
                say(f"Run {number} of {args.repeat}: {verdict}")
        assert ranks.lab
        plan = ranks.lab._cluster.plan
        here = environment.facts(environment.gather(ranks.lab._call, plan, thorough=False), plan)
    say(f"\n{_table(program.environment, Scrubber([], {})(here))}\n")
    hits = [outcome for outcome in outcomes if not difference(program, outcome)]
    if not hits:
        say(difference(program, outcomes[-1]))
        say("\n".join([*(f"The report says: {note}" for note in program.missing), ""]))
        check_needs(program, outcomes[-1])
    elif found := next(filter(program.is_finding, hits[0].symptoms), None):
        say(f"{found.message}\n")
    rate = f" in {len(hits)} of {args.repeat} runs ({len(hits) / args.repeat:.0%})"
    same = f"the same {program.finding}" if program.finding else "every rank printed the same"
    rate *= args.repeat > 1
    say(
        f"Reproduced{rate}: {same}."
        if hits
        else f"Not reproduced{rate and ': it came back' + rate}."
    )
    return 0 if hits else 1


def difference(program: Program, outcome: Outcome) -> str:
    """How a run differs from the report, or nothing if it reproduced."""
    if any(map(program.is_finding, outcome.symptoms)):
        return ""
    if outcome.timed_out:
        return "The run was stopped at its timeout. --timeout gives it longer."
    if new := [found for found in outcome.symptoms if not program.knows(found)]:
        return f"Another finding came instead:\n{textwrap.indent(new[0].message, '  ')}"
    if program.finding:
        return "The program ran to its end without that finding."
    for rank in sorted({*program.printed, *outcome.printed}):
        texts = (printed.get(rank, "") for printed in (program.printed, outcome.printed))
        then, now = (re.sub(r"\b0x[0-9a-f]{6,}", "0x…", text).splitlines() for text in texts)
        if lines := list(difflib.unified_diff(then, now, "report", "here", n=1, lineterm="")):
            return "\n  ".join([f"Rank {rank} printed something else:", *lines[:MAX_DIFF_LINES]])
    return ""


def check_needs(program: Program, outcome: Outcome) -> None:
    """A run that lacked a module or a file says nothing about the bug."""
    from rankbook._cli.reading import CannotRunError

    for found in outcome.symptoms:
        if found.error in ("ModuleNotFoundError", "FileNotFoundError") and not program.knows(found):
            raise CannotRunError(
                f"The report cannot run here. {found.headline}\n"
                "Install what it needs, or put it beside the report."
            )


def _table(then: dict[str, str], now: dict[str, str]) -> str:
    rows = [(name, then.get(name, "–"), now.get(name, "–")) for name in then | now]
    rows = [row for row in rows if row[1] != row[2]]
    if not rows:
        return "The environment is the same as the report's."
    rows.insert(0, ("Environment", "report", "here"))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
