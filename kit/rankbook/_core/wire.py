"""Pickling of users' values between the notebook and the ranks."""

import copyreg
import io
import json
import marshal
import pickle
import secrets
import sys
from collections.abc import Callable
from contextvars import ContextVar
from types import CodeType
from typing import Any

import cloudpickle

from rankbook._core.records import Call, call_values

Packed = tuple[bytes, list[Any]]

_device: ContextVar[Any] = ContextVar("device", default="cpu")
# Both ends have the same release, so a call's fields need no names, which cost most of the time.
_BY_POSITION = {Call: lambda call: (Call, call_values(call))}


def dumps(value: Any, reduce: Callable[[Any], Any] | None = None) -> Packed:
    """The buffers share memory with `value`, which must stay as it is until they are sent.

    `reduce` is asked about each object first, and answers as `__reduce__` does, or with None.
    """
    buffer, large = io.BytesIO(), list[Any]()
    pickler = _Pickler(buffer, protocol=5, buffer_callback=large.append)
    pickler.reduce = reduce
    # cloudpickle gives functions from __main__ a fresh dict as their globals. Naming that dict
    # here lets `loads` put `rank`, `dist` and the like into it.
    shared = {"__name__": "__main__"}
    pickler.globals_ref[id(vars(sys.modules["__main__"]))] = shared
    pickler.dump((value, shared))
    return buffer.getvalue(), large


def loads(data: Packed, names: dict[str, Any] | None = None) -> Any:
    """Tensors land on `names["device"]`, or the CPU, and functions see `names` as globals."""
    token = _device.set(names["device"] if names else "cpu")
    try:
        value, shared = pickle.loads(data[0], buffers=data[1])
    finally:
        _device.reset(token)
    shared.update(names or {})
    return value


class JsonLines:
    """The objects in a stream of JSON lines, which may come in pieces of any size."""

    def __init__(self) -> None:
        self._rest = b""

    def feed(self, data: bytes) -> list[Any]:
        *lines, self._rest = (self._rest + data).split(b"\n")
        return [json.loads(line) for line in lines]


def message(kind: str, content: dict[str, Any], data: list[Any]) -> list[Any]:
    """The least that Jupyter's protocol needs, for `Session.send_raw` to sign and send.

    The usual `send`, with its dates and checks, would be a fifth of what a cell costs.
    """
    header = f'{{"msg_id":"{secrets.token_hex(12)}","msg_type":"{kind}","version":"5.3"}}'
    return [header.encode(), b"{}", b"{}", json.dumps(content).encode(), *data]


def frames(value: Any) -> list[Any]:
    """A request or a reply, with the buffers of any packed value left uncopied."""
    large: list[Any] = []

    def in_band(buffer: pickle.PickleBuffer) -> bool:
        if buffer.raw().nbytes < 1 << 16:
            return True
        large.append(buffer.raw())
        return False

    pickler = pickle.Pickler(written := io.BytesIO(), 5, buffer_callback=in_band)
    pickler.dispatch_table = copyreg.dispatch_table | _BY_POSITION
    pickler.dump(value)
    return [written.getvalue(), *large]


def unframe(parts: list[Any]) -> Any:
    return pickle.loads(parts[0], buffers=parts[1:])


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """torch's own pickling would keep a tensor's device and send all the storage behind a view."""

    reduce: Callable[[Any], Any] | None = None

    def reducer_override(self, value: Any) -> Any:
        if self.reduce and (reduced := self.reduce(value)):
            return reduced
        if isinstance(value, CodeType):
            # cloudpickle would drop the file name, by which findings point at the user's line.
            return marshal.loads, (marshal.dumps(value),)
        torch = sys.modules.get("torch")
        if torch is None or not isinstance(value, torch.Tensor) or value.is_meta:
            return super().reducer_override(value)
        parameter = isinstance(value, torch.nn.Parameter)
        data = value.detach()
        if hasattr(data, "to_local"):
            data = data.to_local()
        if hasattr(data, "trigger_wait"):
            data = data.trigger_wait()
        if data.layout != torch.strided or data.is_quantized:
            buffer = io.BytesIO()
            torch.save(data, buffer)
            return _load, (buffer.getvalue(),)
        flat = data.cpu().resolve_conj().resolve_neg().contiguous().as_strided([data.numel()], [1])
        raw = pickle.PickleBuffer(flat.view(torch.uint8).numpy())
        try:
            grad = value.grad if value.is_leaf else None
        except RuntimeError:  # A view from `split`, whose base has been written to since.
            grad = None
        return _rebuild, (raw, data.dtype, tuple(data.shape), value.requires_grad, parameter, grad)


def _rebuild(
    raw: Any, dtype: Any, shape: tuple[int, ...], needs_grad: bool, parameter: bool, grad: Any
) -> Any:
    import torch

    tensor = torch.empty(shape, dtype=dtype, device=_device.get())
    if tensor.numel():
        tensor.view(-1).view(torch.uint8).copy_(torch.frombuffer(raw, dtype=torch.uint8))
    tensor = torch.nn.Parameter(tensor, needs_grad) if parameter else tensor
    tensor.requires_grad_(needs_grad).grad = grad
    return tensor


def _load(data: bytes) -> Any:
    import torch

    return torch.load(io.BytesIO(data), map_location=_device.get())
