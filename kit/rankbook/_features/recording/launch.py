"""Runs a script as `python` would, and starts a recording when it imports torch.

It may first set variables that torch reads as it is imported, such as OMP_NUM_THREADS.
"""

import builtins
import importlib.util
import marshal
import os
import pkgutil
import runpy
import sys
from importlib.machinery import (
    BuiltinImporter,
    ModuleSpec,
    PathFinder,
    SourceFileLoader,
    SourcelessFileLoader,
)
from pathlib import Path
from types import ModuleType, TracebackType
from typing import Any

from rankbook._core.protocol import PACKAGE
from rankbook._features.recording.conceal import conceal
from rankbook._features.recording.folder import locate
from rankbook._features.recording.start import begin_recording

# What `python -m` itself calls. The public `run_module` takes `__main__` away again as it returns.
_run_module = runpy._run_module_as_main  # type: ignore[attr-defined]


def launch(to: str, script: str, arguments: list[str], *, module: bool) -> None:
    """What the script raises must go on to the interpreter, which then ends as it would have."""
    folder = locate(to)
    conceal(folder, from_checks=True)
    recording = _Deferred(folder)
    try:
        _run(script, arguments, module)
    except BaseException as error:
        recording.raised(error)
        if not isinstance(error, SystemExit):
            _print_without_own_frames(error)
        raise


def _run(script: str, arguments: list[str], module: bool) -> None:
    # pathlib would tidy the path, which Python does not.
    path = os.path.join(Path.cwd(), script)  # noqa: PTH118
    path = str(Path.cwd()) if script == "." else path
    archive = not module and pkgutil.get_importer(path) is not None
    _set_command([*["-m"] * module, script, *arguments])
    sys.argv[:] = ["-m" if module else script, *arguments]
    if not sys.flags.safe_path:
        del sys.path[0]
    if archive or not sys.flags.safe_path:
        home = path if archive else Path.cwd() if module else Path(path).resolve().parent
        sys.path.insert(0, str(home))
        _unload_shadowed_modules()
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main).update({"__annotations__": {}} if sys.version_info < (3, 14) else {})
    vars(main).update(__loader__=BuiltinImporter, __builtins__=builtins)
    if module or archive:
        _run_module(script if module else "__main__", alter_argv=module)
        return
    data = Path(path).read_bytes()
    compiled = data.startswith(importlib.util.MAGIC_NUMBER)
    loader = (SourcelessFileLoader if compiled else SourceFileLoader)("__main__", path)
    vars(main).update(__loader__=loader, __file__=path, __cached__=None)
    code = marshal.loads(data[16:]) if compiled else compile(data, path, "exec", dont_inherit=True)
    exec(code, vars(main))


def _set_command(words: list[str]) -> None:
    """Python's own options stay, and `-m rankbook record …` gives way to the script's words."""
    before = sys.orig_argv[: -len(sys.argv)]
    sys.orig_argv[:] = [*(before[:-1] if before[-1:] == ["-m"] else before), *words]


def _unload_shadowed_modules() -> None:
    """A `secrets.py` beside the script must not lose to the module that rankbook has imported."""
    names = list(sys.modules)
    since_start = names[names.index("site" if "site" in names else "__main__") + 1 :]
    for name in since_start:
        top = name.partition(".")[0]
        if top not in ("__main__", "rankbook") and _is_shadowed(top):
            del sys.modules[name]


def _is_shadowed(name: str) -> bool:
    local, loaded = PathFinder.find_spec(name, sys.path[:1]), sys.modules.get(name)
    if not (local and local.origin) or name in sys.builtin_module_names:
        return False
    return local.origin != getattr(loaded, "__file__", None)


def _print_without_own_frames(error: BaseException) -> None:
    """The frames of this command join the traceback on its way out, so a hook takes them off."""
    hook, frames = sys.excepthook, _without_own_frames(error.__traceback__)

    def printing(kind: type[BaseException], value: BaseException, _: object) -> None:
        sys.excepthook, sys.last_traceback = hook, frames
        hook(kind, value.with_traceback(frames), frames)

    sys.excepthook = printing


def _without_own_frames(frames: TracebackType | None) -> TracebackType | None:
    entries = []
    while frames:
        if not frames.tb_frame.f_code.co_filename.startswith(PACKAGE):
            entries.append(frames)
        frames = frames.tb_next
    for entry in reversed(entries):
        frames = TracebackType(frames, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return frames


class _Deferred:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.looking = self.begun = False
        if "torch" in sys.modules:
            self._begin()
        else:
            sys.meta_path.insert(0, self)

    def _begin(self) -> None:
        self.begun = True
        begin_recording(self.folder, launched=True)

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        if name != "torch" or self.looking or self.begun:
            return None
        self.looking = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self.looking = False
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def executing(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == "torch":
                    self._begin()

            vars(spec.loader)["exec_module"] = executing
        return spec

    def raised(self, error: BaseException) -> None:
        """A script that fails before it has imported torch still leaves its exception."""
        if isinstance(error, SystemExit) and not error.code:
            return
        if not self.begun:
            self._begin()
        if on_rank := sys.modules.get(f"{__package__}.on_rank"):
            on_rank.raised(error)
