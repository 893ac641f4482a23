"""Follows a program's module calls and operators, and works out what each means to an audit."""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch.overrides import TorchFunctionMode

from rankbook._features.audit.on_rank.observing import tensors_in
from rankbook._features.audit.records import DRAW, EVALUATION, OUTPUT, TRAINING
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
}
_MAY_DRAW = ("dropout", "gumbel", "rrelu", "attention")
_SLICES = {"__getitem__", "chunk", "split", "narrow", "tensor_split", "unbind", "index_select"}
_SAME_VALUES = {"view", "reshape", "flatten", "transpose", "permute", "contiguous", "to", "cuda"}
_MASKS = {"__getitem__", "lt", "le", "gt", "ge", "where", "masked_fill", "masked_select", "narrow"}
_SUMS = {"sum", "mean", "matmul", "mm", "bmm", "mv", "dot", "einsum", "linear", "var", "std"}
_SUMS |= {"norm", "linalg_vector_norm", "cumsum"}
_LOSSES = ("loss", "entropy", "kl_div")


class Forward(TorchFunctionMode):
    def __init__(self, recorder: "AuditObserver") -> None:
        super().__init__()
        self.recorder, self.observing, self.weights = recorder, recorder.observing, recorder.weights
        # The numbers of the parameters in each module that has been met, and those being called.
        self.numbers: dict[torch.nn.Module, tuple[int, ...]] = {}
        self.roots: dict[torch.nn.Module, list[torch.nn.Module]] = {}
        self.running: list[torch.nn.Module] = []
        self.stack, self.follows_dtensor = contextlib.ExitStack(), False

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with self.stack, events.module_call.subscribe(self._enter), self:
            yield
        self.numbers.clear()
        self.roots.clear()

    def _listens(self) -> bool:
        """Not to a checkpoint's second forward pass, nor to the transforms of a dataset."""
        recorder = self.recorder
        busy = recorder.busy or recorder.loaders.fetching or tensors.backward_pass() != -1
        return not busy and threading.get_ident() == MAIN and not torch.utils.data.get_worker_info()

    def _enter(self, args: Any, kwargs: Any) -> events.OnReturn | None:
        module, arguments = args[0], (args[1:], kwargs)
        if not (self._listens() and modules.nameable(module)):
            return None
        with self.recorder.aside():
            if not self.running and not self._enter_model(module, arguments):
                return None
            if self.observing.has_drawn() and self.running:
                self._varies(self.running[-1], "dropout", arguments)
        self.running.append(module)
        return self._leave

    def _enter_model(self, model: Any, arguments: Any) -> bool:
        if next(model.parameters(), None) is None or _infers_shapes():
            return False
        recorder, training = self.recorder, torch.is_grad_enabled() and model.training
        if recorder.forward() and model not in self.roots:
            self.numbers |= self.weights.meet_model(model)
            self.roots[model] = list(filter(_uses_batch_statistics, model.modules()))
        recorder.loaders.used_for(TRAINING if training else EVALUATION)
        if recorder.recording:
            self._follow_dtensor()
            data = list(filter(tensors.is_leaf, tensors_in(arguments, 4)))
            self.observing.inputs(_label(model), data)
        return recorder.recording

    def _leave(self, output: Any) -> None:
        module = self.running.pop()
        if output is events.RAISED:
            return
        with self.recorder.aside():
            if self.observing.has_drawn():
                self._varies(module, "dropout", output)
            if _uses_batch_statistics(module) and module.training:
                self._varies(module, "batch norm", output)
            elif unwrapping.is_compiled(module):
                for part in module.modules():
                    if _uses_batch_statistics(part) and part.training:
                        self._varies(part, "batch norm", output)
            found = [tensor for tensor in tensors_in(output) if tensor.is_floating_point()]
            if found and (numbers := self.numbers.get(module)):
                own = next(module.parameters(recurse=False), None) is not None
                key = numbers, "" if own else type(module).__name__.removeprefix("FSDP")
                # A loss that the model returns beside its logits is averaged, and not sharded.
                largest = max(found, key=torch.Tensor.numel)
                self.observing.note(OUTPUT, key, _label(module), largest, module=key)

    def _varies(self, module: Any, source: str, output: Any) -> None:
        for tensor in tensors_in(output, 4)[:1]:
            label = f"{_label(module)} ({type(module).__name__})"
            self.observing.note(DRAW, (id(module), source), label, tensor, source=source)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_compiling():
            return func(*args, **(kwargs or {}))
        return self._operate(func, args, kwargs or {})

    def _operate(self, func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        name, recorder = getattr(func, "__name__", ""), self.recorder
        if name == "__get__" and getattr(func.__self__, "__name__", "") in ("T", "mT"):  # type: ignore[attr-defined]
            name = "transpose"
        if name == "__get__" or not self._listens():
            return func(*args, **kwargs)
        if name in ("backward", "grad"):
            recorder.backward(tensors_in(args[:1]))
            result = func(*args, **kwargs)
            self.weights.note_gradients()
            return result
        if name in _SUMS and recorder.noise:
            args = tuple(map(recorder.noise.perturbed, args))
        result = func(*args, **kwargs)
        if recorder.gathers.detached:
            recorder.gathers.passed(name, tensors_in((args, kwargs)), result)
        if name in _SLICES and args and isinstance(args[0], torch.Tensor):
            self.observing.sliced(args[0])
        if name in _SAME_VALUES and args and isinstance(result, torch.Tensor):
            self.observing.reshaped(args[0], result)
        if name in _RANDOM and recorder.recording:
            with recorder.aside():
                self.observing.drawn(name, result)
        if not self.running and self._outside_models(name, args, kwargs, result):
            return func(*args, **kwargs)
        return result

    def _outside_models(self, name: str, args: Any, kwargs: Any, result: Any) -> bool:
        """Returns whether the reference must do it again, with the ranks' values."""
        recorder, again = self.recorder, False
        if name in _MASKS and recorder.log.epochs:
            recorder.log.epochs[-1].masks |= stacks.called_by_user(sys._getframe())
        if not recorder.recording:
            return False
        self._follow_dtensor()
        self.observing.follow(name, tensors_in(args), tensors_in(result))
        if "norm" in name and not torch.is_grad_enabled():
            recorder.mark("clip")
        if not isinstance(result, torch.Tensor) or tensors.is_leaf(result) or _infers_shapes():
            return False
        given = tensors_in((args, kwargs))
        data = [tensor for tensor in given if not tensor.requires_grad]
        leaves = [tensor for tensor in given if tensor.requires_grad and tensors.is_leaf(tensor)]
        with recorder.aside():
            if leaves and recorder.forward() and not name.endswith("_"):
                again = any([self.weights.meet_leaf(leaf) for leaf in leaves])  # noqa: C419
            if leaves:
                recorder.loaders.used_for(TRAINING)
            is_loss = any(word in name for word in _LOSSES)
            if is_loss or name in ("mean", "sum"):
                recorder.mark("loss")
            self.observing.inputs(name, data, target=is_loss)
            key = stacks.place(sys._getframe()), name
            if any(word in name for word in _MAY_DRAW) and self.observing.has_drawn():
                self.observing.note(DRAW, key, name, result, source="dropout")
            if name == "batch_norm" and kwargs.get("training"):
                self.observing.note(DRAW, key, name, result, source="batch norm")
        return again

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


def _label(module: Any) -> str:
    name = modules.name_of(module)
    return f"{name.model}.{name.module}".rstrip(".") if name else type(module).__name__


def _uses_batch_statistics(module: Any) -> bool:
    """A subclass with a forward of its own may shard them among the ranks."""
    return type(module).forward is torch.nn.BatchNorm1d.forward


def _infers_shapes() -> bool:
    """A pipeline's stage first runs its module on made-up inputs."""
    codes = (frame.f_code for frame in stacks.walk(sys._getframe()))
    return any(
        functions.SHAPE_INFERENCE in c.co_name and "pipelining" in c.co_filename for c in codes
    )
