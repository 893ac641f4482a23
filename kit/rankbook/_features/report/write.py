"""Writes the three files of a report, and summarizes them."""

import contextlib
import dataclasses
import itertools
import os
import re
import shlex
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import nbformat

from rankbook._cluster.history.entry import Entry, Symptom
from rankbook._cluster.history.history import History
from rankbook._cluster.session import Session
from rankbook._cluster.settings import Settings
from rankbook._core import source
from rankbook._core.devices import DevicePlan
from rankbook._core.protocol import NO_DEBUGGER, check_directory, working_directory
from rankbook._core.records import CellError, CellResult
from rankbook._core.refusals import hide_frames
from rankbook._core.text import plural
from rankbook._features.report import environment, markdown, selection
from rankbook._features.report.files import Files
from rankbook._features.report.model import FOLDER, Report
from rankbook._features.report.notebook import notebook
from rankbook._features.report.script import patience, script
from rankbook._features.report.verify import on_loopback
from rankbook._features.report.verify import verify as run_script
from rankbook._plot.static import add_pictures
from rankbook._scrub import variables
from rankbook._scrub.scrubber import Scrubber, map_strings

SUFFIXES = (".ipynb", ".py", ".md")
# GitHub's limit on the text of an issue.
MAX_ISSUE = 65_536
# The files that a report's notebook looks for beside itself.
MOST_BESIDE = 100
_BREAKS = re.compile(r"\b(breakpoint|set_trace)\b")


def targets(given: str | Path, overwrite: bool, switch: str = "overwrite=True") -> list[Path]:
    text = os.fspath(given).strip()
    check_directory(path := Path(text).expanduser())
    if text.endswith(("/", "/.")) or path.is_dir():
        path /= "bug"
    stem = path.stem if path.suffix.lower() in SUFFIXES else path.name

    def named(name: str) -> list[Path]:
        return [path.with_name(name + suffix) for suffix in SUFFIXES]

    if not overwrite and (taken := [str(file) for file in named(stem) if file.exists()]):
        others = (named(f"{stem}-{number}") for number in itertools.count(2))
        free = next(paths[0] for paths in others if not any(map(Path.exists, paths)))
        verb = "exists" if len(taken) == 1 else "exist"
        raise FileExistsError(
            f'{", ".join(taken)} already {verb}. Choose another name, such as "{free}", '
            f"or pass {switch}."
        )
    return named(stem)


@contextlib.contextmanager
def _briefly() -> Iterator[None]:
    """A notebook shows these errors as their messages, without rankbook's frames."""
    try:
        yield
    except (OSError, RuntimeError, TypeError, ValueError) as error:
        hide_frames(error)
        raise


