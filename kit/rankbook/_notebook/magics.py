"""The px magics, which run cells on the current lab."""

import inspect
import re
from typing import TYPE_CHECKING, Any

from IPython.core.error import UsageError
from IPython.core.magic import Magics, line_cell_magic, line_magic, magics_class, no_var_expand

from rankbook._cluster import arguments
from rankbook._cluster.cell_view import CellView
from rankbook._cluster.scripts import script_cell
from rankbook._cluster.session import Session, current, new_cell
from rankbook._cluster.supervise.task import Task
from rankbook._core.flags import Flags, parse
from rankbook._core.options import SETTINGS, SUMMARIES
from rankbook._core.protocol import Cell
from rankbook._core.remote import RemoteModule
from rankbook._core.text import file_label, ranks_label
from rankbook._notebook import completion

if TYPE_CHECKING:
    from rankbook._rank import jobs
else:
    jobs = RemoteModule("rankbook._rank.jobs")


@magics_class
class PxMagics(Magics):
    shell: Any
    last: tuple[Session, Task, Flags] | None = None

    @no_var_expand
    @line_cell_magic
    def px(self, line: str, cell: str | None = None) -> None:
        """Run a line or a cell on the ranks.

        -t RANKS     only on these ranks: 0, or 0,2, or 1:3
        -o NAME      keep the CellResult in this variable of the notebook
        --timeout S  stop it after this many seconds
        --noblock    return at once; %pxresult collects the result
        --block      wait for the ranks (the default)
        --no-stream  show output only when the cell has ended
        --local      also run it in the notebook itself
        """
        # Code that was pasted with its own first line, as the explorer's is.
        if cell is not None and (pasted := re.match(r"\s*%%px\b(.*)", cell)):
            line = f"{line.partition('#')[0]} {pasted[1]}"
            cell = "\n" * pasted[0].count("\n") + cell[pasted.end() :]
        flags, rest = parse(line)
        if flags.fresh:
            raise UsageError("Only %pxrun has --fresh. For a cell, call lab.restart() first.")
        if cell is not None and rest and not rest.startswith("#"):
            raise UsageError(f"%%px does not understand {rest!r}. Code goes on the lines below.")
        code = rest if cell is None else cell
        self._send(new_cell(code, flags.options), flags)

    px.__doc__ = inspect.cleandoc(px.__doc__ or "") + "".join(
        [f"\n--{name:<11}{summary}" for name, summary in SUMMARIES.items()]
        + [f"\n--{name} {word}  {summary}" for name, (word, summary) in SETTINGS.items()]
    )

    @line_magic
    def pxrun(self, line: str) -> None:
        """Run a script on the ranks, unmodified. The flags of %px go before its name.

        %pxrun train.py --lr 0.1            as torchrun would
        %pxrun -m package.train             a module, as torchrun -m would
        %pxrun script.py:worker             call worker(rank, world_size)
        %pxrun script.py:worker(rank, 0.1)  with other arguments, evaluated on the rank
        %pxrun --fresh train.py             on restarted ranks, which have no variables
        """
        flags, rest = parse(line, script=True)
        if flags.local:
            raise UsageError("%pxrun has no --local. Use IPython's %run for that.")
        try:
            cell = script_cell(rest, flags.options)
        except ValueError as error:
            raise UsageError(str(error).rstrip()) from None
        self._send(cell, flags)

    def _send(self, cell: Cell, flags: Flags) -> None:
        session = _running_lab()
        ranks = _ranks(flags.targets, session)
        if flags.fresh:
            session.restart()
        try:
            task = session.send(cell, ranks, block=flags.block, timeout=flags.timeout)
        except ValueError as error:
            raise UsageError(str(error)) from None
        self.last = session, task, flags
        if flags.out:
            self.shell.user_ns[flags.out] = task.result
        if flags.local:
            self.shell.run_cell(cell.code)
        if flags.block:
            session.collect(task, CellView(flags.stream), timeout=flags.timeout)
        else:
            print(f"Sent to {ranks_label(ranks)}. %pxresult waits for the result.")

    @line_magic
    def pxdebug(self, line: str = "") -> None:
        """Open a debugger where the last failure stopped: on the rank at fault, or on this one.

        --last  open the very last error, even an unrelated one in a cell that made no call
        """
        session = _running_lab()
        kept_failure = session.supervisor.ledger.kept_failure
        line, last = re.subn(r"(?i)--last\b", "", line)
        typed = line.strip().removeprefix("-t").strip()
        if (failed := (not last and kept_failure.subject) or kept_failure.latest) is None:
            raise UsageError("No cell has failed on this lab, so there is nothing to debug.")
        if failed is not kept_failure.latest:
            print(
                f"This is the failure of {file_label(failed._file)}. A later error looks "
                "unrelated, and %pxdebug --last opens that."
            )
        stopped = [
            r for r, end in failed._endings.items() if end in ("raised", "stopped", "disconnected")
        ]
        at_fault = [rank for rank in failed.findings[0].ranks if rank in stopped]
        ranks = _ranks(typed, session) if typed else (at_fault or stopped or [0])[:1]
        if len(ranks) > 1:
            raise UsageError(f"%pxdebug opens one rank at a time, not {ranks_label(ranks)}.")
        if ranks[0] not in stopped:
            others = f" Try {ranks_label(stopped)}." if stopped else ""
            ending = (
                failed._endings[ranks[0]] if ranks[0] in failed._ranks else "was not sent the cell"
            )
            raise UsageError(f"Rank {ranks[0]} {ending}, so it has no frames to look at.{others}")
        if not session.on_agent(jobs.post_mortem, failed._file, on=ranks)[0]:
            raise UsageError(f"Rank {ranks[0]} no longer has the frames of that failure.")

    @line_magic
    def pxresult(self, line: str = "") -> None:
        """Wait for the last px cell if it is still running, and show its output."""
        if line.strip():
            raise UsageError(f"%pxresult takes no flags, so not {line.strip()!r}.")
        if self.last is None:
            raise UsageError("No px cell has run yet.")
        session, task, flags = self.last
        session.collect(task, CellView(flags.stream), timeout=flags.timeout)

    @line_magic
    def autopx(self, _line: str = "") -> None:
        """Send every following cell to the ranks, until %autopx is run again."""
        transformers = self.shell.input_transformers_cleanup
        if _as_px in transformers:
            transformers.remove(_as_px)
            print("%autopx is off: cells run in the notebook.")
        else:
            _running_lab()
            transformers.append(_as_px)
            print("%autopx is on: cells run on the ranks.")


def _as_px(lines: list[str]) -> list[str]:
    text = "".join(lines).strip()
    if not text or text.startswith(("%%px", "%px")) or "%autopx" in map(str.strip, lines):
        return lines
    return ["%%px\n", *lines]


def _ranks(typed: str | None, session: Session) -> tuple[int, ...]:
    try:
        return arguments.targets(typed, session.world_size)
    except ValueError as error:
        raise UsageError(str(error)) from None


def _running_lab() -> Session:
    if session := current():
        return session
    raise UsageError("No lab is running. Start one with `lab = rankbook.start()`.")


def activate(shell: Any) -> None:
    """Make the px magics ours, also if ipyparallel has registered its own."""
    known = shell.magics_manager.registry.get("PxMagics")
    shell.register_magics(known or PxMagics)
    if known is None:
        completion.install(shell, lambda: _as_px in shell.input_transformers_cleanup)
