"""What only the reference does: it starts from the ranks' values, and measures its own rounding."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from rankbook._features.audit.on_rank import reading
from rankbook._features.audit.on_rank.weights import Tracked, Weights
from rankbook._features.audit.records import PARAMETER, Axes, Log, RunConfig, indexer
from rankbook._rank.compat import tensors

# For the next audited cell. A rank of the lab has none.
config: RunConfig | None = None


class Noise:
    """The same in two runs with one seed, but for its sign."""

    def __init__(self, size: float, seed: int) -> None:
        self.size, self.generator = size, torch.Generator().manual_seed(seed)

    def like(self, tensor: torch.Tensor) -> torch.Tensor:
        dtype = torch.float64 if tensor.dtype == torch.float64 else torch.float32
        drawn = torch.empty(tensor.shape, dtype=dtype, device="cpu")
        return drawn.uniform_(-1.7, 1.7, generator=self.generator).to(tensor.device) * self.size

    def perturb(self, values: torch.Tensor, cancelling: bool = False) -> None:
        """Where terms cancel, a sum's error goes by the terms and not by the sum."""
        if self.size and values.is_floating_point():
            with tensors.unobserved():
                scale = values.abs()
                if cancelling:
                    scale = (scale + scale.mean() * (scale > 0)) / 2
                values += self.like(values) * scale

    def perturbed(self, value: Any) -> Any:
        """A term of a sum. Whole numbers add up exactly."""
        if type(value) not in (torch.Tensor, torch.nn.Parameter) or not value.is_floating_point():
            return value
        with tensors.unobserved():
            if reading.readable(value) is None or value.is_sparse or not value.frac().any():
                return value
            error = (self.like(value) * value).to(value.dtype)
        return value + error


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
        if not (parts or self.noise.size) or (local := reading.readable(each.tensor)) is None:
            return False
        if before == reading.sketch(local).tobytes():
            return False
        self._write(each.tensor, parts)
        if each.local_tensor.kind == PARAMETER:
            self.noise.perturb(local)
        self.prepared[each] = reading.sketch(local).tobytes()
        return True

    def _take(self, each: Tracked) -> None:
        given, local = (
            self.config.given.get(each.local_tensor.number),
            reading.readable(each.tensor),
        )
        kept = local is None or self.prepared.get(each) == reading.sketch(local).tobytes()
        if given and given.parts and not kept:
            self.log.doubt = (
                f"the reference did not keep the ranks' values of {each.local_tensor.label}"
            )
        super()._take(each)
        if self.config.views and each.local_tensor.digest:
            reading.stash.pop(each.local_tensor.digest, None)

    def _write(self, tensor: Any, parts: list[tuple[Axes, str]]) -> None:
        whole, local = reading.readable(tensor, True), reading.readable(tensor)
        if not parts or whole is None or local is None:
            return
        axes = reading.shard_axes(tensor) if reading.is_dtensor(tensor) else ()
        with tensors.unobserved():
            whole = whole.cpu().clone()
            for where, digest in parts:
                values = torch.from_numpy(np.load(Path(self.config.folder, digest)))
                whole[indexer(where, tuple(whole.shape))] = values.to(whole.dtype)
            local.data.copy_(reading.part(whole, axes))

    def before_update(self, optimizer: Any, each: Tracked, first: bool) -> None:
        given = self.config.given.get(each.local_tensor.number)
        state = optimizer.state.get(each.tensor, {})
        for key, value in given.state.items() if given and first else ():
            if key not in state:
                self.log.doubt = "the ranks' optimizer had taken steps that the reference's had not"
            elif isinstance(value, list):
                self._write(state[key], value)
            elif isinstance(state[key], torch.Tensor):
                state[key].fill_(value)
            else:
                state[key] = value
        self.perturb_gradient(each.tensor)

    def perturb_gradient(self, tensor: Any) -> None:
        if self.noise.size and (gradient := reading.readable(tensor.grad)) is not None:
            self.noise.perturb(gradient, cancelling=True)

    @contextlib.contextmanager
    def settled(self, optimizer: Any) -> Iterator[None]:
        """With joined batches an epoch has the ranks' steps, so it needs their schedule too."""
        number, undo = len(self.log.steps) - 1, list[tuple[Any, dict[str, Any]]]()
        wanted = self.config.settings[number : number + 1] if self.log.joined else []
        for group in optimizer.param_groups if wanted else ():
            known = [self.tracked[id(p)] for p in group["params"] if id(p) in self.tracked]
            found = (wanted[0].get(each.local_tensor.number) for each in known)
            theirs: dict[str, Any] = next(filter(None, found), {})
            changed = {
                key: group[key] for key in theirs if group.get(key, theirs[key]) != theirs[key]
            }
            if "lr" in theirs and "lr" in group:
                rates = self.log.rates.setdefault(id(group), [])
                rates.append((float(theirs["lr"]), float(group["lr"])))
            undo.append((group, changed))
            group.update({key: theirs[key] for key in changed})
            self.log.given_settings |= bool(changed)
        try:
            yield
        finally:
            for group, changed in undo:
                group.update(changed)
