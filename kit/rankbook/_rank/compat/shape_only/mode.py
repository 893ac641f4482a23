"""The dispatch mode that works out shapes, and computes only what is small and has values."""

import sys
from functools import cache
from typing import Any, NamedTuple, NoReturn, Protocol

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from rankbook._rank import stacks
from rankbook._rank.compat.shape_only import kernels, placeholders, work
from rankbook._rank.compat.shape_only.storage import (
    FLOATS,
    INTEGERS,
    SHUFFLE,
    Shape,
    allocate,
    forget,
    guess,
    is_guessed,
    is_known,
    leaves,
    mapped,
    shape_of,
    storages,
)

_aten, _Key, _META = torch.ops.aten, torch._C.DispatchKey, torch.device("meta")
_CPU_KERNEL = torch._C.DispatchKeySet(_Key.CPU)
# Their one number keeps the storage of the losses that it is the mean of.
_REDUCED_IN_PLACE = {_aten.mse_loss.default, _aten.smooth_l1_loss.default}
_NO_DATA = {"_unsafe_view", "set_", "is_pinned", "is_same_size", "is_set_to", "record_stream"}


class Traits(NamedTuple):
    name: str
    # It reads and writes no values.
    harmless: bool
    composite: bool
    # The arguments that it writes: position and name.
    writes: tuple[tuple[int, str], ...]
    random: bool
    # Only the shape of its input matters.
    like: bool
    # Its result's shape, or the result itself, may depend on values.
    reads: bool
    # A float among its arguments cannot change a shape.
    plain_floats: bool
    # It has FLOPs, or looks tokens up.
    works: bool


class SameTensor(NamedTuple):
    """A result that is one of the arguments, with the shape that it then has."""

    number: int
    shape: Shape


class PlanListener(Protocol):
    def needs_values(self, what: str) -> NoReturn:
        """An operator cannot do with placeholders."""

    def read(self, value: object) -> None:
        """The code gets a number that follows from placeholders."""

    def routed(self) -> None:
        """Sizes follow from a balanced choice that was made in place of the data's."""

    def worked(self, done: work.Work) -> None: ...


def _has_kernel(func: Any, key: Any) -> bool:
    return func.namespace == "aten" and torch._C._dispatch_has_kernel_for_dispatch_key(
        func.name(), key
    )


@cache
def _traits(func: Any) -> Traits:
    name, tags, schema = func.overloadpacket.__name__, func.tags, func._schema
    reshapes = torch.Tag.inplace_view in tags and not name.startswith("resize")
    writes = tuple(
        (number, argument.name)
        for number, argument in enumerate(schema.arguments)
        if argument.alias_info and argument.alias_info.is_write
    )
    return Traits(
        name,
        func.is_view or reshapes or name in _NO_DATA or func.namespace in ("c10d", "profiler"),
        _has_kernel(func, _Key.CompositeImplicitAutograd) and not _has_kernel(func, _Key.CPU),
        writes,
        torch.Tag.nondeterministic_seeded in tags,
        name.endswith("_like") or name.startswith("new_"),
        torch.Tag.dynamic_output_shape in tags or torch.Tag.data_dependent_output in tags,
        torch.Tag.pointwise in tags or name.endswith("_") or name.startswith("_foreach"),
        work.counts(func),
    )


def _key(value: Any, plain_floats: bool) -> Any:
    if isinstance(value, torch.Tensor):
        return value.shape, value.stride(), value.dtype
    if isinstance(value, list | tuple):
        return tuple(_key(item, plain_floats) for item in value)
    if isinstance(value, torch.Generator) or (plain_floats and isinstance(value, float)):
        return type(value)
    return type(value), value


