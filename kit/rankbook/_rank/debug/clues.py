"""Reads from a model's state what caused one of torch's errors. It runs no module."""

import ast
import contextlib
import math
import re
import sys
import traceback
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel

from rankbook._core.protocol import Clue
from rankbook._core.text import listed, tensor_label
from rankbook._diagnose.hints import UNFINISHED
from rankbook._diagnose.paths import program
from rankbook._rank import stacks
from rankbook._rank.compat import functions, tensors
from rankbook._rank.compat.models import fsdp2, pipelines
from rankbook._rank.debug import pure
from rankbook._rank.watch import modules

_NOT_GATHERED = r"mixed torch.Tensor and DTensor|not allocated yet|storage of size 0"
_REFERENCES = ast.Name, ast.Attribute, ast.Subscript
_SHAPES = (
    r"shape|size of tensor|[Ss]izes? (of|must|mismatch)|reduction dim|split_with_sizes|"
    r"Expected size|unflatten|[Ss]harding propagation|broadcast|to have \d+ channels"
)


class _Names(pure.Evaluator):
    def __init__(self, frame: FrameType) -> None:
        super().__init__(pure.Limits(2.0, reads_tensors=False))
        self.names = {**frame.f_globals, **frame.f_locals}

    def name(self, name: str) -> Any:
        return pure.look_up(self.names, name)


class _Failure:
    """The frames that an exception has passed, and the models that they can see."""

    def __init__(self, error: BaseException, text: str) -> None:
        self.text = text
        self.entries = list(traceback.walk_tb(error.__traceback__))
        selves: list[tuple[FrameType, Any]] = [
            (frame, frame.f_locals.get("self"))
            for frame, _ in self.entries
            # A cell may have a variable of that name.
            if frame.f_code.co_name != program.MODULE
        ]
        self.selves = [own for _, own in selves]
        # Outermost first.
        self.running = [(frame, own) for frame, own in selves if modules.nameable(own)]
        variables = {
            value: name
            for frame, _ in reversed(self.entries)
            if stacks.owner(frame.f_code.co_filename) == "user"
            for name, value in [*frame.f_globals.items(), *frame.f_locals.items()][::-1]
            if modules.nameable(value) and name != "self"
        }
        roots = {own: type(own).__name__ for _, own in self.running} | variables
        self.names: dict[Module, str] = {}
        for root in sorted(roots, key=lambda root: len([*root.modules()])):
            for path, module in modules.named(root):
                self.names[module] = re.sub(
                    r"\.(\d+)\b", r"[\1]", f"{roots[root]}.{path}".rstrip(".")
                )

    def owner(self, module: Module) -> Module | None:
        """The innermost FSDP2 module that contains one."""
        around = [m for m in self.names if fsdp2.is_sharded(m) and module in {*m.modules()}]
        return min(around, key=lambda each: len([*each.modules()]), default=None)

    def mentioned(self) -> Iterator[tuple[str, Any]]:
        """The variables and attributes in the statement that failed, with their values."""
        own = (stacks.owner(frame.f_code.co_filename) == "user" for frame, _ in self.entries)
        methods = [frame for frame, _ in self.running if not _is_torchs(frame)]
        frame, line = [
            entry
            for entry, user in zip(self.entries, own, strict=True)
            if user or entry[0] in methods
        ][-1]
        nodes = program.own_nodes(program.read(frame.f_code.co_filename).body_at(line))
        statements = [n for n in nodes if isinstance(n, ast.stmt) and program.spans(n, line)]
        names = _Names(frame)
        for node in ast.walk(statements[-1]) if statements else ():
            if isinstance(node, _REFERENCES) and isinstance(node.ctx, ast.Load):
                with contextlib.suppress(pure.UnknownError):
                    yield ast.unparse(node), names.value(node)


