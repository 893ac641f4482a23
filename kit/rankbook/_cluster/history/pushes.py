"""Writes a pushed value as the Python source that builds it on a rank."""

import ast
import enum
import functools
import inspect
import math
import sys
from collections import Counter
from pathlib import Path
from types import ModuleType
from typing import Any

from rankbook._cluster.history.definitions import definition
from rankbook._core import source
from rankbook._core.protocol import RANK_NAMES
from rankbook._core.text import tensor_label
from rankbook._rank.compat import STATE_VERSIONS

# Numbers and other items in one push. Text counts one item for ten characters.
MAX_ITEMS = 20_000
_REVIVE = """def _revive(cls, state):
    new = cls.__new__(cls)
    if isinstance(new, torch.nn.Module):
        torch.nn.Module.__init__(new)
    vars(new).update(state)
    return new"""


def assignment(name: str, value: Any, *, room: bool = True) -> tuple[str, str]:
    """A cell that does what `lab[name] = value` did, and a sentence on what it lacks, if any."""
    heading = f'# Pushed from the notebook: lab["{name}"] = ...'
    try:
        if not room:
            raise LookupError("earlier pushes have used up the room in a report")
        # The first pass finds the objects that are referred to more than once.
        trial = _Writer(Counter())
        trial.bind(name, value)
        writer = _Writer(trial.seen)
        writer.bind(name, value)
    # The push itself has succeeded, whatever the value's own methods raise here.
    except Exception as error:
        why = error if isinstance(error, LookupError) else "it cannot be written as source"
        missing = f"`{name}` was pushed, but is not included: {why}. Make it in a %%px cell."
        return f"{heading}\n# Its value is not in this report.", missing
    code = "\n".join(writer.statements)
    if {*writer.bound} - {name} or writer.shared:
        # What a pushed function reads in the notebook never became a variable of the ranks.
        code = f"def _pushed():\n{source.indent(code)}\n    return {name}\n{name} = _pushed()"
    lines, missing = [heading, *(f"import {module}" for module in sorted(writer.imports))], ""
    if writer.zeroed:
        what = f"Zeros replace {', '.join(writer.zeroed[:3])}"
        if len(writer.zeroed) > 3:
            what += " and more"
        lines.append(f"# {what}.")
        missing = f"`{name}` is too large to include (over {MAX_ITEMS:,} numbers). {what}."
    return "\n".join([*lines, code]), missing


