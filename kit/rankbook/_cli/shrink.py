"""`rankbook shrink`."""

import dataclasses
from argparse import ArgumentParser, Namespace
from pathlib import Path

from rankbook._cli import replay_options
from rankbook._core import terminal
from rankbook._core.terminal import CannotRunError, say
from rankbook._core.text import plural
from rankbook._features import FEATURES
from rankbook._features.report.model import FOLDER
from rankbook._features.report.replay.program import read
from rankbook._features.report.replay.runner import open_runner
from rankbook._features.report.replay.verdict import lacking
from rankbook._features.report.shrink.search import Search
from rankbook._features.report.write import targets, write_report


def configure(parser: ArgumentParser) -> None:
    parser.epilog = (
        "It exits with 0 if it wrote a report, 1 if the finding did not come back, "
        "and 2 if it cannot run."
    )
    replay_options.configure(parser)
    parser.add_argument(
        "-o",
        "--output",
        metavar="FILE",
        help="the new report (default: NAME-small.ipynb)",
    )
    parser.add_argument("--overwrite", action="store_true", help="replace existing files")
    parser.add_argument(
        "--budget",
        type=terminal.seconds,
        default=300,
        metavar="SECONDS",
        help="stop searching after this long, and write the smallest so far (default: %(default)s)",
    )


def run(args: Namespace) -> int:
    program = read(args.report)
    if program.record.finding is None:
        raise CannotRunError(
            f"{program.path} has no finding, so it cannot be shrunk. Add an assert that fails, and "
            "write a report of that."
        )
    typed = args.output or program.path.with_name(f"{program.path.stem}-small.ipynb")
    typed = targets(typed, args.overwrite, "--overwrite")[0]
    # The ranks run in another folder.
    output = typed.absolute()
    replay_options.get_consent(program, args)
    # Fail now, rather than after the search.
    output.parent.mkdir(parents=True, exist_ok=True)
    say("\n".join([f"Looking for: {program.record.finding}", *lacking(program.record)]))
    with open_runner(program, FEATURES) as runner:
        search = Search(
            runner, replay_options.start_arguments(program, args), args.timeout, args.budget
        )
        if problem := search.begin():
            say(f"{problem}\nNot reproduced, so there is nothing to shrink.")
            return 1
        before = search.size()
        search.run()
        if not search.confirm():
            say("The finding is flaky: it did not come back at the end. Nothing was written.")
            return 1
        say(f"Shrunk from {before} to {search.size()}, in {plural(search.runs, 'run')}.")
        try:
            summary = _write(search, output, typed, args.overwrite)
        except ValueError as error:
            raise CannotRunError(error) from None
    say(summary)
    return 0


def _write(search: Search, output: Path, typed: Path, overwrite: bool) -> str:
    """A report of the search's last run."""
    session, program, text = search.runner.session, search.program, repr(search.steps)
    record = program.record
    assert session
    assert record.finding
    kept = [step.file for step in search.steps if step.file in program.modules]
    return write_report(
        session,
        output,
        title=record.title if record.title != record.finding.headline else None,
        expected=record.expected,
        include=[search.runner.folder / FOLDER / file for file in kept],
        # What the first report carried is shared already.
        env=list(program.start.get("env") or ()),
        withheld=record.withheld,
        overwrite=overwrite,
        shown_as=typed,
        about=search.found,
        # Without what the search added for its own sake.
        settings=dataclasses.replace(
            session.settings,
            preload=tuple(program.start.get("preload") or ()),
            env=program.start.get("env") or {},
        ),
        # A note about a name holds for as long as the program has that name.
        missing=[(name, note) for note, name in record.names.items() if name in text],
    )
