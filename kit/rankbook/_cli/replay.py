"""`rankbook replay`."""

from argparse import ArgumentParser, Namespace

from rankbook._cli import replay_options
from rankbook._core import terminal
from rankbook._core.terminal import say
from rankbook._features import FEATURES
from rankbook._features.report import environment
from rankbook._features.report.record import Record
from rankbook._features.report.replay.program import read
from rankbook._features.report.replay.runner import ReplayRun, open_runner
from rankbook._features.report.replay.verdict import (
    check_needs,
    difference,
    environment_table,
    lacking,
)
from rankbook._scrub.scrubber import Scrubber


def configure(parser: ArgumentParser) -> None:
    parser.epilog = "It exits with 0 if the report reproduces, 1 if not, and 2 if it cannot run."
    replay_options.configure(parser)
    parser.add_argument(
        "--repeat",
        type=terminal.count,
        default=1,
        metavar="N",
        help="run N times, and say how often it reproduces",
    )


def run(args: Namespace) -> int:
    program = read(args.report)
    replay_options.get_consent(program, args)
    record, start = program.record, replay_options.start_arguments(program, args)
    say(f"Looking for: {record.finding or 'the same printed output'}")
    for sentence in lacking(record):
        say(sentence)
    outcomes = []
    with open_runner(program, FEATURES) as runner:
        for number in range(1, args.repeat + 1):
            outcomes.append(runner.run(program.steps, start, args.timeout, record.is_finding))
            if args.repeat > 1:
                verdict = "not reproduced" if difference(record, outcomes[-1]) else "reproduced"
                say(f"Run {number} of {args.repeat}: {verdict}")
        assert runner.session
        plan = runner.session.cluster.plan
        places = environment.gather(runner.session, thorough=False)
    here, ours = environment.facts(places, plan), environment.set_by_sandbox(places[0].env)
    then = {name: value for name, value in record.environment.items() if name not in ours}
    say(f"\n{environment_table(then, Scrubber([], {})(here))}\n")
    return _conclude(record, outcomes)


def _conclude(record: Record, outcomes: list[ReplayRun]) -> int:
    runs = len(outcomes)
    hits = [outcome for outcome in outcomes if not difference(record, outcome)]
    if not hits:
        say(difference(record, outcomes[-1]))
        for note in record.missing:
            say(f"The report says: {note}")
        check_needs(record, outcomes[-1])
        say(f"\nNot reproduced in {runs} runs." if runs > 1 else "\nNot reproduced.")
        return 1
    if found := next(filter(record.is_finding, hits[0].symptoms), None):
        say(f"{found.message}\n")
    rate = f" in {len(hits)} of {runs} runs ({len(hits) / runs:.0%})" if runs > 1 else ""
    same = f"the same {record.finding}" if record.finding else "every rank printed the same"
    if not record.finding and any("SCRUBBED_" in text for text in record.printed.values()):
        same += ", apart from the scrubbed text, which was not checked"
    say(f"Reproduced{rate}: {same}.")
    return 0
