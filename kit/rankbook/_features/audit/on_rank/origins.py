"""Notes how each tensor got its values before training: drawn, loaded, or written otherwise."""

import sys
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from rankbook._features.audit.records import DRAWN, EMPTY, LOADED, WRITTEN, WeightOrigin
from rankbook._rank import stacks
from rankbook._rank.compat import tensors

_FILLS = {"fill_", "zero_", "constant_", "zeros_", "ones_"}


class WeightOrigins:
    def __init__(self) -> None:
        self.storages: Any = WeakIdKeyDictionary()
        # How many calls of `load_state_dict` are under way.
        self.loading = 0
        self.has_empty = False

    def of(self, tensor: torch.Tensor) -> WeightOrigin:
        local = tensors.local_part(tensor)
        known = tensors.has_storage(local) and self.storages.get(local.untyped_storage())
        return known or WeightOrigin()

    def mark(self, tensor: Any, origin: WeightOrigin) -> None:
        if isinstance(tensor, torch.Tensor) and tensors.has_storage(tensors.local_part(tensor)):
            self.storages[tensors.local_part(tensor).untyped_storage()] = origin

    def drawn(self, tensor: Any, generator: Any) -> None:
        self.mark(
            tensor, WeightOrigin(DRAWN, (generator or torch.default_generator).initial_seed())
        )

    def written(self, found: list[torch.Tensor]) -> None:
        for tensor in found if self.has_empty else ():
            if self.of(tensor).how == EMPTY:
                self.mark(tensor, WeightOrigin(WRITTEN))

    def follow(self, name: str, given: list[torch.Tensor], made: list[torch.Tensor]) -> None:
        if name in ("copy_", "__setitem__") and len(given) > 1:
            self.mark(given[0], self._copied(given[-1]))
        elif name == "empty_like" and given[0].is_meta:
            self.mark(made[0], WeightOrigin(EMPTY, None, stacks.place(sys._getframe())))
            self.has_empty = True
        elif name in _FILLS or not given or name.endswith("_like") or name.startswith("new_"):
            for tensor in made:
                self.mark(tensor, WeightOrigin(WRITTEN))
        elif made and not (new := self.of(made[0])).how and (old := self.of(given[0])).how:
            # What the user cuts from a larger tensor is no longer a draw of its own.
            cut = old.how == DRAWN and _is_part(given[0]) and stacks.called_by_user(sys._getframe())
            new = old._replace(how=WRITTEN) if cut else old
            for tensor in made:
                self.mark(tensor, new)

    def _copied(self, source: torch.Tensor) -> WeightOrigin:
        origin, frame = self.of(source), sys._getframe()
        if self.loading or stacks.origin(frame).via.library == "checkpoint":
            return origin._replace(how=LOADED)
        if stacks.called_by_user(frame) and (origin.how != DRAWN or _is_part(source)):
            return origin._replace(how=WRITTEN if origin.how else LOADED)
        return origin


def _is_part(tensor: torch.Tensor) -> bool:
    return tensors.has_storage(tensor) and tensor.nbytes < tensor.untyped_storage().nbytes()
