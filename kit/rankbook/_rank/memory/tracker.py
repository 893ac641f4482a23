"""Counts the bytes of live tensors, by kind. torch keeps no such counter for the CPU.

It needs no lab, and with `fake=True` it counts the tensors of a `FakeTensorMode`:

    tracker = Tracker(device)
    with tracker.tracking():
        step()
    breakdown = tracker.breakdown()
"""

import contextlib
import gc
import sys
import weakref
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.nn import Module, Parameter
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from rankbook._core.memory_ledger import MemoryBlock, MemoryLedger
from rankbook._core.records import Breakdown, LiveTensor
from rankbook._core.text import tensor_label
from rankbook._rank import clock, events, stacks
from rankbook._rank.compat import autograd, tensors, units
from rankbook._rank.compat.patches import patched
from rankbook._rank.memory.purpose import Purpose, purpose
from rankbook._rank.snapshots import dtype_name
from rankbook._rank.watch import modules

# A block that serves twice, as a bucket that holds the gradients does, counts as the later kind.
_ORDER = ("other", "activations", "communication", "gradients", "optimizer", "parameters")
_BUILT = vars(Module()).keys()


class Tracker:
    def __init__(self, device: torch.device, *, fake: bool = False) -> None:
        self.device, self.fake = device.type, fake
        self.ledger = MemoryLedger(clock.now)
        # By the id of the storage, whose Python object lives exactly as long as its memory.
        self.blocks: dict[int, MemoryBlock] = {}
        self.references: dict[int, object] = {}
        self.parameters: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self.models: weakref.WeakSet[Module] = weakref.WeakSet()
        self.backward = -1

    def find_live(self) -> None:
        """The mode only sees new tensors."""
        found = _instances(torch.Tensor, Optimizer, DistributedDataParallel)
        with tensors.plain_functions():
            for tensor in found[torch.Tensor]:
                leaf = tensors.is_leaf(tensor)
                self._find(tensor, "other" if leaf else "activations")
                if leaf and tensor.grad is not None:
                    self._find(tensor.grad, "gradients")
            for model in found[DistributedDataParallel]:
                for bucket in units.buffers(getattr(model, "reducer", None)):
                    self._find(bucket, "communication")
            self._review(found)

    @contextlib.contextmanager
    def tracking(self) -> Iterator[None]:
        from rankbook._rank.compat.modes import ResultMode

        resize, swap = torch.UntypedStorage.resize_, torch.utils.swap_tensors

        def resized(storage: torch.UntypedStorage, size: int) -> Any:
            """FSDP frees and refills its parameters this way, which no operator shows."""
            result = resize(storage, size)
            if block := self.blocks.get(id(storage)):
                self.ledger.resize(block, size, stacks.place(sys._getframe()))
            return result

        def swapped(*pair: torch.Tensor) -> None:
            """`to_empty` swaps a sharded parameter, which torch refuses under a weak reference."""
            for tensor in pair:
                self.parameters.pop(id(tensor), None)
            swap(*pair)  # type: ignore[no-untyped-call]

        def stepped(optimizer: Optimizer, *_: Any) -> None:
            self.ledger.stepped = True
            with tensors.no_functions():
                self._optimizer(optimizer)

        self.find_live()
        self.ledger.begin()
        with (
            patched("torch.UntypedStorage", "resize_", resized),
            patched("torch.utils", "swap_tensors", swapped),
            events.after_step.subscribe(stepped),
        ):
            modules.listeners.append(self.models.add)
            try:
                with ResultMode(self._observe):
                    yield
            finally:
                modules.listeners.remove(self.models.add)
                self.references.clear()
                self._label_survivors()
                self.blocks = {}

    def breakdown(self) -> Breakdown:
        return self.ledger.breakdown()

    def _observe(self, operator: Any, args: Any, result: Any) -> None:
        space = getattr(operator, "namespace", "")
        # A fake tensor answers `.device` by an operator.
        if space == "prim":
            return
        with tensors.no_functions():
            # The views from one operator share a storage, and FSDP makes one for each rank.
            viewed = getattr(operator, "is_view", False) and isinstance(result, list | tuple)
            given, made = _tensors(args), _tensors(result[:1] if viewed else result)
            for tensor in made:
                for storage in self._storages(tensor):
                    self._count(storage, tensor, given)
            for tensor in given:
                if isinstance(tensor, Parameter):
                    self._parameter(tensor)
                elif "c10d" in space:
                    self._label(tensor, "communication", only="other")
            if (backward := tensors.backward_pass()) >= 0:
                self._in_backward(backward, [*given, *made])

    def _count(self, storage: Any, tensor: torch.Tensor, given: list[torch.Tensor]) -> None:
        if block := self.blocks.get(id(storage)):
            self.ledger.resize(block, storage.nbytes(), block.place)
            return
        # Our own frame would close a cycle, which would keep the tensors alive.
        frame = sys._getframe(1)
        followed = any(each.requires_grad for each in given)
        if not (found := purpose(frame, followed and torch.is_grad_enabled())):
            return
        block = self._open(storage, tensor, found.kind)
        block.place = stacks.place(frame)
        if found == Purpose("activations", "forward") and (name := modules.running(frame)):
            block.module = name.model, name.module
        elif found == Purpose("activations", "backward"):
            # What forward saved, or the weight, comes after the gradient among the inputs.
            inputs = [b for each in given for b in self._blocks(each)]
            block.module = next((b.module for b in reversed(inputs) if b.module), None)
        stacks.await_readers()
        self.ledger.enter(found.phase)
        self.ledger.resize(block, storage.nbytes(), block.place)

    def _in_backward(self, backward: int, involved: list[torch.Tensor]) -> None:
        if backward != self.backward:
            self.backward = backward
            autograd.after_backward(self._label_gradients)
        # FSDP's unsharded gradients, and those that are added to an earlier one, are gone by then.
        if (leaf := getattr(autograd.current_node(), "variable", None)) is None:
            return
        if all(block.kind in ("parameters", "other") for block in self._blocks(leaf)):
            for tensor in involved:
                self._label(tensor, "gradients", leaf, only="activations")

    def _label_gradients(self) -> None:
        with tensors.no_functions():
            # No operator is given FSDP's shards, and a function's model is gone by the end.
            for model in list(self.models):
                self._model(model)
            for parameter in list(self.parameters.values()):
                self._gradient(parameter)

    def _gradient(self, parameter: torch.Tensor) -> None:
        if tensors.is_leaf(parameter) and parameter.grad is not None:
            self._label(parameter.grad, "gradients", parameter)

    def _model(self, root: Module) -> None:
        if not (name := modules.name_of(root)):
            return
        for path, module in modules.named(root, name.module):
            for parameter in module.parameters(recurse=False):
                self._parameter(parameter)
            for own in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
                for block in self._blocks(own):
                    block.module = name.model, path

    def _label_survivors(self) -> None:
        found = _instances(torch.Tensor, Optimizer, Module)
        # One whose `__init__` failed may have no attributes.
        built = [m for m in filter(modules.nameable, found[Module]) if vars(m).keys() >= _BUILT]
        parts = {id(child) for module in built for child in module.children()}
        self.models.update(module for module in built if id(module) not in parts)
        with tensors.plain_functions():
            self._review(found)

    def _review(self, found: dict[type, list[Any]]) -> None:
        for tensor in found[torch.Tensor]:
            if isinstance(tensor, Parameter):
                self._parameter(tensor)
        for optimizer in found[Optimizer]:
            self._optimizer(optimizer)
        self._label_gradients()

    def _parameter(self, parameter: torch.Tensor) -> None:
        self.parameters[id(parameter)] = parameter
        for block in self._label(parameter, "parameters"):
            # FSDP's unsharded parameters are in their module only while it runs.
            if block.module is None and (name := modules.running(sys._getframe(1))):
                block.module = name.model, name.module

    def _optimizer(self, optimizer: Optimizer) -> None:
        """One whose `__init__` failed, or that wraps another, has no groups of its own."""
        own = vars(optimizer)
        for parameter in (p for group in own.get("param_groups", ()) for p in group["params"]):
            self.parameters[id(parameter)] = parameter
            self._label(parameter, "parameters")
            self._gradient(parameter)
            for state in _held(own.get("state", {}).get(parameter)):
                self._label(state, "optimizer", parameter)

    def _label(
        self, tensor: torch.Tensor, kind: str, parameter: Any = None, only: str | None = None
    ) -> list[MemoryBlock]:
        blocks = self._blocks(tensor)
        for block in blocks:
            if only in (None, block.kind) and _ORDER.index(block.kind) < _ORDER.index(kind):
                self.ledger.relabel(block, kind)
            if parameter is not None and block.kind == kind:
                block.shares.update(dict.fromkeys(self._blocks(parameter), _nbytes(tensor)))
        return blocks

    def _find(self, tensor: torch.Tensor, kind: str) -> None:
        for storage in self._storages(tensor):
            block = self.blocks.get(id(storage)) or self._open(storage, tensor, kind)
            self.ledger.resize(block, storage.nbytes())
        self._label(tensor, kind)

    def _open(self, storage: Any, tensor: torch.Tensor, kind: str) -> MemoryBlock:
        key = id(storage)
        self.references[key] = weakref.ref(storage, lambda _: self._free(key))
        label = tensor_label(dtype_name(tensor), tensors.local_part(tensor).shape)
        block = self.blocks[key] = MemoryBlock(kind, description=label)
        return block

    def _free(self, key: int) -> None:
        self.references.pop(key, None)
        if block := self.blocks.pop(key, None):
            self.ledger.resize(block, 0)

    def _blocks(self, tensor: torch.Tensor) -> list[MemoryBlock]:
        return [b for storage in self._storages(tensor) if (b := self.blocks.get(id(storage)))]

    def _storages(self, tensor: torch.Tensor) -> list[torch.UntypedStorage]:
        if type(tensor) is torch.Tensor and tensor.is_cpu and not tensor.is_nested:
            usable = self.device == "cpu" and tensors.has_storage(tensor)
            return [tensor.untyped_storage()] if usable else []
        # A lazy parameter, a nested tensor and the like refuse to tell their shape or storage.
        with contextlib.suppress(RuntimeError, ValueError, AttributeError):
            return [
                part.untyped_storage()
                for part in tensors.plain_parts(tensor)
                if (tensors.has_storage(part) or (self.fake and tensors.is_fake(part)))
                and part.device.type == self.device
                and not part.is_nested
            ]
        return []

    def largest(self, namespace: dict[str, Any], count: int = 8) -> list[LiveTensor]:
        names: dict[int, str] = {}
        with tensors.plain_functions():
            # A plain variable wins over a container of the same tensor, and an older name over
            # a newer, such as a loop's.
            newest_first = reversed(list(namespace.items()))
            for name, value in sorted(newest_first, key=lambda entry: torch.is_tensor(entry[1])):
                for held in () if name.startswith("_") else _held(value):
                    names |= dict.fromkeys(map(id, self._storages(held)), name)
        grouped: dict[tuple[str, tuple[str, int]], list[MemoryBlock]] = defaultdict(list)
        for key, block in self.blocks.copy().items():
            name = names.get(key, "")
            grouped[name, ("", 0) if name else block.place].append(block)
        rows = []
        for (name, _), blocks in grouped.items():
            top = max(blocks, key=lambda block: block.nbytes)
            if total := sum(block.nbytes for block in blocks):
                rows.append(LiveTensor(name, total, len(blocks), top.description, *top.place))
        rows.sort(key=lambda row: -row.nbytes)
        return [row for row in rows[:count] if row.nbytes >= rows[0].nbytes / 1000]


def _instances(*classes: type) -> dict[type, list[Any]]:
    """By `type`, since `isinstance` would wake any lazy proxy in the process."""
    found = [value for value in gc.get_objects() if issubclass(type(value), classes)]
    return {kind: [value for value in found if issubclass(type(value), kind)] for kind in classes}


def _tensors(tree: Any) -> list[torch.Tensor]:
    if isinstance(tree, list | tuple):
        return [tensor for item in tree for tensor in _tensors(item)]
    return [tree] if isinstance(tree, torch.Tensor) else []


def _nbytes(tensor: torch.Tensor) -> int:
    return sum(part.numel() * part.element_size() for part in tensors.plain_parts(tensor))


def _held(value: Any, depth: int = 3) -> Iterable[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif modules.nameable(value):
        yield from (*value.parameters(), *value.buffers())
        yield from (p.grad for p in value.parameters() if p.grad is not None)
    elif isinstance(value, Optimizer):
        yield from _held(getattr(value, "optim", value).state)
    elif depth and isinstance(value, dict | list | tuple):
        for item in list(value.values() if isinstance(value, dict) else value)[:10_000]:
            yield from _held(item, depth - 1)
