"""Reads tensors into sketches, and keeps the values that the reference may be given."""

import hashlib
import io
import math
import pickle
import sys
import zlib
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from rankbook._core import wire
from rankbook._features.audit.records import Axes, Sketch, TensorSummary
from rankbook._rank.compat import tensors

# A prime, so that no usual width of a layer is a multiple of it.
WIDTH = 251
MAX_ROWS = 2048
# The bytes of data that one rank keeps for training steps, and for a program that trains nothing.
MAX_KEPT = {True: 1 << 28, False: 1 << 25}
RECURRENT = {"lstm", "gru", "rnn_tanh", "rnn_relu"}
_PRODUCTS = {"linear", "bilinear", "matmul", "__matmul__", "__rmatmul__", "einsum", "tensordot"}
_PRODUCTS |= {"mm", "bmm", "addmm", "baddbmm"}
_PRODUCTS |= {"scaled_dot_product_attention", "multi_head_attention_forward"}
_SCALARS = {int, float, bool, str, type(None)}
_TF32 = 2.0**-10
# Elements. A larger temporary tensor would leave a CPU's cache.
_PIECE = 1 << 18

# By digest, until the notebook has fetched them.
stash: dict[str, bytes] = {}


def keep(data: bytes) -> str:
    digest = hashlib.sha256(data).hexdigest()[:24]
    stash[digest] = data
    return digest


def array(tensor: torch.Tensor) -> NDArray[Any]:
    """`numpy` alone would wait for a device with the GIL held, so that no poll is answered."""
    return tensor.cpu().numpy(force=True)


def keep_values(tensor: torch.Tensor) -> str:
    wide = tensor.float() if tensor.is_floating_point() and tensor.element_size() < 4 else tensor
    np.save(file := io.BytesIO(), array(wide.contiguous()))
    return keep(file.getvalue())


class Keeper:
    """Keeps data for the reference run. It returns a digest, or "" once there is no more room."""

    def __init__(self, wanted: bool) -> None:
        self.room = dict(MAX_KEPT) if wanted else dict.fromkeys(MAX_KEPT, 0)
        self.wanted = wanted

    def data(self, data: bytes, training: bool = True) -> str:
        if len(data) > self.room[training]:
            return ""
        before = len(stash)
        digest = keep(data)
        self.room[training] -= len(data) * (len(stash) - before)
        return digest

    def tensor(self, values: torch.Tensor, training: bool) -> str:
        """The reference run keeps nothing, but must tell which of its processes share a batch."""
        with tensors.unobserved():
            if not self.wanted:
                return str(checksum(values))
            fits = values.nbytes <= self.room[training]
            return self.data(pickled(values.detach().cpu()), training) if fits else ""


class Pickled:
    """A value that was pickled earlier, inside one that is pickled now."""

    def __init__(self, data: bytes) -> None:
        self.data = data

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (self.data,)


def pickled(value: Any) -> bytes:
    """A tensor of an accelerator's is loaded onto the loading process's own."""
    return pickle.dumps(wire.dumps(value, _with_device_type), 5)


def _with_device_type(value: Any) -> Any:
    if not isinstance(value, torch.Tensor) or value.device.type == "cpu" or value.is_meta:
        return None
    return _moved, (value.detach().cpu(), value.device.type)


def _moved(tensor: torch.Tensor, device_type: str) -> torch.Tensor:
    return tensor.to(device_type)


def _unpickled(data: bytes) -> Any:
    return wire.loads(pickle.loads(data))


def load(folder: str, digest: str) -> Any:
    return _unpickled(Path(folder, digest).read_bytes())


def checksum(value: Any) -> int:
    """Equal in every process for equal samples or batches. Pinning memory does not change it."""
    if isinstance(value, torch.Tensor):
        flat = _flat(value.detach().to_dense()).cpu()
        return _hashed(flat.view(torch.uint8).numpy().data if len(flat) else b"")
    if isinstance(value, Mapping | list | tuple):
        items = value.values() if isinstance(value, Mapping) else value
        plain = all(type(item) in (int, float, str) for item in items)
        return _hashed(repr(list(items if plain else map(checksum, items))).encode())
    if isinstance(value, np.ndarray | np.generic) or hasattr(value, "tobytes"):
        return _hashed(value.tobytes())
    return checksum(vars(value)) if hasattr(value, "__dict__") else _hashed(repr(value).encode())


