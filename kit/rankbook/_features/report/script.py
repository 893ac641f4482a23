"""Translates a report into one script that needs only PyTorch and torchrun."""

import ast
import math
import re

from rankbook._cluster.history.entry import STOPPED, Entry
from rankbook._core import source
from rankbook._core.devices import BACKENDS, DEVICE_TYPES
from rankbook._core.findings import Kind
from rankbook._core.protocol import NO_DEBUGGER
from rankbook._features.report import evidence
from rankbook._features.report.model import Report
from rankbook._scrub import variables

# The least number of seconds that a collective waits.
TIMEOUT = 10

_IMPORTS = """\
import random
from datetime import timedelta

import torch
import torch.distributed as dist

_store, rank, world_size = next(dist.rendezvous("env://"))
RANK, local_rank = rank, int(os.environ["LOCAL_RANK"])"""
_ACCELERATOR = """\
device = torch.device("{}", local_rank % torch.accelerator.device_count())
torch.accelerator.set_device_index(device)"""
_SHARING = """\
if int(os.environ["LOCAL_WORLD_SIZE"]) > torch.accelerator.device_count():
    # {name} lets ranks share a device only if it takes them for different hosts.
    os.environ["{host_variable}"] = f"rank{{rank}}"
    for _name, _value in {sharing!r}.items():
        os.environ.setdefault(_name, _value)"""
_BARRIER = '''\
def _store_barrier(name, store=_store, size=world_size):
    """Wait for all ranks, as a notebook does between cells, without making a collective."""
    store.set(f"{name}/{RANK}", "")
    store.wait([f"{name}/{peer}" for peer in range(size)])'''
_MODULES = """\
import atexit, pathlib, shutil, tempfile

# The ranks of a machine share one folder with these files.
if local_rank == 0:
    _folder = tempfile.mkdtemp()
    atexit.register(shutil.rmtree, _folder, ignore_errors=True)
    for _name, _data in _FILES.items():
        pathlib.Path(_folder, _name).parent.mkdir(parents=True, exist_ok=True)
        pathlib.Path(_folder, _name).write_bytes(_data if type(_data) is bytes else _data.encode())
    _store.set(f"folder/{RANK}", _folder)
_folder = _store.get(f"folder/{RANK - local_rank}").decode()
sys.path.insert(0, _folder)"""
_LINK = """\
# These are not included. They are used if they lie in the working directory.
for _name in {!r}:
    if local_rank == 0 and os.path.exists(_name):
        pathlib.Path(_folder, _name).parent.mkdir(parents=True, exist_ok=True)
        pathlib.Path(_folder, _name).symlink_to(os.path.abspath(_name))"""
_FOR_GPUS = """\
# A script below is written for GPUs. Where there are too few, rankbook lets the CPU stand in.
_count = int(os.environ.get("LOCAL_WORLD_SIZE", world_size))
_backend = "cpu:gloo,cuda:nccl"
if torch.cuda.device_count() < _count:
    from rankbook._rank.imitation import Imitation

    _backend, _imitation = "gloo", Imitation(local_rank, _count, expected=True).installed()
    _imitation.__enter__()
    torch.compiler.set_stance("force_eager")"""
_ADOPT = """\
# The script below joins the group that is already there.
from torch.distributed.distributed_c10d import destroy_process_group as _destroy
dist.init_process_group = lambda *args, **kwargs: None
dist.destroy_process_group = lambda group=None: group and _destroy(group)"""
_NO_DEBUGGER = """\
# Breakpoints are off, since a rank has no keyboard.
import pdb
pdb.set_trace = dist.breakpoint = lambda *args, **kwargs: None"""
_RESTORE = "dist.destroy_process_group = _destroy"
_WATCHDOG = """
# Whatever is still stuck by then prints its stack and exits.
import faulthandler
faulthandler.dump_traceback_later({:g}, exit=True)"""
_EXITS = re.compile(r"\b(exit\(|SystemExit\b)")
_ON_EXIT = """\
except SystemExit as _ended:  # The checks below must run too.
    if _ended.code:
        raise"""
