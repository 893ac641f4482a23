"""Reading a shape-only tensor gives an unknown number, which can be printed but not tested."""

import ast
import functools
import importlib.machinery
import math
import re
import sys
from collections import deque
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any, NoReturn

import numpy as np
import torch

from rankbook._core.text import tensor_label
from rankbook._rank import stacks
from rankbook._rank.compat.patches import patch
from rankbook._rank.compat.shape_only import ShapeOnlyMode, is_known
from rankbook._rank.snapshots import dtype_name

CONDITION, SIZE = "a condition", "a number that is used as a size or an index"
_CONVERT = "__plan_convert__"
_MOST_LISTED = 1 << 20
# These packages hand a number to an operator, or format it.
_ONLY_PASS_ON = ("torch", "rankbook", "logging")
_load_code = importlib.machinery.SourceFileLoader.get_code
# Functions from numbers to a number, which would turn an unknown one into a plain NaN.
_NUMERIC = re.compile(
    r"float|int|min|max|math\.\w+"
    r"|(numpy|statistics)\.(f?mean|median|std|stdev|sum|exp|log|sqrt|isnan|isinf|isfinite)"
)


class UnknownValue(float):
    """Arithmetic keeps it unknown. Native code sees NaN."""

    stop: Callable[[str], NoReturn]

    def __repr__(self) -> str:
        return "?"

    def __format__(self, spec: str) -> str:
        return "?"

    def __bool__(self) -> bool:
        return UnknownValue.stop(CONDITION)

    def __index__(self) -> int:
        return UnknownValue.stop(SIZE)

    __int__ = __index__
    __hash__ = float.__hash__


UNKNOWN = UnknownValue("nan")


def _unknown(_: UnknownValue, other: object = 0) -> Any:
    return UNKNOWN if isinstance(other, int | float | np.number) else NotImplemented


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow"):
    setattr(UnknownValue, f"__{_name}__", _unknown)
    setattr(UnknownValue, f"__r{_name}__", _unknown)
for _name in ("lt", "le", "gt", "ge", "eq", "ne", "neg", "pos", "abs", "round", "floor", "ceil"):
    setattr(UnknownValue, f"__{_name}__", _unknown)


def package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", "")).partition(".")[0]


def was_refused(error: BaseException) -> bool:
    """Native code that wants an integer names the type that it got, or shows its arguments."""
    return bool(re.search(rf"{UnknownValue.__name__}|Invoked with: .*[\[ ]\?[,\]]", str(error)))


def install(mode: ShapeOnlyMode, read_as_nan: Callable[[], None]) -> None:
    """`read_as_nan` is called where an unknown number becomes a plain float all the same."""
    UnknownValue.stop = stop = mode.stop
    item, one_hot = torch.Tensor.item, torch.nn.functional.one_hot

    def read(tensor: torch.Tensor) -> Any:
        """A DTensor may make a call to get its number."""
        mode.lenient = True
        try:
            value = item(tensor)
        finally:
            mode.lenient = False
        return value if is_known(tensor) else UNKNOWN

    def truth(_: torch.Tensor) -> bool:
        # trunc_normal_ draws again for as long as any value is out of range.
        return False if sys._getframe(2).f_globals is vars(torch.nn.init) else stop(CONDITION)

    def listed(tensor: torch.Tensor) -> Any:
        if tensor.numel() > _MOST_LISTED:
            stop("tolist()")
        return functools.reduce(lambda row, n: [row] * n, reversed(tensor.shape), UNKNOWN)  # type: ignore[arg-type,return-value]

    def array(tensor: torch.Tensor) -> Any:
        return np.array(listed(tensor), object) if tensor.numel() == 1 else stop("numpy()")

    def encoded(tensor: torch.Tensor, num_classes: int = -1) -> torch.Tensor:
        """torch's own checks the range of the values."""
        if num_classes < 0 or is_known(tensor):
            return one_hot(tensor, num_classes)
        return tensor.unsqueeze(-1).expand(*tensor.shape, num_classes).contiguous()

    def plain_float(value: Any) -> float:
        if isinstance(value, torch.Tensor) and type(number := value.item()) is not UnknownValue:
            return float(number)
        if package(sys._getframe(1)) not in _ONLY_PASS_ON:
            read_as_nan()
        return math.nan

    UnknownValue.__float__ = plain_float  # type: ignore[method-assign]
    patch("torch.Tensor", "__float__", plain_float)
    patch("builtins", _CONVERT, convert)
    patch("importlib.machinery.SourceFileLoader", "get_code", _get_code)
    patch("torch.Tensor", "item", read)
    patch("torch.nn.functional", "one_hot", encoded)
    _when_shape_only("__bool__", truth)
    _when_shape_only("__int__", lambda _: stop(SIZE))
    _when_shape_only("tolist", listed)
    _when_shape_only("numpy", array)
    _when_shape_only("__repr__", lambda t: f"tensor(?, {tensor_label(dtype_name(t), t.shape)})")
    for name in ("isnan", "isinf", "isfinite"):
        patch("math", name, _keeping_unknown(getattr(math, name)))


def _when_shape_only(name: str, instead: Callable[[torch.Tensor], Any]) -> None:
    plain = getattr(torch.Tensor, name)

    def method(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        return plain(tensor, *args, **kwargs) if is_known(tensor) else instead(tensor)

    patch("torch.Tensor", name, method)


def _keeping_unknown(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return functools.partial(convert, function)


def convert(function: Callable[..., Any], /, *given: Any, **options: Any) -> Any:
    """Call `function`, unless a number that it is given is unknown."""
    picks = function in (min, max)
    values = given[0] if len(given) == 1 and type(given[0]) in (list, tuple, deque) else given
    for value in values:
        if type(value) is UnknownValue:
            return value
        if isinstance(value, torch.Tensor) and value.numel() == 1 and not is_known(value):
            return value if picks else value.item()
    return function(*given, **options)


def _get_code(loader: Any, name: str) -> CodeType | None:
    """The user's modules are compiled as the cell is, and so never from cached bytecode."""
    if stacks.owner(file := loader.get_filename(name)) != "user":
        return _load_code(loader, name)
    return compile_source(loader.get_data(file), file)


def compile_source(source: str | bytes, file: str) -> CodeType:
    """Sends the calls of numeric functions through `convert`.

    `float(loss)` can only return a plain float, with which a condition would go on. `min` and `max`
    would stop at their comparison, although their result is often only printed.
    """
    tree = ast.parse(source, file)
    meanings = {node.name: "" for node in tree.body if isinstance(node, ast.FunctionDef)}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            package = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            meanings |= {each.asname or each.name: package + each.name for each in node.names}
    for node in ast.walk(tree):
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Name | ast.Attribute):
            head, dot, rest = ast.unparse(node.func).partition(".")
            if _NUMERIC.fullmatch(meanings.get(head, head) + dot + rest):
                node.args.insert(0, node.func)
                node.func = ast.copy_location(ast.Name(_CONVERT, ast.Load()), node.func)
    return compile(tree, file, "exec", dont_inherit=True)