class ShapeOnlyMode(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, listener: PlanListener) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.listener = listener
        self.shapes: dict[object, Any] = {}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if any(hasattr(kind, "__tensor_flatten__") for kind in types):
            return NotImplemented
        # DTensor tries its operators on torch's own fake tensors.
        trial = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE)
        if trial or types or not hasattr(func, "overloadpacket"):
            return func(*args, **kwargs)
        traits = _traits(func)
        with torch._C.DisableTorchFunction():
            if (
                traits.composite
                or "c10d_functional" in func.namespace
                or func.namespace == "_dtensor"
            ):
                # The operators inside come back here.
                with self:
                    if func in kernels.COMPOSITES:
                        return kernels.COMPOSITES[func](*args, **kwargs)
                    if traits.composite:
                        return func._op_dk(_Key.CompositeImplicitAutograd, *args, **kwargs)
                    return func.redispatch(_CPU_KERNEL, *args, **kwargs)
            if traits.harmless:
                return func(*args, **kwargs)
            result = self._run(func, traits, args, kwargs)
            if traits.works and not args[0].is_meta:
                self.listener.worked(work.work_of(func, args, kwargs, result))
            return result

    def _run(self, func: Any, traits: Traits, args: Any, kwargs: dict[str, Any]) -> Any:
        given = _tensors((args, tuple(kwargs.values())))
        device = kwargs.get("device")
        on_meta = device.type == "meta" if device else any(t.is_meta for t in given)
        if on_meta or (given and given[0].is_meta and not traits.like):
            return func(*args, **kwargs)
        if any(tensor.layout != torch.strided for tensor in given) or "sparse" in func.name():
            self.listener.needs_values("a sparse tensor")
        held = [storage for tensor in given for storage in storages(tensor)]
        known = not any(hasattr(storage, "shape_only") for storage in held)
        guessed = any(hasattr(storage, "guessed") for storage in held)
        if traits.name in placeholders.ROUTING and (guessed or (traits.reads and not known)):
            self.listener.routed()
        if func is _aten.index.Tensor:
            args = args[0], [part for index in args[1] for part in self._positions(index)]
            given = _tensors(args)
        elif (
            traits.reads and (result := self._read(func, args, kwargs, known, guessed)) is not None
        ):
            return result
        try:
            shapes = self._shapes(func, traits, args, kwargs)
        except (RuntimeError, NotImplementedError):
            if known:
                return _compute(func, args, kwargs, guessed)
            if traits.reads and func is not _aten.index.Tensor:
                self.listener.needs_values(traits.name)
            raise
        written = [
            tensor
            for number, name in traits.writes
            for tensor in leaves(args[number] if number < len(args) else kwargs.get(name))
            if tensor is not None
        ]
        known &= not any(t.requires_grad or isinstance(t, torch.nn.Parameter) for t in given)
        made = [s.shape if type(s) is SameTensor else s for s in leaves(shapes)]
        made = [s for s in made if type(s) is Shape] + [*map(shape_of, written)]
        if _computes(func, traits, known, guessed, made):
            for tensor in written if guessed else ():
                guess(tensor)
            return _compute(func, args, kwargs, guessed and not traits.like)
        return _made_up(func, args, kwargs, shapes, given, written)

    def _read(self, func: Any, args: Any, kwargs: Any, known: bool, guessed: bool) -> Any:
        result = func(*args, **kwargs) if known else placeholders.read(func, args, kwargs)
        if (guessed or not known) and isinstance(result, int | float | complex):
            # trunc_normal_ draws again for as long as any value is out of range.
            if any(
                frame.f_globals is vars(torch.nn.init) for frame in stacks.walk(sys._getframe())
            ):
                return False if isinstance(result, bool) else result
            self.listener.read(result)
        return _guessed(result) if guessed else result

    def _positions(self, index: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        """A mask, as the indices that it stands for."""
        if index is None or index.dtype != torch.bool or not index.dim():
            return (index,)
        if not is_known(index) or is_guessed(index):
            self.listener.routed()
        return placeholders.positions(index).unbind(1)

    def _shapes(self, func: Any, traits: Traits, args: Any, kwargs: dict[str, Any]) -> Any:
        """The layers of a model repeat, and many of torch's meta kernels are slow Python."""
        arguments = _key((args, tuple(kwargs.items())), traits.plain_floats)
        if (key := (func, arguments, torch.get_default_dtype())) not in self.shapes:
            self.shapes[key] = _on_meta(func, args, kwargs)
        return self.shapes[key]


def _made_up(
    func: Any,
    args: Any,
    kwargs: Any,
    shapes: Any,
    given: list[torch.Tensor],
    written: list[torch.Tensor],
) -> Any:
    """The result of an operator that is not computed."""
    if func in _REDUCED_IN_PLACE and shapes.size == ():
        return allocate(shapes._replace(size=(args[0].numel(),), stride=(1,))).resize_(())
    result = mapped(lambda shape: _result(shape, given), shapes)
    single = isinstance(result, torch.Tensor)
    value = placeholders.of_result(func, args, kwargs, given, result) if single else None
    for tensor in [result] if value else written:
        forget(tensor, value)
    return placeholders.with_balanced_choices(func, args, kwargs, result)


def _tensors(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in leaves(tree) if isinstance(leaf, torch.Tensor)]


def _guessed(result: Any) -> Any:
    for tensor in _tensors(result):
        guess(tensor)
    return result


def _compute(func: Any, args: Any, kwargs: dict[str, Any], guessed: bool) -> Any:
    if func is _aten.histc.default and not args[0].is_floating_point():
        # Only a GPU counts integers.
        result = func(args[0].double(), *args[1:]).to(args[0].dtype)
    else:
        result = func(*args, **kwargs)
    # It may stand in for what another rank sends, and a plan must not depend on stale memory.
    if "empty" in func.name() and result.nbytes <= FLOATS:
        result.zero_()
    return _guessed(result) if guessed else result


@cache
def _has_cpu_kernel(func: Any) -> bool:
    return bool(torch._C._dispatch_has_computed_kernel_for_dispatch_key(func.name(), "CPU"))


def _computes(func: Any, traits: Traits, known: bool, guessed: bool, made: list[Shape]) -> bool:
    floats = any(shape.dtype.is_floating_point or shape.dtype.is_complex for shape in made)
    if func.namespace == "aten" and not _has_cpu_kernel(func):
        return False
    # A router's choices may be counted as floats.
    floats_stay = guessed and traits.name == "_to_copy"
    most = (
        FLOATS if floats and not floats_stay else SHUFFLE if "randperm" in func.name() else INTEGERS
    )
    if any(shape.nbytes > most for shape in made):
        return False
    if traits.random and floats:
        # Random floats stand for data and weights. A library draws a single one to make a choice.
        return known and made[0].size == () and not stacks.called_by_user(sys._getframe())
    return known or (traits.like and not floats)


def _on_meta(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if func.name() == "aten::_grouped_mm" and (dtype := args[0].dtype) != torch.bfloat16:
        # The experts of a mixture. The CPU's kernel takes any float, and the meta one only this.
        halves = [tensor.to(_META, torch.bfloat16) for tensor in args[:2]]
        return _on_meta(func, (*halves, *args[2:]), kwargs)._replace(dtype=dtype)
    on_meta: list[torch.Tensor] = []

    def to_meta(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            size, stride, dtype = shape_of(value)
            on_meta.append(torch.empty_strided(size, stride, dtype=dtype, device=_META))
            return on_meta[-1]
        if isinstance(value, torch.Generator):
            return None
        return _META if isinstance(value, torch.device) else value

    def described(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        number = next((n for n, each in enumerate(on_meta) if each is value), None)
        return shape_of(value) if number is None else SameTensor(number, shape_of(value))

    args, kwargs = (
        mapped(to_meta, args),
        {name: mapped(to_meta, value) for name, value in kwargs.items()},
    )
    if any(each.name == "device" and each.kwarg_only for each in func._schema.arguments):
        kwargs["device"] = _META
    return mapped(described, func(*args, **kwargs))


def _result(shape: Any, given: list[torch.Tensor]) -> Any:
    if type(shape) is not SameTensor:
        return allocate(shape) if type(shape) is Shape else shape
    tensor = given[shape.number]
    if tensor.shape != shape.shape.size:
        tensor.set_(allocate(shape.shape).untyped_storage(), 0, *shape.shape[:2])
    return tensor