def write_report(
    session: Session,
    path: str | Path,
    *,
    title: str | None = None,
    expected: str | None = None,
    include: Iterable[Any] = (),
    env: str | Iterable[str] = (),
    verify: bool = False,
    overwrite: bool = False,
    about: CellResult | CellError | Symptom | None = None,
    missing: Iterable[tuple[str, str]] = (),
    withheld: Iterable[str] = (),
    settings: Settings | None = None,
    switch: str = 'env=["{}"]',
    include_switch: str = 'include=["{}"]',
    shown_as: Path | None = None,
) -> str:
    """Returns a summary for the user.

    `about` chooses the finding, `missing` and `withheld` add to what the report says that it lacks,
    and `settings` replace the session's. The switches are how the user would type `env` and
    `include`, and `shown_as` is how they typed `path`.
    """
    history, plan = session.history, session.cluster.plan
    settings = settings or session.settings
    about = about.result if isinstance(about, CellError) else about
    with _briefly():
        paths = targets(path, overwrite)
        _check_subject(history, about)
        asked = variables.asked_for(env, settings.env)
    # This also waits for --noblock cells, whose findings belong in the report.
    places = environment.gather(session, thorough=True)
    search = [*history.search_path(), *places[0].path]
    choice = selection.choose(history, about, _prelude(history, settings, plan), settings.features)
    cells, symptom, notes = choice.cells, choice.symptom, choice.notes
    with _briefly():
        if not cells:
            raise RuntimeError("No cell with code has run on these ranks. Run the cell first.")
        chosen = _choose_files(history, choice, search, include)
        _check_name(paths[1], history, [*chosen.modules.items()])
        paths[0].parent.mkdir(parents=True, exist_ok=True)
    left = chosen.unincluded(history.reads, cells, history.scripts)
    named = [*missing, *((cell.name, cell.missing) for cell in cells if cell.missing)]
    lacking = [*chosen.notes(left)]
    lacking += [
        (name, f"`{name}` is a local module and is not included.")
        for name in chosen.unimported(cells, history.reads)
    ]
    named += lacking
    edited = "was edited after the cell began, and is included as it is now"
    named += [(Path(name).stem, f"`{name}` {edited}.") for name in chosen.lost]
    inside = _runs_inside(chosen, history, cells)
    modules = [*chosen.modules.items(), *_references(cells, "" if inside else f"{FOLDER}/")]
    notes += [sentence for _, sentence in named]
    carried = {
        name: value
        for name, value in settings.env.items()
        if name in asked or variables.is_harmless(name, value)
    }
    private = {name: os.environ.get(name, "") for name in withheld}
    private |= {name: value for name, value in settings.env.items() if name not in carried}
    notes += [variables.lacking(private)] if private else []
    start = _start(settings, plan, carried)
    texts = [*(cell.code for cell in cells), *(text for _, text in modules)]
    if any(map(_BREAKS.search, texts)):
        start["env"] = start["env"] | NO_DEBUGGER
        notes.append("Breakpoints are off in the report, which lacks what was typed at them.")
    if settings.machines > 1:
        notes.append(f"The ranks were on {settings.machines} machines. The report runs on one.")
    if plan.shared:
        notes.append("Ranks shared a device. The report gives each its own where there are enough.")
    title = title or (symptom.headline if symptom else "Unexpected output")
    raw = Report(
        title=" ".join(str(title).split()),
        expected=str(expected or "").strip(),
        start=start,
        modules=modules,
        cells=cells,
        symptom=symptom,
        subject=choice.number,
        facts=environment.facts(places, plan),
        environment=environment.details(places, plan),
        missing=list(dict.fromkeys(filter(None, notes))),
        named=named,
        withheld=list(private),
        data=[*chosen.data.items()],
        inside=inside,
        roots=[*chosen.roots],
        beside=sorted({*filter(None, map(chosen.inside, left))})[:MOST_BESIDE] if inside else [],
    )
    raw = _relocated(raw, chosen)
    scrub = _scrubber(raw, places, private, [carried[name] for name in asked])
    report = scrub(raw)
    # A name stays, even where it is another variable's value.
    report.withheld = raw.withheld
    report.missing += _changed_by_scrubbing(raw, report) + _drop_pictures(report, scrub)
    trial, warnings = _save(report, paths, scrub, verify)
    lines = [f"Wrote {shown_as or paths[0]}, {paths[1].name} and {paths[2].name}."]
    lines += [*_subject(report, choice.reasons), *trial]
    warnings += [
        f"`{name}` has been edited. It is included as it was at the failure."
        for name in chosen.restored
    ]
    warnings += [
        f"`{word}` is a name in the code, so it was not scrubbed." for word in scrub.spared
    ]
    if names := [name for name in private if name in settings.env]:
        warnings.append(f"To include a value that is not secret, pass {switch.format(names[0])}.")
    if lacking:
        warnings.append(f"To include one of these, pass {include_switch.format(lacking[0][0])}.")
    warnings += [
        f"`{name}` is not text, so it was not scrubbed."
        for name, content in report.data
        if isinstance(content, bytes)
    ]
    lines += _section("Included:", markdown.included(report))
    lines += _section("Scrubbed:", scrub.summary()) or ["Found nothing to scrub."]
    lines += _section("Warnings:", [*report.missing, *warnings])
    return "\n".join([*lines, "Read the files before you share them."])


def _choose_files(
    history: History, choice: selection.Selection, search: list[str], include: Iterable[Any]
) -> Files:
    """Each script's cell is named by its place."""
    reads, cells = history.reads, choice.cells
    reads.update()
    # If the working directory has been deleted, no file lies below it.
    base = Path(choice.entry.directory or working_directory() or os.devnull).resolve()
    began = max(entry.began for entry in [choice.entry, *([] if choice.symptom else cells)])
    chosen = Files(base, search, history.modules.get(choice.entry, {}), began)
    chosen.add_asked(include)
    chosen.add_imported(reads.modules)
    chosen.add_opened(file for file in reads.files if file not in history.scripts)
    for cell in cells:
        if cell.script:
            cell.name = chosen.place_script(cell, Path(cell.file))
            if cell.script.module:
                chosen.add_root(cell.script.root(cell.file))
    return chosen


