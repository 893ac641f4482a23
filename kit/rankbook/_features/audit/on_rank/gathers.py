"""Follows what a plain gather returned for a tensor with a graph, to see if it reaches a loss."""

from typing import Any, NamedTuple

import torch
from torch.utils.weak import WeakIdKeyDictionary

from rankbook._features.audit.records import Log, Place
from rankbook._rank.padding import is_padded
from rankbook._rank.watch.pending_call import PendingCall

_SPLITS = {"chunk", "split", "unbind", "tensor_split"}
# These take no more from a tensor than its shape, or say that no gradient is meant.
_ENDS = {"detach", "type_as", "view_as", "expand_as", "reshape_as"}


class Detached(NamedTuple):
    place: Place
    op: str
    # While the tensor is the gather's whole result: this rank's position in it, and how many.
    own_shard: tuple[int, int] | None


class Gathers:
    """Only a rank's own shard is followed: a program that puts the original back has a path."""

    def __init__(self, log: Log) -> None:
        self.log = log
        self.detached: Any = WeakIdKeyDictionary()

    def starting(self, pending: PendingCall) -> None:
        call = pending.call
        if not (pending.direct and call.op in ("all_gather", "gather") and pending.inputs):
            return
        place, given = (call.file, call.line), pending.inputs[0]
        plain = given.is_floating_point() and given.numel() and not given.is_sparse
        if plain and (place, call.op) not in self.log.tails and is_padded(pending.inputs[0]):
            self.log.tails.append((place, call.op))
        if given.requires_grad and torch.is_grad_enabled() and pending.outputs:
            own, size = call.members.index(call.rank), len(call.members)
            if len(pending.outputs) == size and pending.listed:
                self.detached[pending.outputs[own]] = Detached(place, call.op, None)
            else:
                self.detached[pending.outputs[0]] = Detached(place, call.op, (own, size))

    def passed(self, name: str, given: list[torch.Tensor], result: Any) -> None:
        """An operator has been given these tensors."""
        origin = next((self.detached[each] for each in given if each in self.detached), None)
        if origin is None or name in _ENDS or name.endswith("_like") or name.startswith("new_"):
            return
        if name in ("__setitem__", "copy_") and given[-1] not in self.detached:
            if given[-1].requires_grad:
                del self.detached[given[0]]
            return
        results = list(result) if isinstance(result, tuple | list) else [result]
        if origin.own_shard and name in _SPLITS and len(results) == origin.own_shard[1]:
            results = [results[origin.own_shard[0]]]
        elif origin.own_shard and name in ("__getitem__", "narrow"):
            # The program picks shards by hand, and may be leaving out its own.
            return
        whole = name in ("view", "reshape", "clone", "contiguous", "flatten")
        for each in results if torch.is_grad_enabled() else ():
            if isinstance(each, torch.Tensor) and each.is_floating_point():
                self.detached[each] = origin if whole else origin._replace(own_shard=None)

    def backward(self, losses: list[torch.Tensor]) -> None:
        for loss in losses:
            if (origin := self.detached.get(loss)) and origin[:2] not in self.log.cuts:
                self.log.cuts.append(origin[:2])