_FUTURE = re.compile(r"^from __future__ import .*", re.MULTILINE)


def patience(report: Report) -> int:
    """Seconds that a collective may wait: well over any wait that ended when it was recorded."""
    return TIMEOUT + math.floor(3 * max(cell.wait for cell in report.cells))


def script(report: Report, command: str) -> tuple[str, list[str]]:
    """The script, and a sentence for each way in which it departs from the notebook."""
    notes: list[str] = []
    body = "\n\n".join(_cell(report, index, notes) for index in range(report.subject + 1))
    if source.uses(body, "display"):
        body = f"display = print\n\n{body}"
    if "rankbook" in source.imports(body):
        notes.append("The script imports rankbook, as a cell did.")
    if _imitates(report):
        notes.append("The script needs a GPU for each rank, or else rankbook.")
    # In the first two lines, Python would take "decoding: x" in a title for the file's encoding.
    comments = [f"Run with: {command}", "", report.title]
    comments += ["", variables.lacking(report.withheld)] if report.withheld else []
    heading = "\n".join(f"# {_printable(line)}".rstrip() for line in comments)
    future = "\n".join(dict.fromkeys(_FUTURE.findall(body)))
    ending = "if dist.is_initialized():\n    dist.destroy_process_group()\n"
    parts = [heading, future, *_setup(report, body), _FUTURE.sub("", body), ending]
    return "\n\n".join(filter(None, parts)), notes


