"""`rankbook run`."""

import os
import re
import shlex
import sys
from argparse import REMAINDER, ArgumentParser, ArgumentTypeError, Namespace
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Any

from rankbook._cluster.cell_view import CellView
from rankbook._cluster.cluster import ClusterError
from rankbook._cluster.scripts import script_cell, script_line
from rankbook._cluster.supervise.task import Task
from rankbook._core import terminal
from rankbook._core.findings import FAILURES, Reader, wrapped
from rankbook._core.options import CellOptions
from rankbook._core.records import DIFFER, INCOMPLETE, CellResult
from rankbook._core.terminal import CannotRunError, say
from rankbook._lab import Lab

_START = ("ranks", "backend", "device", "seed", "watch", "machines", "address")


def configure(parser: ArgumentParser) -> None:
    parser.epilog = (
        "It exits with 0, with 1 for a failure or an audit that differs, with 2 if it cannot run "
        "the script, and with 3 if an audit could not tell."
    )
    add = parser.add_argument
    add("script", help="train.py, or train.py:worker for a script that would call mp.spawn")
    add("-m", "--module", action="store_true", help="the script is a module's name")
    add("arguments", nargs=REMAINDER, metavar="ARGS", help="the script's own")
    seconds = partial(terminal.seconds, most=10**9)
    add("--timeout", type=seconds, metavar="SECONDS", help="stop and fail after this long")
    add("--strict", action="store_true", help="fail on a warning too")
    add("--report", metavar="bug.ipynb", help="write a report, with any finding and figures")
    add("--overwrite", action="store_true", help="replace that report")
    many: dict[str, Any] = {"action": "append", "default": []}
    add("--report-env", metavar="NAME", help="include this --env value in that report", **many)
    add("--include", metavar="PATH", help="add this file, folder or module to that report", **many)

    add = parser.add_argument_group("as for rankbook.start").add_argument
    add("-n", "--ranks", type=terminal.count, metavar="N", help="default: one per device, or 4")
    add("--backend", type=terminal.name, help="such as gloo or nccl")
    add("--device", type=terminal.name, help="such as cpu, cuda or cuda:2,cuda:3")
    add("--seed", type=int, metavar="N", help="rank r is seeded with N + r")
    add("--env", type=_variable, metavar="NAME=VALUE", help="set it on the ranks", **many)
    add("--no-watch", dest="watch", action="store_false", help="record and diagnose nothing")
    add("--ignore", metavar="KIND", help="turn these warnings off, such as leak,hazard", **many)
    add("--preload", metavar="MODULE", help="import it once for all ranks", **many)
    add("--machines", type=terminal.count, default=1, metavar="N", help="wait for `rankbook join`")
    add("--address", help="this machine's, on the network that the machines share")

    add = parser.add_argument_group("as for %pxrun, with figures only in a report").add_argument
    add("-t", "--targets", metavar="RANKS", help="only on these ranks: 0, or 0,2, or 1:3")
    add("--no-stream", dest="stream", action="store_false", help="print output only at the end")
    for option in fields(CellOptions):
        about, default = option.metadata, option.default
        how: dict[str, Any] = {"action": "store_true"}
        if "word" in about:
            how = {
                "metavar": about["word"],
                "type": terminal.count if type(default) is int else str,
            }
            how |= {"action": "append"} if isinstance(default, tuple) else {}
        add(f"--{option.name}", default=None, help=about["summary"], **how)


def parse(parser: ArgumentParser, words: list[str]) -> Namespace:
    """As after a magic, `--audit=loss` is short for `--compare loss`, but not for the script."""
    args = parser.parse_args([re.sub("^--audit=", "--compare=", word) for word in words])
    args.arguments = words[len(words) - len(args.arguments) :]
    return args


def _variable(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not (equals and name.strip()):
        raise ArgumentTypeError(f"{text!r} is not NAME=VALUE")
    return name.strip(), value


def run(args: Namespace) -> int:
    given = vars(args)
    options = {f.name: given[f.name] for f in fields(CellOptions) if given[f.name] is not None}
    try:
        # Whatever can be wrong without ranks is found before they are started.
        line = script_line("-m " * args.module + args.script, args.arguments)
        cell = script_cell(line, CellOptions.of(**options), "rankbook run")
        assert cell.script
        if args.include and not args.report:
            raise ValueError("--include adds to a report, so it needs --report bug.ipynb.")
        if args.report:
            from rankbook._features.report.files import Files
            from rankbook._features.report.write import targets
            from rankbook._scrub.variables import asked_for

            targets(args.report, args.overwrite, "--overwrite")
            Files(Path.cwd(), [str(cell.script.root(cell.file)), "", *sys.path], {}, 0).add_asked(
                args.include
            )
            asked_for(args.report_env, dict(args.env))
        lists = {name: ",".join(given[name]) for name in ("ignore", "preload")}
        start: dict[str, Any] = {name: given[name] for name in _START} | lists
        # As under `python train.py`, a module beside the script can be preloaded.
        sys.path.append(str(cell.script.root(cell.file)))
        # As under torchrun, each rank orders sets in its own way, unless the user has fixed a seed.
        hashes = {} if os.environ.get("PYTHONHASHSEED") else {"PYTHONHASHSEED": "random"}
        with Lab(env=hashes | dict(args.env), **start) as lab:
            session = lab._session
            task = session.send(cell, args.targets, timeout=args.timeout)
            result = session.collect(
                task, _Terminal(args.stream), check=False, timeout=args.timeout
            )
            _conclude(lab, result, args)
    except (ClusterError, TypeError, ValueError) as error:
        raise CannotRunError(str(error)) from None
    if not result.ok or result.audit_outcome == DIFFER or (args.strict and result.findings):
        return 1
    return 3 if result.audit_outcome == INCOMPLETE else 0


class _Terminal(CellView):
    def finish(self, task: Task, *, raising: bool = True) -> None:
        from rankbook._plot.call_grid import call_grid

        result = task.result
        self._print(result._outputs)
        if result.audit:
            say(wrapped(result.audit))
        for feature in task.features:
            if text := feature.summary(result, task.cell.options):
                say(f"\n{wrapped(text)}")
        if not result.ok and (grid := call_grid(result)):
            say(f"\n{grid['text/plain']}", sys.stderr)
        for finding in result.findings:
            text = finding._parts.render(Reader.SHELL)
            if finding.kind not in FAILURES and finding.kind in _warnings(task):
                text += f"\nTo turn this warning off: --ignore {finding.kind}"
            say(f"\n{wrapped(text)}", sys.stderr)


def _warnings(task: Task) -> set[str]:
    return {kind for feature in task.features for kind in (feature.warning, *feature.kinds)}


def _conclude(lab: Lab, result: CellResult, args: Namespace) -> None:
    if args.report:
        from rankbook._features.report.write import write_report

        try:
            summary = write_report(
                lab._session,
                args.report,
                include=args.include,
                env=args.report_env,
                overwrite=args.overwrite,
                about=result,
                switch="--report-env {}",
                include_switch="--include {}",
            )
        except (OSError, RuntimeError, ValueError) as error:
            summary = f"No report was written: {error}"
        say(f"\n{summary}", sys.stderr)
    elif not result.ok:
        again = shlex.join(["--seed", str(lab.seed), "--report", "bug.ipynb"])
        say(f"To write a bug report, run it again with {again}", sys.stderr)