class _Writer:
    def __init__(self, counts: Counter[int]) -> None:
        # By id: how often the first pass met each object, and how often this one has.
        self.counts, self.seen = counts, Counter[int]()
        self.statements: list[str] = []
        self.imports: set[str] = set()
        self.bound: dict[str, Any] = {}
        self.shared: dict[int, str] = {}
        self.zeroed: list[str] = []
        self.left = MAX_ITEMS
        # An object that was freed would pass its id on.
        self.alive: list[Any] = []

    def bind(self, name: str, value: Any) -> None:
        if isinstance(value, ModuleType) and value.__name__ == name:
            self.imports.add(name)
        elif name not in self.bound:
            if getattr(value, "__name__", None) != name:
                self.bound[name] = value
            if (text := self.write(value)) != name:
                self.bound[name] = value
                self.statements.append(f"{name} = {text}")

    def write(self, value: Any) -> str:
        self.left -= 1 + (len(value) // 10 if isinstance(value, str | bytes) else 0)
        if self.left < -MAX_ITEMS // 10:
            raise LookupError(f"it is too large (over {MAX_ITEMS:,} items)")
        if value is None or type(value) in (bool, int, str, bytes, range, slice):
            return repr(value)
        if type(value) is float:
            return repr(value) if math.isfinite(value) else f"float('{value}')"
        if isinstance(value, type | ModuleType) or inspect.isroutine(inspect.unwrap(value)):
            return self.named(value)
        self.alive.append(value)
        self.seen[id(value)] += 1
        if self.counts[id(value)] < 2 or isinstance(value, tuple):
            first = self.seen[id(value)] == 1 or isinstance(value, tuple)
            return self.build(value) if first else ""
        if id(value) not in self.shared:
            text = self.build(value)
            self.shared[id(value)] = f"_shared{len(self.shared) + 1}"
            self.statements.append(f"{self.shared[id(value)]} = {text}")
        return self.shared[id(value)]

    def items(self, values: Any) -> str:
        return ", ".join(map(self.write, values))

    def build(self, value: Any) -> str:
        kind, torch = type(value), sys.modules.get("torch")
        if kind is list:
            return f"[{self.items(value)}]"
        if kind is tuple:
            return f"({self.items(value)}{',' * (len(value) == 1)})"
        if kind is dict:
            return f"{{{', '.join(f'{self.write(k)}: {self.write(v)}' for k, v in value.items())}}}"
        if isinstance(value, enum.Enum) or hasattr(kind, "__members__"):
            return f"{self.named(kind)}.{value.name}"
        if kind.__module__ == "numpy" and hasattr(value, "dtype"):
            return self.array(value)
        if torch and isinstance(value, torch.Tensor):
            return self.tensor(torch, value)
        if torch and isinstance(value, torch.dtype):
            return str(value)
        return self.instance(value)

    def instance(self, value: Any) -> str:
        """Spells out the recipe that `copy` and `pickle` would follow."""
        kind = type(value)
        if isinstance(value, functools.partial):
            arguments = self.items([value.func, *value.args])
            return f"{self.named(kind)}({arguments}, **{self.write(value.keywords)})"
        if isinstance(value, Path):
            # Whole, so that the scrubber can tell a home path.
            return f"{self.named(Path)}({str(value)!r})"
        recipe: list[Any] = [*value.__reduce_ex__(2), None, None, None]
        make, arguments, state, items, pairs = recipe[:5]
        if make.__name__ == "__newobj__" and len(arguments) == 1 and not (items or pairs):
            torch = sys.modules.get("torch")
            usual = vars(torch.nn.Module()) if torch and isinstance(value, torch.nn.Module) else {}
            if usual or not (hasattr(kind, "__setstate__") or isinstance(state, tuple)):
                state = {k: v for k, v in (state or {}).items() if k not in usual or v != usual[k]}
                if "_revive" not in self.bound:
                    self.bound["_revive"] = None
                    self.statements.append(_REVIVE)
                return f"_revive({self.named(kind)}, {self.write(state)})"
        if items or (state and state != {STATE_VERSIONS: getattr(value, STATE_VERSIONS, None)}):
            raise LookupError(f"a {kind.__name__} cannot be written as source")
        if make.__name__ == "__newobj__":
            make, *arguments = arguments
        return f"{self.named(make)}({self.items([*arguments, *([dict(pairs)] if pairs else [])])})"

    def named(self, value: Any) -> str:
        """By its import path if it has one, as when it was pushed, and else by its source."""
        if isinstance(value, ModuleType):
            self.imports |= {value.__name__} - {"torch", "torch.nn"}
            return value.__name__
        if inspect.ismethod(value):
            return f"{self.write(value.__self__)}.{value.__name__}"
        module, name = value.__module__ or "builtins", value.__name__
        for path in (value.__qualname__, name) if module != "__main__" else ():
            for owner in (module.split(".")[0], ".".join(module.split(".")[:2]), module):
                if _follow(sys.modules.get(owner), path) is value:
                    prefix = "" if owner == "builtins" else f"{self.named(sys.modules[owner])}."
                    return f"{prefix}{path}"
        return self.define(value)

    def define(self, value: Any) -> str:
        name: str = value.__name__
        if self.bound.get(name) is value:
            return name
        if name in self.bound:
            raise LookupError(f"it needs two things that are both called {name}")
        if name != "<lambda>":
            self.bound[name] = value
        text, outer = definition(value)
        for key, used in outer.items():
            if key not in RANK_NAMES:
                if self.bound.get(key, used) is not used:
                    raise LookupError(f"it needs two things that are both called {key}")
                self.bind(key, used)
        if isinstance(ast.parse(text).body[0], ast.Expr):
            return f"({text})"
        self.statements.append(text)
        return name

    def fits(self, dtype: str, shape: tuple[int, ...]) -> bool:
        if math.prod(shape) > self.left + 1:
            self.zeroed.append(tensor_label(dtype, shape))
            return False
        return bool(math.prod(shape))

    def array(self, value: Any) -> str:
        self.imports.add("numpy")
        dtype = f"dtype={str(value.dtype)!r}"
        if not self.fits(str(value.dtype), value.shape):
            return f"numpy.zeros({value.shape}, {dtype})"
        text = f"numpy.array([{self.items(value.ravel().tolist())}], {dtype})"
        if value.ndim == 0:
            return f"{text}[0]"
        return text if value.ndim == 1 else f"{text}.reshape({value.shape})"

    def tensor(self, torch: Any, value: Any) -> str:
        if value.layout != torch.strided or value.is_quantized or value.is_meta:
            raise LookupError("it holds a tensor that is sparse, quantized or without data")
        shape, options = tuple(value.shape), f"dtype={value.dtype}, device=device"
        text = f"torch.zeros({shape}, {options})"
        if self.fits(str(value.dtype).removeprefix("torch."), shape):
            flat = value.detach().cpu().flatten()
            numbers = flat.tolist()
            if value.dtype == torch.float32:
                # NumPy prints the fewest digits that give the same float32 back.
                short = [float(str(number)) for number in flat.numpy()]
                numbers = short if torch.tensor(short).float().equal(flat) else numbers
            text = f"torch.tensor([{self.items(numbers)}], {options})"
            if len(shape) != 1:
                text += f".reshape({shape})"
        if isinstance(value, torch.nn.Parameter):
            frozen = "" if value.requires_grad else ", requires_grad=False"
            text = f"torch.nn.Parameter({text}{frozen})"
        elif value.requires_grad:
            text += ".requires_grad_()"
        if value.is_leaf and value.grad is not None:
            return (
                f"(lambda t, grad: setattr(t, 'grad', grad) or t)({text}, {self.write(value.grad)})"
            )
        return text


def _follow(owner: Any, path: str) -> Any:
    return functools.reduce(lambda found, name: getattr(found, name, None), path.split("."), owner)
