"""Follows a program's module calls and operators, and works out what each means to an audit."""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch.overrides import TorchFunctionMode

from rankbook._features.audit.config import DETAILED_STEPS
from rankbook._features.audit.on_rank import reading
from rankbook._features.audit.on_rank.control import controls
from rankbook._features.audit.on_rank.control.reference import ReferenceWeights
from rankbook._features.audit.on_rank.reading import tensors_in
from rankbook._features.audit.records import EVALUATION, OUTPUT, TRAINING
from rankbook._rank import events, stacks
from rankbook._rank.compat import autograd, functions, tensors
from rankbook._rank.compat.models import unwrapping
from rankbook._rank.compat.patches import patched
from rankbook._rank.watch import modules
from rankbook._rank.watch.threads import MAIN

if TYPE_CHECKING:
    from rankbook._features.audit.on_rank.recorder import AuditObserver

_RANDOM = {
    *("rand", "randn", "randint", "randperm", "rand_like", "randn_like", "randint_like", "normal"),
    *("bernoulli", "multinomial", "poisson", "binomial", "normal_", "uniform_", "bernoulli_"),
    *("exponential_", "random_", "geometric_", "log_normal_", "cauchy_", tensors.GAMMA),
    *("kaiming_uniform_", "kaiming_normal_", "trunc_normal_", "xavier_uniform_", "xavier_normal_"),
}
_SLICES = {"__getitem__", "chunk", "split", "narrow", "tensor_split", "unbind", "index_select"}
_SAME_VALUES = {"view", "reshape", "flatten", "transpose", "permute", "contiguous", "to", "cuda"}
_MASKS = {"__getitem__", "lt", "le", "gt", "ge", "where", "masked_fill", "masked_select", "narrow"}
_SUMS = {"sum", "mean", "matmul", "mm", "bmm", "mv", "dot", "einsum", "linear", "var", "std"}
_SUMS |= {"norm", "linalg_vector_norm", "cumsum"}
_LOSSES = ("loss", "entropy", "kl_div")
# These ask a tensor for no values.
_QUESTIONS = {"__get__", "size", "dim", "numel", "__len__", "stride", "is_floating_point"}
_QUESTIONS |= {"is_contiguous", "data_ptr", "untyped_storage", "element_size", "__hash__"}
# A write through what these return leaves a tensor's version as it is.
_UNVERSIONED = {"data", "data_ptr", "untyped_storage", "numpy"}
_FAST_PATHS = (
    torch.nn.TransformerEncoder,
    torch.nn.TransformerEncoderLayer,
    torch.nn.MultiheadAttention,
)
_REDRAWN = "the backward pass draws random numbers again, as activation checkpointing does"


