"""Describes the public surface of whichever rankbook is on the path, by public means alone.

`python surface.py FILE`, run in an empty folder, writes it as JSON with a line for each name. A
value is a signature, a list (fields in order, or flags and choices), or a word such as "attribute".
"""

import dataclasses
import inspect
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import ipywidgets
from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell

import rankbook
from rankbook import algorithms
from rankbook.algorithms import solutions

OPERATORS = {"__add__", "__radd__", "__bool__", "__enter__", "__exit__"}
OPERATORS |= {"__getitem__", "__setitem__"}
# A magic has no --help, so each of these is tried.
FLAGS = [
    *("-t 0", "--targets 0", "--targets=0", "-o kept", "--out kept", "-b", "--block", "-a"),
    *("--noblock", "--no-stream", "--local", "--show", "--memory", "--timeline", "--no-such-flag"),
]
LOG = "memory (MiB) | allocated: 1.0 | max allocated: 2.0 | reserved: 3.0 | max reserved: 4.0"


class Source(str):
    __repr__ = str.__str__


def signature(function):
    """Without annotations, or the parameters that are the kit's own."""
    parameters = [
        each.replace(annotation=each.empty, default=_default(each))
        for each in inspect.signature(function).parameters.values()
        if each.name != "self" and not each.name.startswith("_")
    ]
    return str(inspect.Signature(parameters))


def _default(parameter):
    """In a form that is Python: an enum's member goes by its name."""
    if repr(parameter.default) == "<factory>":
        return Source("...")
    return getattr(parameter.default, "name", parameter.default)


def module_surface(module):
    own = [n for n, value in vars(module).items() if inspect.getmodule(value) is module]
    for name in getattr(module, "__all__", own):
        if not name.startswith("_"):
            value = getattr(module, name)
            yield f"{module.__name__}.{name}", signature(value) if callable(value) else "attribute"


def object_surface(label, value, inherited=object):
    kind = type(value)
    fields = [f.name for f in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    if fields := [name for name in getattr(kind, "_fields", fields) if not name.startswith("_")]:
        yield f"{label} fields", fields
    for name in sorted({*dir(value)} - {*dir(inherited), *fields}):
        if name in OPERATORS:
            yield f"{label}.{name}", "operator"
        elif not name.startswith("_"):
            method = inspect.isroutine(inspect.getattr_static(value, name))
            yield f"{label}.{name}", signature(getattr(value, name)) if method else "attribute"


def results_surface(lab):
    """What has no exported name goes by its role, so that its class may be renamed."""
    result = lab.run("dist.all_reduce(torch.ones(2))", show=True, memory=True)
    failed = lab.run("1 / 0", check=False)
    sweep = lab.sweep("all_reduce", "1K", warmup=1, repeats=2)
    # Measured times need not fit a line, and these do.
    rows = [dataclasses.replace(sweep.rows[0], size=n, time=1.0 + n / 100) for n in (1, 100, 10**4)]
    explorer = rankbook.explore()
    for label, value in {
        "Lab": lab,
        "CellResult": result,
        "Call": result.calls[0],
        "Snapshot": result.calls[0].before[0],
        "MemorySample": result.memory[0][0],
        "Finding": failed.findings[0],
        "Sweep": sweep,
        "<curve>": sweep.curves[0],
        "<row>": sweep.rows[0],
        "<verdict>": rankbook.check_exercise("average", solutions.average),
        "<memory log>": rankbook.read_memory_log(LOG),
    }.items():
        yield from object_surface(label, value)
    yield from object_surface("<fit>", dataclasses.replace(sweep.curves[0], rows=rows).fit, tuple)
    yield from object_surface("CellError", rankbook.CellError(failed), RuntimeError)
    yield "CellError bases", [k.__name__ for k in rankbook.CellError.__mro__[1:]]
    yield "Finding.kind values", [str(kind) for kind in type(failed.findings[0].kind)]
    yield "<explorer> bases", ["VBox"] * isinstance(explorer, ipywidgets.VBox)
    yield "<explorer>.close", signature(explorer.close)
    explorer.close()


def magics_surface(shell, lab):
    for kind, prefix in (("line", "%"), ("cell", "%%")):
        for name in shell.magics_manager.magics[kind]:
            if "px" in name:
                yield prefix + name, "magic"

    def takes(run, flag):
        try:
            run(flag)
        except UsageError:
            return False
        shell.run_line_magic("pxresult", "")
        return True

    Path("script.py").write_text("pass\n")
    for name, run in {
        "%px": lambda flag: shell.run_line_magic("px", f"{flag} pass"),
        "%%px": lambda flag: shell.run_cell_magic("px", flag, "pass"),
        "%pxrun": lambda flag: shell.run_line_magic("pxrun", f"{flag} script.py"),
    }.items():
        yield f"{name} flags", [flag for flag in FLAGS if takes(run, flag)]

    # Rank 1 has no frames, so a %pxdebug that understands says so, and opens no prompt.
    lab.run("1 / rank", check=False)
    understood = []
    for argument in ("1", "-t 1"):
        try:
            shell.run_line_magic("pxdebug", argument)
        except UsageError as error:
            understood += [argument] * ("rank 1" in str(error).lower())
    yield "%pxdebug flags", understood


def command_surface(*words):
    name = " ".join(["rankbook", *words])
    text = subprocess.check_output(
        [sys.executable, "-m", "rankbook", *words, "--help"],
        env=os.environ | {"COLUMNS": "1000", "NO_COLOR": "1"},
        text=True,
    )
    for spellings in re.findall(r"^  (-\S+(?: \S+)*)", text, re.MULTILINE):
        last = spellings.split(", ")[-1]
        for flag in (spelling.split()[0] for spelling in spellings.split(", ")):
            yield f"{name} {flag}", "takes a value" if " " in last else "switch"
            if choices := re.search(r"\{(.*)\}", last):
                yield f"{name} {flag} choices", choices[1].split(",")
    if not words:
        for command in re.findall(r"^    ([a-z]\S*)", text, re.MULTILINE):
            yield from command_surface(command)
        return
    # Outside the optional flags, the usage line has the positional arguments and required flags.
    usage = re.sub(r"\[-[^\]]*\]", "", text.splitlines()[0].partition(name)[2])
    arguments = [re.sub(r"\W", "", word) + "=..." * (word[0] == "[") for word in usage.split()]
    yield name, f"({', '.join(arguments)})"


def describe():
    surface = {}
    for module in (rankbook, algorithms, solutions):
        surface.update(module_surface(module))
    shell = InteractiveShell.instance()
    with rankbook.start(2, device="cpu", seed=0) as lab:
        surface.update(results_surface(lab))
        surface.update(magics_surface(shell, lab))
    surface.update(command_surface())
    return surface


if __name__ == "__main__":
    lines = [f"{json.dumps(name)}: {json.dumps(value)}" for name, value in describe().items()]
    Path(sys.argv[1]).write_text("{\n" + ",\n".join(lines) + "\n}\n")
