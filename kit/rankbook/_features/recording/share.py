"""Writes a recording's findings and figures as a notebook for someone who lacks the files."""

import itertools
import os
from pathlib import Path
from typing import Any

import nbformat
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook, new_output

from rankbook._features.recording.view import Recording
from rankbook._plot.static import add_pictures
from rankbook._scrub.scrubber import Scrubber

_OPENING = """# {title}

`rankbook explain` wrote this notebook from {source}. The outputs below are all that it holds.
Running the cells again needs the job's files, which are not included."""


def target(given: str, overwrite: bool) -> Path:
    text = os.fspath(given).strip()
    path = Path(text).expanduser()
    if text.endswith("/") or path.is_dir():
        path /= "bug"
    if path.suffix.lower() != ".ipynb":
        path = path.with_name(f"{path.name}.ipynb")
    if path.exists() and not overwrite:
        others = (path.with_stem(f"{path.stem}-{number}") for number in itertools.count(2))
        free = next(other for other in others if not other.exists())
        raise FileExistsError(
            f'{path} already exists. Choose another name, such as "{free}", or pass --overwrite.'
        )
    return path


def share(recording: Recording, path: Path, places: list[str]) -> str:
    """Returns a summary of what was written and scrubbed."""
    where = repr(places[0] if len(places) == 1 else places)
    which = f", run={recording._number}" * (len(recording._runs) > 1)
    reading = f"import rankbook\n\nrecording = rankbook.read_recording({where}{which})\nrecording"
    if not places:
        reading = "import rankbook\n\nrankbook.explain(pid=...)"
    snapshots = recording._run.snapshots
    cells: list[tuple[str, list[dict[str, Any]]]] = [(reading, [*recording._bundles()])]
    views = ["timeline", "traffic", *(["memory"] * (not recording._run.is_dump))]
    views *= not snapshots
    cells += [(f"recording.{v}()", [getattr(recording, v)()._repr_mimebundle_()]) for v in views]

    scrub = Scrubber([], {})
    for host in {each.host for each in recording._traces.values()}.union(
        s.host for s in snapshots
    ) - {""}:
        scrub.add_host(host)
    cells = scrub(cells)
    kind = str(recording.findings[0].kind).capitalize() if recording.findings else "No failure"
    kind = "Incomplete records" if recording.outcome == "incomplete" else kind
    source = "flight-recorder dumps" if recording._run.is_dump else "a recording"
    opening = _OPENING.format(
        title=f"{kind} in a job of {recording.world_size:,} ranks",
        source="the job's stacks" if snapshots else source,
    )
    book = new_notebook(
        cells=[new_markdown_cell(opening)]
        + [
            new_code_cell(
                code, execution_count=n, outputs=[new_output("display_data", b) for b in own]
            )
            for n, (code, own) in enumerate(cells, 1)
        ],
        metadata={
            "kernelspec": {"name": "python3", "display_name": "Python 3", "language": "python"}
        },
    )
    problem = add_pictures(book)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(nbformat.writes(book) + "\n", encoding="utf-8", errors="replace")
    scrubbed = [f"  {line}" for line in scrub.summary()]
    lines = [f"Wrote {path}.", "Scrubbed:" if scrubbed else "Found nothing to scrub.", *scrubbed]
    return "\n".join([*lines, *filter(None, [problem]), "Read the file before you share it."])