class Forward(TorchFunctionMode):
    def __init__(self, recorder: "AuditObserver") -> None:
        super().__init__()
        self.recorder, self.observing, self.weights = recorder, recorder.observing, recorder.weights
        self.flow, self.log = recorder.flow, recorder.log
        self.detailed = recorder.config.detailed if recorder.config else DETAILED_STEPS
        # What identifies each module that has been met, and those being called.
        self.keys: dict[torch.nn.Module, tuple[tuple[int, ...], str]] = {}
        self.running: list[torch.nn.Module] = []
        self.stack, self.follows_dtensor = contextlib.ExitStack(), False
        # For the outermost module that is running: whether it is being trained, and the state of
        # the generators after the last draw that was seen.
        self.training, self.generators = False, 0

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with (
            self.stack,
            events.module_call.subscribe(self._enter),
            events.backward.subscribe(self._going_back),
            self,
        ):
            yield
        self.keys.clear()

    def _listens(self) -> bool:
        """Not to a checkpoint's second forward pass, nor to the transforms of a dataset."""
        recorder = self.recorder
        busy = recorder.busy or recorder.loaders.fetching or tensors.backward_pass() != -1
        return not busy and threading.get_ident() == MAIN and not torch.utils.data.get_worker_info()

    def _going_back(self, args: list[Any], kwargs: Any) -> events.OnReturn | None:
        if not self._listens():
            return None
        recorder, stack = self.recorder, contextlib.ExitStack()
        recorder.backward(args, accumulates=kwargs.get("accumulate_grad", True))
        if recorder.controls:
            # Activation checkpointing runs the forward pass again in there.
            stack.enter_context(self)

        def returned(result: Any) -> None:
            stack.close()
            if result is not events.RAISED:
                recorder.went_through_backward()

        return returned

    def _enter(self, args: Any, kwargs: Any) -> events.OnReturn | None:
        module, stack = args[0], contextlib.ExitStack()
        if self._listens() and modules.nameable(module):
            given = [] if self.running else tensors_in((args[1:], kwargs), 4)
            with self.recorder.aside():
                followed = bool(self.running) or self._enter_model(module, given)
            if followed:
                self.running.append(module)
                leave: Any = functools.partial(self._leave, given)
            else:
                leave = None
        else:
            leave = None
        # In eval mode these take a fused path with other rounding, but not while a mode is on.
        if isinstance(module, _FAST_PATHS) and not module.training and tensors.is_innermost(self):
            self.__exit__(None, None, None)  # type: ignore[no-untyped-call]
            stack.callback(self.__enter__)
        elif not leave:
            return None

        def returned(output: Any) -> Any:
            stack.close()
            return leave and leave(output)

        return returned

    def _enter_model(self, model: Any, given: list[torch.Tensor]) -> bool:
        if next(model.parameters(), None) is None or _infers_shapes():
            return False
        recorder, self.training = self.recorder, torch.is_grad_enabled()
        if recorder.forward() and model not in self.keys:
            self.keys |= self.weights.meet_model(model)
        recorder.used_for(TRAINING if self.training and model.training else EVALUATION)
        if not recorder.following:
            return False
        self._follow_dtensor()
        data = self.flow.use("", given, self.training)
        if recorder.recording:
            self.observing.inputs(_label(model), data)
        if self.training and data:
            recorder.batch(data[0])
        if self.training and any(map(unwrapping.is_compiled, [model, *model.children()])):
            self.log.batch_norms |= {type(m).__name__ for m in model.modules() if _is_batch_norm(m)}
        self.generators = reading.generators(recorder.device)
        return True

    def _leave(self, given: list[torch.Tensor], output: Any) -> None:
        module, recorder = self.running.pop(), self.recorder
        if output is events.RAISED:
            return
        with recorder.aside():
            found = tensors_in(output)
            if not self.running:
                self._note_masks()
                self.flow.returned(given, found)
            found = [tensor for tensor in found if tensor.is_floating_point()]
            wanted = not self.running or len(self.log.steps) <= self.detailed
            if (
                recorder.recording
                and wanted
                and found
                and (key := self.keys.get(module, ((), "")))[0]
            ):
                # A loss that a module returns is averaged, and not sharded.
                largest = max(found, key=torch.Tensor.numel)
                if largest.dim() or not self.training:
                    self.observing.note(OUTPUT, key, _label(module), largest, module=key)
            if not (self.running or self.training):
                recorder.evaluated(found)

    def _note_masks(self) -> None:
        """Whatever has drawn numbers out of sight is dropout, as inside attention."""
        before, self.generators = self.generators, reading.generators(self.recorder.device)
        if before != self.generators and self.recorder.recording:
            self.log.steps[-1].masks.append(before)
            self.log.steps[-1].places.setdefault("dropout", stacks.place(sys._getframe()))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_compiling():
            return func(*args, **(kwargs or {}))
        return self._operate(func, args, kwargs or {})

    def _operate(self, func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        name, recorder = getattr(func, "__name__", ""), self.recorder
        if recorder.updating and name not in _RANDOM:
            return func(*args, **kwargs)
        attribute = getattr(func.__self__, "__name__", "") if name in ("__get__", "__set__") else ""  # type: ignore[attr-defined]
        if (attribute or name) in _UNVERSIONED:
            self.observing.last = None
        name = "transpose" if attribute in ("T", "mT") else name
        if name in _QUESTIONS:
            if attribute in ("", "shape") and recorder.replaces and self._is_outside():
                with recorder.aside():
                    self.flow.of(args[0])
            return func(*args, **kwargs)
        if recorder.controls and not (recorder.skipping or recorder.loaders.fetching):
            module = type(self.running[-1]).__name__ if self.running else ""
            if instead := recorder.controls.apply(name, func, args, kwargs, module):
                return instead()
            if name in _RANDOM and recorder.replaces and tensors.backward_pass() != -1:
                self.log.uncontrolled.setdefault(len(self.log.steps) - 1, _REDRAWN)
        if not self._listens() or name in ("backward", "grad"):
            return func(*args, **kwargs)
        if name in _RANDOM and not (self.running and controls.is_dropout(name, args)):
            return self._draw(name, func, args, kwargs)
        if name in _SUMS and recorder.noise:
            args = tuple(map(recorder.noise.perturbed, args))
        if self.running:
            result = func(*args, **kwargs)
        else:
            result = self._outside_models(attribute or name, func, args, kwargs)
        self._note(name, args, kwargs, result)
        return result

    def _is_outside(self) -> bool:
        return not self.running and self._listens()

    def _note(self, name: str, args: Any, kwargs: Any, result: Any) -> None:
        if self.weights.origins.has_empty and (_is_in_place(name) or "out" in kwargs):
            with self.recorder.aside():
                self.weights.origins.written(tensors_in((args[:1], kwargs.get("out"))))
        if self.recorder.recording and self.recorder.device.type == "cuda":
            with self.recorder.aside():
                self.log.eps = max(self.log.eps, reading.spacing_inside(name, result))
        if self.recorder.gathers.detached:
            self.recorder.gathers.passed(name, tensors_in((args, kwargs)), result)
        if self.recorder.recording and len(self.log.steps) == 1:
            with self.recorder.aside():
                self.recorder.aggregates.passed(name, args, kwargs, result, bool(self.running))
        if name in _SLICES and args and isinstance(args[0], torch.Tensor):
            self.observing.sliced(args[0])
        elif name in _SAME_VALUES and args and isinstance(result, torch.Tensor):
            self.observing.reshaped(args[0], result)
        elif name in ("cross_entropy", "nll_loss") and self.recorder.recording:
            self.recorder.count_targets(result, [*args, kwargs.get("target")][1], kwargs)
        elif name == "batch_norm" and kwargs.get("training"):
            self.log.batch_norms.add(type(self.running[-1]).__name__ if self.running else "")

    def _draw(self, name: str, func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        recorder = self.recorder
        if self.running:
            self._note_masks()
        result = func(*args, **kwargs)
        with recorder.aside():
            self.weights.origins.drawn(result, kwargs.get("generator"))
            if recorder.following and isinstance(result, torch.Tensor):
                self.flow.drawn(name, result)
                if self.running:
                    self.flow.use(name, [result], self.training)
            if recorder.recording:
                self.observing.drawn(
                    name, result, bool(self.running), bool(recorder.gradients.storages)
                )
            if self.running:
                self.generators = reading.generators(recorder.device)
        return result

    def _outside_models(self, name: str, func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        recorder = self.recorder
        if name in _MASKS and self.log.epochs:
            self.log.epochs[-1].masks |= stacks.called_by_user(sys._getframe())
        if not (recorder.following or recorder.skipping):
            return func(*args, **kwargs)
        given = tensors_in((args, kwargs))
        self._before(name, args, given)
        may_drop = controls.is_dropout(name, args) or "attention" in name
        if may_drop:
            self.generators = reading.generators(recorder.device)
        result = func(*args, **kwargs)
        if may_drop:
            self._note_masks()
        if "norm" in name and isinstance(self.weights, ReferenceWeights):
            with recorder.aside():
                if recorder.gradients.numbers(given) or not recorder.recording:
                    self.weights.noise.perturb_norms(
                        given, [t for t in tensors_in(result) if not (t.dim() or t.requires_grad)]
                    )
        made = args[:1] if name in ("__setitem__", "data") else tensors_in(result)
        with recorder.aside():
            self.weights.origins.follow("copy_" if name == "data" else name, given, made)
            if recorder.following:
                self.flow.follow(name, given, made)
        if isinstance(result, torch.Tensor) and self._meets_graph(name, given, result):
            return func(*args, **kwargs)
        return result

    def _before(self, name: str, args: Any, given: list[torch.Tensor]) -> None:
        recorder, follower = self.recorder, self.recorder.gradients
        if not recorder.following:
            return
        self._follow_dtensor()
        in_graph = torch.is_grad_enabled() and any(not tensors.is_leaf(each) for each in given)
        with recorder.aside():
            if recorder.replaces:
                for tensor in given:
                    self.flow.of(tensor)
            if not recorder.recording:
                return
            if in_graph or follower.storages:
                follower.scaling(name, args, in_graph)
            if follower.storages and name == "grad":
                follower.assigned(*args)
            elif follower.storages:
                follower.before(name, given, tensors_in(args[:1]) * _is_in_place(name))

    def _meets_graph(self, name: str, given: list[torch.Tensor], result: torch.Tensor) -> bool:
        """Returns whether the reference run must do it again, with the ranks' values."""
        recorder = self.recorder
        if tensors.is_leaf(result) or _infers_shapes():
            return False
        leaves = [tensor for tensor in given if tensor.requires_grad and tensors.is_leaf(tensor)]
        in_place, again = _is_in_place(name), False
        with recorder.aside():
            if leaves and recorder.forward() and not in_place:
                again = any([self.weights.meet_leaf(leaf) for leaf in leaves])  # noqa: C419
            if leaves:
                recorder.used_for(TRAINING)
            if not recorder.following:
                return False
            data = self.flow.use(name, [each for each in given if not each.requires_grad], True)
            is_loss = any(word in name for word in _LOSSES)
            if recorder.recording:
                if is_loss or name in ("mean", "sum"):
                    recorder.mark("loss")
                self.observing.inputs(name, data, target=is_loss)
        return again or bool(data and recorder.overrides and not in_place)

    def _follow_dtensor(self) -> None:
        """Importing it takes seconds, so that is left to the program."""
        module = sys.modules.get("torch.distributed.tensor")
        if self.follows_dtensor or not hasattr(module, "distribute_tensor"):
            return
        self.follows_dtensor, wrap = True, module.DTensor.from_local  # type: ignore[union-attr]

        def note(made: Any) -> None:
            if self._listens() and self.recorder.recording:
                with self.recorder.aside():
                    self.observing.replica(made, _label(self.running[-1]) if self.running else "")

        @functools.wraps(wrap)
        def from_local(*args: Any, **kwargs: Any) -> Any:
            made = wrap(*args, **kwargs)
            if not torch.compiler.is_compiling():
                note(made)
            return made

        tensors.hide_from_dynamo(note)
        owner, replacement = "torch.distributed.tensor.DTensor", autograd.untraced(from_local)
        self.stack.enter_context(patched(owner, "from_local", staticmethod(replacement)))


tensors.hide_from_dynamo(Forward._operate)
autograd.untraced(Forward.__torch_function__)


def _is_in_place(name: str) -> bool:
    if name in ("requires_grad_", "share_memory_", "detach_", "__int__", "__index__", "__invert__"):
        return False
    return name.startswith(("__i", "__setitem")) or (name.endswith("_") and name[-2] != "_")


def _label(module: Any) -> str:
    name = modules.name_of(module)
    return f"{name.model}.{name.module}".rstrip(".") if name else type(module).__name__


def _is_batch_norm(module: Any) -> bool:
    """A subclass with a forward of its own may share its statistics among the ranks."""
    return module.training and type(module).forward is torch.nn.BatchNorm1d.forward


def _infers_shapes() -> bool:
    """A pipeline's stage first runs its module on made-up inputs."""
    if "torch.distributed.pipelining" not in sys.modules:
        return False
    codes = (frame.f_code for frame in stacks.walk(sys._getframe()))
    return any(
        functions.SHAPE_INFERENCE in c.co_name and "pipelining" in c.co_filename for c in codes
    )