def _printable(text: str) -> str:
    """Python refuses a null character even in a comment."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def _cell(report: Report, index: int, notes: list[str]) -> str:
    cell, number, symptom = report.cells[index], index + 1, report.symptom
    code = _plain(cell, number, notes, folder=_has_folder(report))
    before = after = ""
    if symptom and index == report.subject:
        before, after = evidence.around(symptom, report)
        if symptom.kind in (Kind.HANG, Kind.MISMATCH) or symptom.error == STOPPED:
            limit = cell.timeout or 2 * patience(report) + math.ceil(3 * cell.seconds)
            before += _WATCHDOG.format(limit)
        if after and _EXITS.search(code):
            code = f"try:\n{_body(code)}\n{_ON_EXIT}"
    elif cell.failure:
        code = _survive(cell, code, number, notes)
    if code.strip() and (ranks := cell.some_of(report.start["ranks"])):
        code = f"if RANK in {ranks}:\n{_body(code)}"
    barrier = f'_store_barrier("cell {number}")' if cell.block else ""
    heading = f"# Cell {number}" + (f" (was {cell.name})" if cell.ranks else "")
    return "\n".join(filter(None, [before.strip(), heading, code.strip("\n"), barrier, after]))


def _setup(report: Report, body: str) -> list[str]:
    start, device = report.start, report.start["device"]
    parts = ["import os\nimport sys"]
    if env := start["env"] | evidence.variables(report.symptom, start["env"]):
        parts.append(f"os.environ.update({env!r})")
    lines = [_IMPORTS]
    if package := DEVICE_TYPES[device].package:
        lines.append(f"import {package}")
    lines.append('device = torch.device("cpu")' if device == "cpu" else _ACCELERATOR.format(device))
    backend = BACKENDS[start["backend"]]
    if backend.host_variable and device != "cpu":
        lines.append(_SHARING.format_map(vars(backend)))
    parts.append("\n".join(lines))
    if NO_DEBUGGER.items() <= start["env"].items():
        parts.append(_NO_DEBUGGER)
    parts += _files(report)
    parts += [_FOR_GPUS] * _imitates(report)
    parts += [evidence.prepare(report)]
    options = f"timeout=timedelta(seconds={patience(report)})"
    if backend.queued:
        options += ", device_id=device"
    name = "_backend" if _imitates(report) else repr(start["backend"])
    lines = [f"import {module}" for module in start.get("preload", ())]
    lines += [
        '_store_barrier("start")',
        f"dist.init_process_group({name}, {options})",
    ]
    seed = f"{start['seed']} + rank"
    lines += [f"random.seed({seed})", f"torch.manual_seed({seed})"]
    if any("numpy" in text for text in [body, *(text for _, text in report.modules)]):
        lines += ["import numpy", f"numpy.random.seed(({seed}) % 2**32)"]
    return [*parts, _BARRIER, "\n".join(lines)]


def _imitates(report: Report) -> bool:
    scripts = (cell.script for cell in report.cells[: report.subject + 1] if cell.script)
    return report.start["device"] == "cpu" and any(each.needs_gpu for each in scripts)


def _files(report: Report) -> list[str]:
    if not _has_folder(report):
        return []
    files = "".join(
        f"    {name!r}: {source.literal(data) if isinstance(data, str) else repr(data)},\n"
        for name, data in [*report.modules, *report.data]
    )
    lines = [_MODULES, *[_LINK.format(report.beside)] * bool(report.beside)]
    lines += ["os.chdir(_folder)"] * report.inside
    lines += [f"sys.path[:0] = map(os.path.abspath, {report.roots!r})"] * bool(report.roots)
    return [f"_FILES = {{\n{files}}}", "\n".join(lines)]


def _has_folder(report: Report) -> bool:
    return bool(report.modules or report.inside)


def _plain(cell: Entry, number: int, notes: list[str], *, folder: bool) -> str:
    if cell.script:
        lines = [_ADOPT, f"sys.argv = {[cell.name, *cell.script.argv[1:]]}"]
        lines += [f"__file__ = os.path.join(_folder, {cell.name!r})"] * folder
        if package := cell.script.module.rpartition(".")[0]:
            lines += [f"__package__ = {package!r}", "__import__(__package__)"]
        elif folder and "/" in cell.name:
            lines.append("sys.path.insert(0, os.path.dirname(__file__))")
        if not cell.script.call:
            return "\n".join([*lines, cell.code.rstrip(), _RESTORE])
        lines += ['__name__ = "__mp_main__"  # As in a spawned worker.', cell.code.rstrip()]
        lines += ["rank, world_size = RANK, dist.get_world_size()", cell.script.call]
        return "\n".join([*lines, '__name__ = "__main__"', _RESTORE])
    code, lost = source.plain(cell.code)
    notes += [
        f"The script leaves out `{line}` of cell {number}: it needs IPython." for line in lost
    ]
    tree = source.parse(code)
    if cell.echoes and tree and tree.body and isinstance(last := tree.body[-1], ast.Expr):
        text = ast.get_source_segment(code, last) or ""
        before, _, after = code.rpartition(text)
        if not text.startswith(("print(", "display(")) and "#" not in before.rpartition("\n")[2]:
            code = f"{before}print({text}){after}"
    return code


def _survive(cell: Entry, code: str, number: int, notes: list[str]) -> str:
    """An earlier cell that failed, as far as it got. Plain torch cannot free a stuck rank."""
    if not cell.fatal:
        handler = f'except BaseException as error:\n    print("Cell {number} raised", repr(error))'
        return f"try:\n{_body(code)}\n{handler}"
    assert cell.failure
    code = "" if cell.script else source.head(code, cell.marked)
    what = "from the failed statement onwards" if code else "altogether"
    notes.append(
        f"The script leaves out cell {number} {what}: it failed earlier ({cell.failure.kind})."
    )
    return f"{code}\n# The rest of this cell is left out. It failed: {cell.failure.kind}."


def _body(code: str) -> str:
    code = _FUTURE.sub("", code).rstrip()
    tree = source.parse(code)
    return source.indent(code if tree and tree.body else f"{code}\npass")