def _is_torchs(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith(("torch.", "rankbook."))


def find(error: BaseException, text: str) -> Clue | None:
    for pattern, reader in _READERS:
        if re.search(pattern, text):
            with contextlib.suppress(Exception), tensors.plain_functions():
                if clue := reader(_Failure(error, text)):
                    return clue
    return None


def _not_gathered(failure: _Failure) -> Clue | None:
    """A parameter was used while the FSDP2 module that manages it was sharded."""
    parts = [own for _, own in failure.running[-1:] if [*own.parameters(recurse=False)]]
    used = {id(value) for _, value in failure.mentioned()}
    parts += [m for m in failure.names if used & {*map(id, m.parameters(recurse=False))}]
    for part in parts:
        if (owner := failure.owner(part)) is None or not fsdp2.holds_shards(owner):
            continue
        entered = [frame.f_code.co_name for frame, own in failure.running if own is owner]
        facts = {"model": failure.names[owner], "part": failure.names[part]}
        if not failure.running and (name := _plain_copy(failure, part)):
            return Clue("copy", facts | {"name": name})
        if not entered or functions.MODULE_CALL in entered:
            return Clue("outside", facts)
        public = [name for name in entered if hasattr(type(owner), name)]
        method = (public or entered)[0]
        return Clue("forward" if method == "forward" else "method", facts | {"method": method})
    return None


def _plain_copy(failure: _Failure, part: Module) -> str:
    """A tensor of a parameter's full shape that meets it element by element, as an average does."""
    shapes = {each.shape for each in part.parameters(recurse=False)}
    plain = (torch.Tensor, torch.nn.Parameter)
    found = (name for name, v in failure.mentioned() if type(v) in plain and v.shape in shapes)
    return next(found, "") if re.search(r"aten\.(add|sub|lerp|copy)_?\.", failure.text) else ""


class _Sharding(NamedTuple):
    dim: int
    parts: int
    along: str


def _sharding(value: Any) -> _Sharding | None:
    """How a DTensor is split along its mesh's last dimension, which is tensor parallelism's."""
    kind = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ())
    if not isinstance(value, kind) or not value.placements[-1].is_shard():
        return None
    mesh = value.device_mesh
    along = f" along {mesh.mesh_dim_names[-1]}" if mesh.mesh_dim_names else ""
    return _Sharding(value.placements[-1].dim, mesh.size(mesh.ndim - 1), along)


def _split_layers(failure: _Failure, root: Module) -> Iterator[tuple[Module, int, dict[str, str]]]:
    """Each linear layer that is split, with the dimension of its weight, and the facts."""
    for layer in root.modules():
        if isinstance(layer, torch.nn.Linear) and (found := _sharding(layer.weight)):
            owner = failure.owner(layer)
            if owner is None or not fsdp2.holds_shards(owner):
                whole = layer.weight.shape[found.dim]
                sizes = {"whole": whole, "local": math.ceil(whole / found.parts)}
                facts = {"module": failure.names[layer], **found._asdict(), **sizes}
                yield layer, found.dim, {key: str(value) for key, value in facts.items()}


def _tensor_parallel(failure: _Failure) -> Clue | None:
    headline = failure.text.partition("\n")[0]
    numbers = {*re.findall(r"\d+", headline)}
    mentioned = dict(failure.mentioned())
    last = {str(v.shape[-1]) for v in mentioned.values() if isinstance(v, torch.Tensor) and v.ndim}
    called = [*dict.fromkeys(own for _, own in failure.running)]
    for layer, dim, facts in _split_layers(failure, called[-1]) if called else ():
        given = str(int(facts["whole"]) * int(facts["parts"]))
        if layer is called[-1] and dim == 1 and given in numbers:
            return Clue("rows", facts)
    for name, value in mentioned.items():
        if (found := _sharding(value)) and not isinstance(value, torch.nn.Parameter):
            facts = {key: str(each) for key, each in found._asdict().items()}
            facts |= {
                "whole": str([*value.shape]),
                "local": str([*tensors.local_part(value).shape]),
            }
            where = failure.names[called[-1]] if called else "this code"
            return Clue("shard", facts | {"name": name, "module": where})
    for module in called[:-4:-1]:
        columns = [(layer, f) for layer, dim, f in _split_layers(failure, module) if dim == 0]
        # The layer that the line calls, or else the one that its variables are named after.
        columns.sort(key=lambda pair: not _is_named(pair[0], pair[1]["module"], mentioned))
        for layer, facts in columns:
            parts, sizes = int(facts["parts"]), [*map(int, numbers - {"0", "1"})]
            if _reshapes_whole(headline, parts):
                return Clue("reshaped", facts)
            halved = any(size * parts in sizes for size in sizes)
            if halved and (heads := _all_heads(failure, module, int(facts["whole"]))):
                return Clue("heads", facts | heads)
            if {facts["local"], facts["whole"]} <= numbers:
                return Clue("whole expected" if module is not called[-1] else "columns", facts)
            named = any(layer is value for value in mentioned.values())
            if named or facts["local"] in last or (halved and module is called[-1]):
                return Clue("columns", facts)
    return None


