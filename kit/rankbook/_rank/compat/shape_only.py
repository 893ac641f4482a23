"""Tensors with a shape and no values, for a plan. Import it only where the probe "plan" holds.

A shape-only tensor is a plain CPU tensor over addresses that nothing ever writes, so the system
gives it no memory. An operator on one only has its shapes worked out, on the meta device. torch's
own fake tensors would not do: DDP's reducer cannot use them, and DTensor, the functional
collectives and transformers take other paths when they see one.

Small tensors that follow from constants alone are really computed, such as a mesh's ranks, a
sampler's indices, positions and an optimizer's count of steps.
"""

import importlib
import math
import mmap
import sys
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, NamedTuple, NoReturn

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from rankbook._rank import stacks
from rankbook._rank.compat import tensors
from rankbook._rank.compat.patches import patch

# The bytes up to which a result is computed: in floating point, in other types, and a shuffle.
FLOATS, INTEGERS, SHUFFLE = 1 << 18, 1 << 24, 1 << 29
# Linux's MAP_NORESERVE, without which it refuses more addresses than the machine has memory.
_FLAGS = mmap.MAP_PRIVATE | (0x4000 if sys.platform == "linux" else 0)
_aten, _Key, _META = torch.ops.aten, torch._C.DispatchKey, torch.device("meta")
_CPU_KERNEL = torch._C.DispatchKeySet(_Key.CPU)
# Their one number keeps the storage of the losses that it is the mean of.
_REDUCED_IN_PLACE = {_aten.mse_loss.default, _aten.smooth_l1_loss.default}
_NO_DATA = {"_unsafe_view", "set_", "is_pinned", "is_same_size", "is_set_to", "record_stream"}


class Traits(NamedTuple):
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


class Shape(NamedTuple):
    size: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        last = sum((n - 1) * step for n, step in zip(self.size, self.stride, strict=True))
        return (last + 1) * self.dtype.itemsize if all(self.size) else 0


class SameTensor(NamedTuple):
    """A result that is one of the arguments, with the shape that it then has."""

    number: int
    shape: Shape


def is_known(tensor: torch.Tensor) -> bool:
    return not any(hasattr(storage, "shape_only") for storage in _storages(tensor))


def forget(tensor: torch.Tensor) -> None:
    """From now on its values, and those of its views, mean nothing."""
    for storage in _storages(tensor):
        storage.shape_only = True


def _storages(tensor: torch.Tensor) -> list[Any]:
    """A storage's Python object, and so its attributes, live as long as it does."""
    with torch._C.DisableTorchFunction():
        return [p.untyped_storage() for p in tensors.plain_parts(tensor) if tensors.has_storage(p)]


def watch_sizes() -> None:
    """FSDP frees and refills a storage by resizing it, which mapped addresses only pretend."""
    resize, nbytes = torch.UntypedStorage.resize_, torch.UntypedStorage.nbytes

    def resized(storage: Any, size: int) -> Any:
        if not hasattr(storage, "pretends") or size > nbytes(storage):
            return resize(storage, size)
        storage.pretends = size
        return storage

    def measured(storage: Any) -> int:
        return int(storage.pretends if hasattr(storage, "pretends") else nbytes(storage))

    for name, method in (("resize_", resized), ("nbytes", measured), ("size", measured)):
        patch("torch.UntypedStorage", name, method)


def use_fake_backend() -> None:
    """For every process group, whichever backend the code names."""
    importlib.import_module("torch.testing._internal.distributed.fake_pg")
    make = torch.distributed.distributed_c10d._new_process_group_helper

    def helper(size: int, rank: int, ranks: Any, _: Any, *args: Any, **kwargs: Any) -> Any:
        kwargs |= {"backend_options": None, "device_id": None}
        return make(size, rank, ranks, torch.distributed.Backend("fake"), *args, **kwargs)

    patch("torch.distributed.distributed_c10d", "_new_process_group_helper", helper)


def _allocate(shape: Shape) -> torch.Tensor:
    if (nbytes := shape.nbytes) <= mmap.PAGESIZE:
        made = torch.empty_strided(shape.size, shape.stride, dtype=shape.dtype, device="cpu")
        storage: Any = made.untyped_storage()
    else:
        addresses = mmap.mmap(-1, nbytes, _FLAGS)
        storage = torch.frombuffer(addresses, dtype=torch.uint8).untyped_storage()
        storage.pretends = nbytes
        made = torch.empty(0, dtype=shape.dtype, device="cpu")
        made.set_(storage, 0, shape.size, shape.stride)
    storage.shape_only = True
    return made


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
        func.is_view or reshapes or name in _NO_DATA or func.namespace in ("c10d", "profiler"),
        _has_kernel(func, _Key.CompositeImplicitAutograd) and not _has_kernel(func, _Key.CPU),
        writes,
        torch.Tag.nondeterministic_seeded in tags,
        name.endswith("_like") or name.startswith("new_"),
        torch.Tag.dynamic_output_shape in tags or torch.Tag.data_dependent_output in tags,
        torch.Tag.pointwise in tags or name.endswith("_") or name.startswith("_foreach"),
    )


def _leaves(tree: Any) -> Iterator[Any]:
    if type(tree) in (list, tuple):
        for item in tree:
            yield from _leaves(item)
    else:
        yield tree


def _map(function: Callable[[Any], Any], tree: Any) -> Any:
    if type(tree) in (list, tuple):
        return type(tree)(_map(function, item) for item in tree)
    return function(tree)


def _shape(tensor: torch.Tensor) -> Shape:
    return Shape(tuple(tensor.shape), tensor.stride(), tensor.dtype)


