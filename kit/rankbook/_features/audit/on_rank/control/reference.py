"""What only the reference does: it starts from the ranks' values, and measures its own rounding."""

import contextlib
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from rankbook._features.audit.config import RunConfig
from rankbook._features.audit.on_rank import reading
from rankbook._features.audit.on_rank.tracked import Tracked
from rankbook._features.audit.on_rank.weights import Weights
from rankbook._features.audit.records import PARAMETER, VALUE, Axes, Log, indexer
from rankbook._rank.compat import tensors

# The error of a float32 norm on a CPU, in units of the last place for each element.
NORM_ERROR = 1e-3
# For the next audited cell. A rank of the lab has none.
config: RunConfig | None = None


class Noise:
    """The same in two runs with one seed, but for its sign."""

    def __init__(self, size: float, seed: int) -> None:
        self.size, self.generator = size, torch.Generator().manual_seed(seed)

    def like(self, tensor: torch.Tensor) -> torch.Tensor:
        dtype = torch.float64 if tensor.dtype == torch.float64 else torch.float32
        drawn = torch.empty(tensor.shape, dtype=dtype, device="cpu")
        return drawn.uniform_(-1.7, 1.7, generator=self.generator).mul_(self.size).to(tensor.device)

    def perturb(self, values: torch.Tensor, cancelling: bool = False) -> None:
        """Where terms cancel, a sum's error goes by the terms and not by the sum."""
        if self.size and values.is_floating_point():
            with tensors.unobserved():
                scale = values.abs()
                if cancelling:
                    scale.addcmul_(scale.sign(), scale.mean()).div_(2)
                values += self.like(values).mul_(scale)

    def perturb_norms(self, given: list[torch.Tensor], norms: list[torch.Tensor]) -> None:
        """A CPU adds a norm's squares up one by one, so its error grows with their number."""
        for tensor, norm in zip(given, norms, strict=False):
            if self.size and (values := reading.readable(norm)) is not None:
                growth = tensor.numel() * NORM_ERROR if values.device.type == "cpu" else 0
                with tensors.unobserved():
                    values *= 1 + math.copysign(
                        max(abs(self.size), growth * reading.spacing(values.float())), self.size
                    )

    def perturbed(self, value: Any) -> Any:
        """A term of a sum. Whole numbers add up exactly."""
        if type(value) not in (torch.Tensor, torch.nn.Parameter) or not value.is_floating_point():
            return value
        with tensors.unobserved():
            if reading.readable(value) is None or value.is_sparse or not value.frac().any():
                return value
            error = (self.like(value) * value).to(value.dtype)
        return value + error


def scramble(values: torch.Tensor) -> None:
    """Change a model's output so much that any metric of it changes."""
    with tensors.unobserved(), torch.inference_mode(values.is_inference()):
        values.data.copy_(-1.3 * values - 0.1)


class ReferenceWeights(Weights):
    whole = True

    def __init__(self, log: Log, config: RunConfig) -> None:
        super().__init__(log)
        self.config, self.noise = config, Noise(config.noise, config.seed)
        # The values that each was left with.
        self.prepared: dict[Tracked, bytes] = {}

    def views(self, number: int) -> dict[int, Axes]:
        return self.config.views.get(number, {})

    def prepare(self, each: Tracked) -> bool:
        given, before = self.config.given.get(each.local_tensor.number), self.prepared.get(each)
        parts = given.parts if given else []
        if not (parts or self.noise.size) or (local := each.values()) is None:
            return False
        if before == reading.sketch(local).tobytes():
            return False
        self._write(each, local, each.values(whole=True) if parts else None, parts)
        if each.local_tensor.kind == PARAMETER:
            self.noise.perturb(local)
        self.prepared[each] = reading.sketch(local).tobytes()
        return True

    def keep(self, each: Tracked, values: torch.Tensor) -> str:
        """Only the run that the tensors are matched by needs their values."""
        matched = self.config.views and each.local_tensor.kind != VALUE
        return "not kept" if matched else super().keep(each, values)

    def _take(self, each: Tracked) -> None:
        given, local = self.config.given.get(each.local_tensor.number), each.values()
        wanted = given and given.parts and local is not None
        if wanted and self.prepared.get(each) != reading.sketch(local).tobytes():  # type: ignore[arg-type]
            label = each.local_tensor.label
            self.log.doubt = f"the reference run did not keep the ranks' values of {label}"
        super()._take(each)

    def _write(self, each: Tracked, local: Any, whole: Any, parts: list[tuple[Axes, str]]) -> None:
        if whole is None or local is None:
            return
        with tensors.unobserved():
            whole = whole.cpu().clone()
            for where, digest in parts:
                values = torch.from_numpy(np.load(Path(self.config.folder, digest)))
                whole[indexer(where, tuple(whole.shape))] = values.to(whole.dtype)
        each.write(local, whole)

    def before_update(self, optimizer: Any, each: Tracked, first: bool) -> None:
        given = self.config.given.get(each.local_tensor.number)
        for key, value in given.state.items() if given and first else ():
            state = optimizer.state[each.held]
            if isinstance(value, list):
                if state.get(key) is None:
                    state[key] = torch.zeros_like(each.held.detach())
                own = state[key]
                self._write(each, each.part_of(own), each.part_of(own, whole=True), value)
            elif isinstance(state.get(key), torch.Tensor):
                state[key].fill_(value)
            else:
                state[key] = _as_torch_keeps(optimizer, each, value)
        self.perturb_gradient(each)

    def perturb_gradient(self, each: Tracked) -> None:
        if self.noise.size and (gradient := each.part_of(each.held.grad)) is not None:
            self.noise.perturb(gradient, cancelling=True)

    @contextlib.contextmanager
    def settled(self, optimizer: Any) -> Iterator[None]:
        """Note the ranks' learning rates beside its own, and use their settings if told to."""
        number, undo = len(self.log.steps) - 1, list[tuple[Any, dict[str, Any]]]()
        wanted = self.config.settings[number : number + 1]
        for group in optimizer.param_groups if wanted else ():
            known = (each for p in group["params"] for each in self.by_held.get(id(p), ()))
            found = (wanted[0].get(each.local_tensor.number) for each in known)
            theirs: dict[str, Any] = next(filter(None, found), {})
            if "lr" in theirs and "lr" in group:
                rates = self.log.rates.setdefault(id(group), [])
                rates.append((number, float(theirs["lr"]), float(group["lr"])))
            if self.config.use_settings:
                undo.append((group, {key: group[key] for key in theirs if key in group}))
                group.update({key: theirs[key] for key in undo[-1][1]})
        try:
            yield
        finally:
            for group, own in undo:
                group.update(own)


def _as_torch_keeps(optimizer: Any, each: Tracked, number: float) -> Any:
    """torch's optimizers keep their numbers in tensors, which the fused ones need on the device."""
    if not type(optimizer).__module__.startswith("torch."):
        return number
    on_device = optimizer.defaults.get("fused") or optimizer.defaults.get("capturable")
    return torch.tensor(float(number), device=each.held.device if on_device else "cpu")
