"""Rerun the lessons and save them with outputs that read well on GitHub.

Name some by the start of their file names, or none for all: rebuild_lessons.py 01 04
"""

import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import nbformat
from nbclient import NotebookClient
from nbformat import NotebookNode
from nbformat.v4 import new_output

from rankbook._plot.static import add_pictures
from rankbook._plot.theme import PLOTLY_MIME

LESSONS = Path(__file__).resolve().parents[1] / "notebooks"
WIDGET_VIEW = "application/vnd.jupyter.widget-view+json"
WIDGET_STATE = "application/vnd.jupyter.widget-state+json"
NO_CONTROLS = "*Run this cell to get the controls. They start out on this figure:*"


def rebuild(path: Path) -> None:
    notebook = nbformat.read(path, as_version=4)
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(IPYTHONDIR=str(Path(folder, ".ipython")), JUPYTER_PREFER_ENV_PATH="1")
        NotebookClient(notebook, record_timing=False, coalesce_streams=True).execute(cwd=folder)
    widgets = notebook.metadata.get("widgets", {}).get(WIDGET_STATE, {}).get("state", {})
    for cell in notebook.cells:
        cell.metadata = {key: value for key, value in cell.metadata.items() if key == "tags"}
        if cell.cell_type == "code":
            cell.outputs = [new for old in cell.outputs for new in without_widgets(old, widgets)]
    notebook.metadata = {
        "kernelspec": {"name": "python3", "display_name": "Python 3", "language": "python"},
        "language_info": {"name": "python"},
    }
    if problem := add_pictures(notebook):
        sys.exit(f"{path.name} was not saved. {problem}")
    nbformat.write(nbformat.from_dict(notebook), path)


def without_widgets(output: NotebookNode, widgets: dict[str, Any]) -> list[NotebookNode]:
    """A saved widget shows nothing without its kernel, so its first figure stands in for it."""
    view = output.get("data", {}).get(WIDGET_VIEW)
    if view is None:
        return [output]
    figure = next(figures(view["model_id"], widgets), None)
    if figure is None:
        return []
    return [new_output("display_data", data) for data in ({"text/markdown": NO_CONTROLS}, figure)]


def figures(model: str, widgets: dict[str, Any]) -> Iterator[dict[str, Any]]:
    state = widgets[model.removeprefix("IPY_MODEL_")]["state"]
    for output in state.get("outputs", []):
        if PLOTLY_MIME in output.get("data", {}):
            yield output["data"]
    for child in state.get("children", []):
        yield from figures(child, widgets)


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