def _runs_inside(chosen: Files, history: History, cells: list[Entry]) -> bool:
    """Whether the program finds its files only from their own folder."""
    as_module = any(cell.script and cell.script.module for cell in cells)
    opened = chosen.origins.keys() & history.reads.files.keys() - history.reads.modules.keys()
    # A module below the top is found through a relative entry of sys.path, or by its path.
    nested = any(
        place.count("/") > history.reads.modules[file].count(".") + place.endswith("__init__.py")
        for file, place in chosen.origins.items()
        if file in history.reads.modules
    )
    return bool(chosen.data or chosen.roots or as_module or opened or nested)


def _relocated(report: Report, chosen: Files) -> Report:
    """The reporter's absolute paths lead nowhere on another machine."""
    if not report.inside:
        return report
    paths = {str(chosen.base): "."} if len(chosen.base.parts) > 2 else {}
    for file, place in chosen.origins.items():
        if place in chosen.data and not chosen.inside(file):
            paths |= dict.fromkeys([str(file), os.path.relpath(file, chosen.base)], f"./{place}")
    names = "|".join(map(re.escape, sorted(paths, key=len, reverse=True))) or "(?!)"
    pattern = re.compile(rf"(?<![\w./-])({names})(?![\w.-])")
    moved: Report = map_strings(report, lambda text: pattern.sub(lambda m: paths[m[0]], text))
    return moved


def _scrubber(
    raw: Report, places: list[environment.Place], private: dict[str, str], asked: list[str]
) -> Scrubber:
    start = raw.start
    words = [start["backend"], start["device"], *start.get("ignore", ()), *start.get("preload", ())]
    found = [symptom for cell in raw.cells for symptom in cell.symptoms]
    words += [word for each in found for word in (each.kind, each.op, each.error)]
    code = [*(cell.code for cell in raw.cells), *(text for _, text in raw.modules)]
    scrub = Scrubber(code, {}, words=words, kept=asked)
    for name, value in private.items():
        scrub.withhold(name, value)
    for place in places:
        scrub.add_environment(place.env)
    # An argument is known for a secret by the option before it.
    scrub([shlex.join(cell.script.argv[1:]) for cell in raw.cells if cell.script])
    return scrub


def _drop_pictures(report: Report, scrub: Scrubber) -> list[str]:
    """Those that the user's code drew, if it had a secret at hand: pixels cannot be scrubbed."""
    drawn = [cell for cell in report.cells if any("image/png" in data for data in cell.displays)]
    reads = bool(report.withheld) and any(re.search("environ|getenv", code) for code in scrub.code)
    if not drawn or not (reads or any(scrub.kinds[value] == "token" for value in scrub.removed)):
        return []
    for cell in drawn:
        cell.displays = [data for data in cell.displays if "image/png" not in data]
    return ["Pictures that the code displayed are left out, since they could show a secret."]


def _references(cells: list[Entry], prefix: str) -> Iterator[tuple[str, str]]:
    """The audits' reference scripts. Their cells are pointed at the included copies."""
    for number, cell in enumerate(cells, 1):
        if (reference := cell.reference) and reference.script:
            name, call = f"reference_{number}.py", reference.script.call
            line = f"{prefix}{name}{call and ':'}{call} {shlex.join(reference.script.argv[1:])}"
            cell.options = dataclasses.replace(cell.options, reference=line.strip())
            yield name, reference.code


def _check_subject(history: History, about: object) -> None:
    if not isinstance(about, CellResult | Symptom | None):
        raise TypeError(
            f"about= takes the CellResult of a cell, not a {type(about).__name__}. "
            "lab.run returns one, and `%%px -o NAME` keeps one."
        )
    if isinstance(about, CellResult) and about not in history.known:
        raise ValueError(
            "That cell ran on another lab, or before lab.restart(). Run it on these ranks first."
        )
    if not history.entries:
        raise RuntimeError("Nothing has run on these ranks since they started. Run the cell first.")