def _hashed(data: Any) -> int:
    return zlib.crc32(data) << 32 | zlib.adler32(data)


def generators(device: torch.device) -> int:
    """A checksum of the state of torch's generators."""
    return zlib.crc32(b"".join(state.tobytes() for state in generator_states(device)))


def generator_states(device: torch.device) -> list[NDArray[np.uint8]]:
    """The CPU's, and then the accelerator's own, if there is one."""
    states = [torch.get_rng_state()]
    if device.type != "cpu":
        states.append(torch.get_device_module(device).get_rng_state(device))
    return [state.numpy() for state in states]


def set_generator_states(device: torch.device, states: list[NDArray[np.uint8]]) -> None:
    of_cpu, *others = map(torch.from_numpy, states)
    torch.set_rng_state(of_cpu)
    for state in others:
        torch.get_device_module(device).set_rng_state(state, device)


def tensors_in(value: Any, depth: int = 3) -> list[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        return [value]
    if not depth or type(value) in _SCALARS:
        return []
    if not isinstance(value, (tuple, list)):
        value = value.values() if isinstance(value, Mapping) else ()
    return [tensor for item in value for tensor in tensors_in(item, depth - 1)]


def is_dtensor(value: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return isinstance(value, getattr(module, "DTensor", ()))


def readable(tensor: Any, whole: bool = False) -> torch.Tensor | None:
    """This process's values as a plain, dense tensor, if it has any. Call it outside `unobserved`.

    With `whole`, a DTensor is gathered, which only the reference may do.
    """
    if not isinstance(tensor, torch.Tensor) or torch.nn.parameter.is_lazy(tensor):
        return None
    if whole and is_dtensor(tensor) and tensor.device_mesh.size() > 1:  # type: ignore[attr-defined]
        tensor = tensor.detach().full_tensor()  # type: ignore[attr-defined]
    tensor = tensors.local_part(tensor)
    if hasattr(tensor, "trigger_wait"):
        tensor = tensor.trigger_wait()
    with tensors.unobserved():
        if tensor.is_nested:
            return None
        if tensor.layout is not torch.strided:
            tensor = tensor.detach().to_dense()
        if not tensors.has_storage(tensor) or tensor.is_quantized:
            return None
        # FSDP frees a parameter's storage and keeps its shape.
        return tensor.detach() if tensor.untyped_storage().nbytes() or not tensor.numel() else None


def spacing(tensor: torch.Tensor) -> float:
    real = tensor.is_floating_point() or tensor.is_complex()
    return float(torch.finfo(tensor.dtype).eps) if real else 0.0


def spacing_inside(operator: str, result: Any) -> float:
    """That of TF32, if the operator may have rounded its float32 operands to it, and otherwise 0.

    That is the default for convolutions. Whether a kernel does so depends on the batch's size.
    """
    backends: Any = torch.backends
    if "conv" in operator:
        settings = backends.cudnn.conv
    elif operator in RECURRENT:
        settings = backends.cudnn.rnn
    elif operator in _PRODUCTS:
        settings = backends.cuda.matmul
    else:
        return 0.0
    if settings.fp32_precision != "tf32":
        return 0.0
    made = (each for each in tensors_in(result) if each.is_cuda and each.dtype == torch.float32)
    return _TF32 if any(True for _ in made) and torch.cuda.is_tf32_supported() else 0.0


def part(tensor: torch.Tensor, axes: Axes) -> torch.Tensor:
    if 0 < len(axes) < tensor.dim():
        tensor = tensor.reshape(-1)
    for dim, axis in enumerate(axes):
        if axis is not None:
            tensor = tensor.index_select(dim, torch.from_numpy(axis.copy()).to(tensor.device))
    return tensor


def sketch(tensor: torch.Tensor, axes: Axes = ()) -> Sketch:
    with tensors.unobserved():
        flat = _flat(part(tensor, axes))
        if len(flat) <= WIDTH:
            return _numbers(flat)
        flat = flat if flat.dtype == torch.float64 else flat.float()
        rows, rest = divmod(len(flat), WIDTH)
        weights = _weights(rows + 1, flat.dtype, flat.device)
        # With `out`, autocast leaves the product alone.
        sums = flat.new_empty(WIDTH)
        torch.mv(flat[: rows * WIDTH].view(rows, WIDTH).T, weights[:rows], out=sums)
        sums[:rest] += weights[rows] * flat[rows * WIDTH :]
        if not np.isfinite(found := _numbers(sums)).all() and flat.isinf().any():
            return sketch(flat.nan_to_num(math.nan, 0, 0))
        return found


def read(tensor: torch.Tensor) -> TensorSummary:
    return TensorSummary(sketch(tensor), _moments(tensor), tensor.numel())


def _moments(tensor: torch.Tensor) -> NDArray[np.float64]:
    with tensors.unobserved():
        flat = _flat(tensor)
        flat = flat if flat.dtype == torch.float64 else flat.float()
        pieces = flat.split(_PIECE) if flat.is_cpu else [flat]
        sums, room = [], torch.empty_like(pieces[0])
        for piece in pieces:
            sizes = torch.abs(piece, out=room[: len(piece)])
            sums += [piece.sum(), sizes.sum(), sizes.square_().sum()]
        found: NDArray[np.float64] = _numbers(torch.stack(sums)).reshape(-1, 3).sum(0)
        if not np.isfinite(found).all() and not flat.isfinite().all():
            return _moments(flat.nan_to_num(0, 0, 0))
        return found


def rows(tensor: torch.Tensor) -> list[float]:
    """A number for each of the first rows, equal for equal rows however many zeros pad them."""
    with tensors.unobserved():
        table = _flat(tensor[:MAX_ROWS]).view(min(len(tensor), MAX_ROWS), -1)
        table = table[:, :: max(1, table.shape[1] // 1024)].cpu().double()
        sums = (table * _weights(2048, table.dtype, table.device)[: table.shape[1]]).sum(1)
        return [float(f"{each:.11g}") for each in sums.tolist()]


def _flat(tensor: torch.Tensor) -> torch.Tensor:
    real = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
    return real.reshape(-1).contiguous()


def _numbers(flat: torch.Tensor) -> NDArray[np.float64]:
    return flat.cpu().double().numpy().copy()


@lru_cache(maxsize=64)
def _weights(count: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    random = np.random.default_rng(0)
    # None is near zero, so that no element goes unseen.
    weights = random.uniform(0.45, 1.465, count) * random.choice([-1, 1], count)
    return torch.from_numpy(weights).to(device, dtype)


def shard_axes(tensor: Any) -> Axes:
    """Where a DTensor's local values lie in the whole, found by sharding indices alike."""
    from torch.distributed.tensor import Replicate, distribute_tensor

    axes: list[NDArray[np.int64] | None] = []
    for dim, size in enumerate(tensor.shape):
        placements = [
            p if getattr(p, "dim", None) == dim else Replicate() for p in tensor.placements
        ]
        if tensors.local_part(tensor).shape[dim] == size:
            axes.append(None)
            continue
        shape = [size if other == dim else 1 for other in range(tensor.dim())]
        indices = torch.arange(size).view(shape)
        sharded = distribute_tensor(indices, tensor.device_mesh, placements, src_data_rank=None)
        axes.append(array(sharded.to_local().reshape(-1)))
    return tuple(axes)


def peers(tensor: Any, along: list[bool]) -> tuple[int, ...]:
    """The ranks of a DTensor's mesh that differ from this one only along the marked dimensions."""
    mesh = tensor.device_mesh
    pairs = zip(along, mesh.get_coordinate(), strict=True)
    return tuple(mesh.mesh[tuple(slice(None) if on else at for on, at in pairs)].flatten().tolist())
