"""Rerun the lessons and save them with outputs that read well on GitHub.

Name some by the start of their file names, or none for all: rebuild_lessons.py 01 04
"""

import os
import sys
import tempfile
from pathlib import Path

import nbformat
from nbclient import NotebookClient
from nbformat import NotebookNode
from nbformat.v4 import new_output

from rankbook._plot.static import add_pictures

LESSONS = Path(__file__).resolve().parents[1] / "notebooks"
WIDGET_VIEW = "application/vnd.jupyter.widget-view+json"


def rebuild(path: Path) -> None:
    notebook = nbformat.read(path, as_version=4)
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(IPYTHONDIR=str(Path(folder, ".ipython")), JUPYTER_PREFER_ENV_PATH="1")
        NotebookClient(notebook, record_timing=False, coalesce_streams=True).execute(cwd=folder)
    for cell in notebook.cells:
        cell.metadata = {key: value for key, value in cell.metadata.items() if key == "tags"}
        if cell.cell_type == "code":
            cell.outputs = [without_widgets(out) for out in cell.outputs if out.get("data") != {}]
    notebook.metadata = {
        "kernelspec": {"name": "python3", "display_name": "Python 3", "language": "python"},
        "language_info": {"name": "python"},
    }
    if problem := add_pictures(notebook):
        sys.exit(f"{path.name} was not saved. {problem}")
    nbformat.write(nbformat.from_dict(notebook), path)


def without_widgets(output: NotebookNode) -> NotebookNode:
    """A saved widget shows nothing without its kernel, so its text stands in for it."""
    if WIDGET_VIEW not in output.get("data", {}):
        return output
    return new_output("display_data", {"text/markdown": f"*{output.data['text/plain']}*"})


def main(names: list[str]) -> None:
    paths: set[Path] = set()
    for name in names or [""]:
        found = set(LESSONS.glob(f"{Path(name).stem}*.ipynb"))
        if not found:
            known = ", ".join(path.stem for path in sorted(LESSONS.glob("*.ipynb")))
            sys.exit(f"No lesson's name starts with {name}. There are: {known}.")
        paths |= found
    for path in sorted(paths):
        rebuild(path)
        print(f"{path.name}: {path.stat().st_size // 1000} KB", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