def _check_name(plain: Path, history: History, modules: list[tuple[str, str]]) -> None:
    codes = {*(entry.code for entry in history.entries), *(text for _, text in modules)}
    taken = {name for code in codes for name in source.imports(code)}
    taken |= {"torch", *sys.stdlib_module_names, *(Path(name).stem for name, _ in modules)}
    if plain.stem in taken or plain.resolve() in history.scripts:
        raise ValueError(
            f"The report would replace {plain.name}, or hide a module of that name. "
            "Choose another name."
        )


def _prelude(history: History, settings: Settings, plan: DevicePlan) -> list[Entry]:
    """A cell that makes `local_group`, which ranks on one machine lack."""
    if settings.machines == 1 or not any("local_group" in e.code for e in history.entries):
        return []
    each = len(plan.devices) // settings.machines
    return [
        Entry(f"# The ranks that shared a machine.\nlocal_group, _ = dist.new_subgroups({each})")
    ]


def _start(settings: Settings, plan: DevicePlan, env: dict[str, str]) -> dict[str, Any]:
    start = {"ranks": len(plan.devices), "backend": plan.backend, "device": plan.device}
    start |= {"seed": settings.seed, "env": env}
    if not settings.watch:
        start["watch"] = False
    lists = {"ignore": settings.ignore, "preload": settings.preload}
    return start | {name: list(names) for name, names in lists.items() if names}


def _changed_by_scrubbing(raw: Report, report: Report) -> list[str]:
    def programs(each: Report) -> list[tuple[str, object]]:
        cells = [(f"cell {n}", (c.code, c.script)) for n, c in enumerate(each.cells, 1)]
        return [("the start call", each.start), *each.modules, *each.data, *cells]

    pairs = zip(programs(raw), programs(report), strict=True)
    changed = [name for (_, before), (name, after) in pairs if before != after]
    if not changed:
        return []
    names = ", ".join(changed[:10]) + (" and more" if changed[10:] else "")
    return [f"Scrubbing changed text in {names}. The program may now behave differently."]


def _subject(report: Report, reasons: list[str]) -> list[str]:
    lines = ["It has no finding: a replay compares the output.", *reasons]
    if report.symptom:
        lines[0] = f"It is about the {report.symptom}, from {report.cells[report.subject].name}."
    if failed := sum(bool(c.failure) for n, c in enumerate(report.cells) if n != report.subject):
        lines.append(f"It keeps {plural(failed, 'other failed cell')}, which later cells may need.")
    return lines


def _save(
    report: Report, paths: list[Path], scrub: Scrubber, verify: bool
) -> tuple[list[str], list[str]]:
    """Returns a line on the run under torchrun, if any, and warnings for the report's author."""
    names = [shlex.quote(scrub(path.name)) for path in paths]
    ranks = report.start["ranks"]
    command = f"torchrun --nproc-per-node {ranks} {names[1]}"
    plain, notes = script(report, command)
    book = notebook(report, names[0])
    warnings = [*notes, *filter(None, [add_pictures(book)])]
    lines, trial = [], ""
    if verify:
        limit = 120 + 4 * patience(report) + 4 * sum(cell.seconds for cell in report.cells)
        # The script sets the lab's variables itself, and they may name a network interface.
        env = {name: on_loopback().get(name, value) for name, value in report.start["env"].items()}
        local, _ = script(dataclasses.replace(report, start=report.start | {"env": env}), command)
        ending, output = scrub(run_script(local, paths[1].name, ranks, limit))
        trial = f"`{command}` {ending}.\n\n{markdown.fenced(output or '(no output)')}"
        lines.append(f"Under torchrun, {paths[1].name} {ending}. Its output is in {paths[2].name}.")
    text = markdown.issue(report, plain, command, notes, trial)
    if len(text) > MAX_ISSUE:
        warnings.append(f"{paths[2].name} is too long for a GitHub issue. Try `rankbook shrink`.")
    for path, content in zip(paths, (nbformat.writes(book) + "\n", plain, text), strict=True):
        path.write_text(content, encoding="utf-8", errors="replace")
    return lines, warnings


def _section(heading: str, items: list[str]) -> list[str]:
    return [heading, *(f"  {item}" for item in items)] if items else []