def _key(value: Any, plain_floats: bool) -> Any:
    if isinstance(value, torch.Tensor):
        return value.shape, value.stride(), value.dtype
    if isinstance(value, list | tuple):
        return tuple(_key(item, plain_floats) for item in value)
    if isinstance(value, torch.Generator) or (plain_floats and isinstance(value, float)):
        return type(value)
    return type(value), value


class ShapeOnlyMode(TorchDispatchMode):
    """`stop` is told the name of an operator that cannot do without values."""

    supports_higher_order_operators = True

    def __init__(self, stop: Callable[[str], NoReturn]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.stop = stop
        self.shapes: dict[object, Any] = {}
        # The caller will not use the number that it reads.
        self.lenient = False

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
            if traits.composite or "c10d_functional" in func.namespace:
                # The operators inside come back here.
                with self:
                    if traits.composite:
                        return func._op_dk(_Key.CompositeImplicitAutograd, *args, **kwargs)
                    return func.redispatch(_CPU_KERNEL, *args, **kwargs)
            if not traits.harmless:
                return self._run(func, traits, args, kwargs)
            # NaN is what an unknown number becomes in torch.tensor([loss.item()]).
            if func is _aten.lift_fresh.default and _holds_nan(args[0]):
                forget(args[0])
            return func(*args, **kwargs)

    def _run(self, func: Any, traits: Traits, args: Any, kwargs: dict[str, Any]) -> Any:
        leaves = [*_leaves((args, tuple(kwargs.values())))]
        given = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        device = kwargs.get("device")
        on_meta = device.type == "meta" if device else any(t.is_meta for t in given)
        if on_meta or (given and given[0].is_meta and not traits.like):
            return func(*args, **kwargs)
        if any(tensor.layout != torch.strided for tensor in given) or "sparse" in func.name():
            self.stop("a sparse tensor")
        known = all(map(is_known, given))
        if known and traits.reads and func is not _aten.index.Tensor:
            return func(*args, **kwargs)
        if func is _aten._local_scalar_dense.default:
            return self._number(args[0])
        if func is _aten.index.Tensor:
            args = args[0], [part for index in args[1] for part in _positions(index)]
            given = [leaf for leaf in _leaves(args) if isinstance(leaf, torch.Tensor)]
        try:
            shapes = self._shapes(func, traits, args, kwargs)
        except (RuntimeError, NotImplementedError):
            if known:
                return func(*args, **kwargs)
            if traits.reads:
                self.stop(func.overloadpacket.__name__.replace("index", "indexing by a mask"))
            raise
        written = [
            tensor
            for number, name in traits.writes
            for tensor in _leaves(args[number] if number < len(args) else kwargs.get(name))
            if tensor is not None
        ]
        known &= not any(t.requires_grad or isinstance(t, torch.nn.Parameter) for t in given)
        known &= not any(isinstance(leaf, float) and math.isnan(leaf) for leaf in leaves)
        made = [s.shape if type(s) is SameTensor else s for s in _leaves(shapes)]
        made = [s for s in made if type(s) is Shape] + [*map(_shape, written)]
        if _computes(func, traits, known, made):
            return func(*args, **kwargs)
        for tensor in written:
            forget(tensor)
        if func in _REDUCED_IN_PLACE and shapes.size == ():
            return _allocate(shapes._replace(size=(args[0].numel(),), stride=(1,))).resize_(())
        return _map(lambda shape: _result(shape, given), shapes)

    def _number(self, tensor: torch.Tensor) -> float:
        """For C++. A float is an operator's factor or limit, but an integer may be a size."""
        if tensor.is_floating_point():
            return math.nan
        return 0 if self.lenient else self.stop("a number that is used as a size or an index")

    def _shapes(self, func: Any, traits: Traits, args: Any, kwargs: dict[str, Any]) -> Any:
        """The layers of a model repeat, and many of torch's meta kernels are slow Python."""
        arguments = _key((args, tuple(kwargs.items())), traits.plain_floats)
        if (key := (func, arguments, torch.get_default_dtype())) not in self.shapes:
            self.shapes[key] = _on_meta(func, args, kwargs)
        return self.shapes[key]


def _holds_nan(tensor: torch.Tensor) -> bool:
    return tensor.is_cpu and tensor.nbytes <= FLOATS and bool(tensor.isnan().any())


def _positions(index: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
    """A mask that is known, as the indices that it stands for."""
    if index is not None and index.dtype == torch.bool and index.dim() and is_known(index):
        return index.nonzero(as_tuple=True)
    return (index,)


def _computes(func: Any, traits: Traits, known: bool, made: list[Shape]) -> bool:
    floats = any(shape.dtype.is_floating_point or shape.dtype.is_complex for shape in made)
    most = FLOATS if floats else SHUFFLE if "randperm" in func.name() else INTEGERS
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
            size, stride, dtype = _shape(value)
            on_meta.append(torch.empty_strided(size, stride, dtype=dtype, device=_META))
            return on_meta[-1]
        if isinstance(value, torch.Generator):
            return None
        return _META if isinstance(value, torch.device) else value

    def described(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        number = next((n for n, each in enumerate(on_meta) if each is value), None)
        return _shape(value) if number is None else SameTensor(number, _shape(value))

    args, kwargs = (
        _map(to_meta, args),
        {name: _map(to_meta, value) for name, value in kwargs.items()},
    )
    if any(each.name == "device" and each.kwarg_only for each in func._schema.arguments):
        kwargs["device"] = _META
    return _map(described, func(*args, **kwargs))


def _result(shape: Any, given: list[torch.Tensor]) -> Any:
    if type(shape) is not SameTensor:
        return _allocate(shape) if type(shape) is Shape else shape
    tensor = given[shape.number]
    if tensor.shape != shape.shape.size:
        tensor.set_(_allocate(shape.shape).untyped_storage(), 0, *shape.shape[:2])
    return tensor
