"""`rankbook record`."""

import importlib.util
import runpy
import sys
import types
from argparse import REMAINDER, ArgumentParser, Namespace
from pathlib import Path

from rankbook._core.terminal import CannotRunError

_OWN_FRAMES = ("runpy", __name__)


def configure(parser: ArgumentParser) -> None:
    parser.epilog = "For example: torchrun --nproc-per-node 8 -m rankbook record --to logs train.py"
    parser.add_argument("--to", required=True, metavar="FOLDER", help="where this rank's file goes")
    parser.add_argument("-m", "--module", action="store_true", help="the script is a module's name")
    parser.add_argument("script")
    parser.add_argument("arguments", nargs=REMAINDER, metavar="ARGS", help="the script's own")


def run(args: Namespace) -> int:
    """The script runs as under `python`, and its exit status is the command's."""
    path = Path(args.script).expanduser()
    if not (args.module or path.is_file()):
        raise CannotRunError(f"There is no file {args.script} in {Path.cwd()}.")
    sys.argv[:] = [args.script, *args.arguments]
    if not sys.flags.safe_path:
        sys.path[0] = str(Path.cwd() if args.module else path.resolve().parent)
    if args.module and not importlib.util.find_spec(args.script.partition(".")[0]):
        raise CannotRunError(f"There is no module {args.script}.")
    from rankbook._features.recording.launch import Deferred

    recording = Deferred(args.to)
    try:
        if args.module:
            runpy.run_module(args.script, run_name="__main__", alter_sys=True)
        else:
            _execute(path.absolute())
    except BaseException as error:
        recording.raised(error)
        if isinstance(error, SystemExit):
            raise
        # The command's own handlers must not take the script's errors for theirs.
        frames = error.__traceback__
        while frames and frames.tb_frame.f_globals.get("__name__") in _OWN_FRAMES:
            frames = frames.tb_next
        sys.excepthook(type(error), error.with_traceback(frames), frames)
        return 130 if isinstance(error, KeyboardInterrupt) else 1
    return 0


def _execute(path: Path) -> None:
    """Unlike runpy's, this module stays `__main__` for the threads and exit handlers after it."""
    module = sys.modules["__main__"] = types.ModuleType("__main__")
    module.__file__ = str(path)
    exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