def _all_heads(failure: _Failure, module: Module, whole: int) -> dict[str, str]:
    """An attribute that counts the heads of all ranks, if a local tensor has that many."""
    frames = [frame for frame, own in failure.running if own is module]
    values = [value for frame in frames for value in frame.f_locals.values()]
    plain = [value.shape for value in values if type(value) is torch.Tensor and value.ndim > 3]
    for name, count in vars(module).items():
        counts = "head" in name and not re.search("dim|size", name) and type(count) is int
        # With the right count, a head's size stays that of the whole model.
        sizes = {whole // count} if counts and count and not whole % count else set()
        known = [
            size
            for key, size in vars(module).items()
            if re.search("head_?(dim|size)|d_(k|head)", key)
        ]
        if sizes.intersection(known) and any(count in shape[1:3] for shape in plain):
            return {"name": name, "heads": str(count)}
    return {}


def _is_named(layer: Module, name: str, mentioned: dict[str, Any]) -> bool:
    own = name.rpartition(".")[2].partition("_")[0].removeprefix("w")
    return any(
        value is layer or word.lstrip("x").startswith(own) for word, value in mentioned.items()
    )


def _reshapes_whole(text: str, parts: int) -> bool:
    """Whether a view asks for as many elements as all ranks together have."""
    found = re.search(r"shape '\[([\d, ]+)\]' is invalid for input of size (\d+)", text)
    return bool(found and math.prod(map(int, found[1].split(","))) == parts * int(found[2]))


def _stage(failure: _Failure) -> Clue | None:
    stages = [own for own in failure.selves if pipelines.is_stage(own)]
    if not stages or not (index := stages[-1].stage_index):
        return None
    frames = [frame for frame, own in failure.running if own is stages[-1].submod]
    given = [each for each in frames[0].f_locals["args"] if isinstance(each, torch.Tensor)]
    # An error about other sizes than those that the stage was sent is the stage's own.
    if not any(re.search(rf"(?<!\d){t.shape[-1]}(?!\d)", failure.text) for t in given if t.ndim):
        return None
    inputs = [tensor_label(str(each.dtype).removeprefix("torch."), each.shape) for each in given]
    facts = {"stage": str(index), "before": str(index - 1), "inputs": listed(inputs, 3)}
    return Clue("stage", facts | {"module": failure.names[stages[-1].submod]})


def _unused(failure: _Failure) -> Clue | None:
    """torch gives the parameters' numbers, among those that need a gradient."""
    found = re.search(r"did not receive grad for rank \d+:((?: \d+)+)", failure.text)
    model = [own for _, own in failure.running if isinstance(own, DistributedDataParallel)][-1]
    names = [
        f"`{name}`"
        for name, parameter in model.module.named_parameters()
        if parameter.requires_grad and name not in model.parameters_to_ignore
    ]
    idle = [names[int(number)] for number in found[1].split()] if found else []
    # A module none of whose parameters got one stands for them all.
    for path, _ in model.module.named_modules():
        inside = [name for name in names if name.startswith(f"`{path}.")]
        if len(inside) > 2 and {*inside} <= {*idle}:
            idle = [*dict.fromkeys(f"`{path}`" if name in inside else name for name in idle)]
    return Clue("unused", {"names": listed(idle, 4)}) if idle else None


_READERS: tuple[tuple[str, Callable[[_Failure], Clue | None]], ...] = (
    (_NOT_GATHERED, _not_gathered),
    (UNFINISHED, _unused),
    (f"^RuntimeError.*({_SHAPES})", _tensor_parallel),
    (f"^RuntimeError.*({_SHAPES})", _stage),
)
