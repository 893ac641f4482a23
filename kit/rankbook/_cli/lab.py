"""`rankbook lab`."""

import os
import shutil
import sysconfig
from argparse import ArgumentParser, Namespace
from pathlib import Path

from rankbook._core.text import plural

_PACKAGE = Path(__file__).resolve().parents[1]
_IN_WHEEL = _PACKAGE / "_lessons"
LESSONS = _IN_WHEEL if _IN_WHEEL.is_dir() else _PACKAGE.parents[1] / "notebooks"


def configure(parser: ArgumentParser) -> None:
    parser.add_argument(
        "folder",
        nargs="?",
        type=Path,
        default=Path("rankbook-lessons"),
        help="where your copies live; existing files are kept (default: %(default)s)",
    )
    parser.add_argument("--copy-only", action="store_true", help="do not start JupyterLab")
    parser.add_argument("--no-browser", action="store_true", help="only print the address")
    parser.add_argument("--port", type=int, help="JupyterLab's port (default: 8888 or the next)")


def run(args: Namespace) -> int:
    folder = args.folder.expanduser().resolve()
    try:
        _copy_lessons(folder)
    except OSError as error:
        raise SystemExit(
            f"Cannot copy the lessons to {folder}: {error.strerror}. "
            "Name a folder that you can write to: rankbook lab FOLDER"
        ) from None
    if not args.copy_only:
        _serve(folder, browser=not args.no_browser, port=args.port)
    return 0


def _copy_lessons(folder: Path) -> None:
    files = [file for file in LESSONS.iterdir() if file.is_file()]
    missing = [file for file in files if not os.path.lexists(folder / file.name)]
    folder.mkdir(parents=True, exist_ok=True)
    for file in missing:
        shutil.copyfile(file, folder / file.name)
    if missing:
        print(f"Copied {plural(len(missing), 'file')} to {folder}.", flush=True)
    if kept := len(files) - len(missing):
        print(f"Kept {plural(kept, 'file')} in {folder}. Delete one for a fresh copy.", flush=True)


def _serve(folder: Path, *, browser: bool, port: int | None) -> None:
    # A "python3" kernel that the user registered elsewhere would not have rankbook.
    os.environ["JUPYTER_PREFER_ENV_PATH"] = "1"
    # `!torchrun` and `!pip` in a cell should be this environment's, activated or not.
    os.environ["PATH"] = os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
    from jupyterlab.labapp import LabApp

    options = [
        f"--ServerApp.root_dir={folder}",
        f"--LabApp.default_url=/lab/tree/{min(LESSONS.glob('*.ipynb')).name}",
        # GPU containers seldom have another user.
        "--allow-root",
    ]
    if not browser:
        options.append("--no-browser")
    if port is not None:
        options.append(f"--port={port}")
    LabApp.launch_instance(options)
