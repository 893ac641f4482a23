"""Turns a call's arguments into its record, and into what its members must agree on."""

import math
from functools import lru_cache
from typing import Any

import torch

from rankbook._core.records import Call
from rankbook._core.text import ranks_label
from rankbook._rank.compat.dispatcher import Request
from rankbook._rank.compat.tensors import as_given
from rankbook._rank.snapshots import dtype_name


def describe(request: Request, call: Call) -> None:
    """Fill in the fields of `call` that come from its arguments."""
    call.reduce_op = request.reduce_op()
    op, members = call.op, call.members
    if op == "barrier":
        call._signature = "monitored barrier" if request.operator.monitored else "barrier"
        return
    # The member's own tensors: its outputs for a scatter, and otherwise its inputs.
    scatters = op in ("scatter", "reduce_scatter", "recv")
    tensors = [*map(as_given, request.outputs if scatters else request.inputs)]
    shown = [*map(as_given, request.inputs)] if op == "reduce_scatter" else tensors
    for tensor in shown:
        count = tensor.numel()
        call._count += count
        call.nbytes += count * tensor.element_size()
    if shown:
        first = shown[0]
        call.shape, call.dtype = tuple(first.shape), dtype_name(first)
        call.device = "cpu" if first.is_cpu else str(first.device)
    # A rank outside the group is left for torch to refuse.
    if (root := request.get("root_rank")) is not None and 0 <= root < len(members):
        call.root = members[root]
    if op in ("send", "recv"):
        peer = request.get("dst" if op == "send" else "src")
        if peer is not None:
            # gloo does not check this, and waits where nothing can free it.
            if not 0 <= peer < len(members):
                raise ValueError(
                    f"{op} names rank {peer}, but the group has {ranks_label(members)}."
                )
            call.peer = members[peer]
        # Receiving into another shape is a common way to flatten or unflatten.
        call._signature = f"{call._count} {call.dtype} values"
        return

    listed = request.operator.listed
    if op == "all_to_all":
        call.splits, call._splits = _splits(request, len(members))
        agreed = f" {call.dtype}"
    else:
        if listed:
            # NCCL lets the members' shards differ, as long as all list the same ones.
            shards = [as_given(t) for t in (request.inputs if scatters else request.outputs)]
            if len({shard.shape for shard in shards}) > 1:
                tensors = shards
        agreed = ""
        for tensor in tensors:
            agreed += _label(tensor.dtype, tensor.shape, tensor.layout)
    # gloo moves data differently for the list forms of these two, so the forms do not mix.
    form = " in list form" if listed and op != "all_gather" else ""
    call._signature = f"{op}{form} of{agreed} {call.reduce_op} {call.root}"


@lru_cache(maxsize=1024)
def _label(dtype: torch.dtype, shape: torch.Size, layout: torch.layout) -> str:
    kind = "" if layout is torch.strided else "sparse "
    return f" {kind}{str(dtype).removeprefix('torch.')}{list(shape)}"


def _splits(request: Request, size: int) -> tuple[Any, Any]:
    """What is sent to each member and expected from each: in rows, and in elements."""

    def of(tensors: list[torch.Tensor], name: str) -> list[tuple[int, int]]:
        tensors = [as_given(tensor) for tensor in tensors]
        if request.operator.listed:
            return [((*tensor.shape, 1)[0], tensor.numel()) for tensor in tensors]
        length, *rest = tensors[0].shape or (1,)
        if rows := request.get(name):
            return [(count, count * math.prod(rest)) for count in rows]
        return [(length // size, tensors[0].numel() // size)] * size

    sides = of(request.inputs, "input_split_sizes"), of(request.outputs, "output_split_sizes")
    if any(len(side) != size for side in sides):
        return None, None
    rows, elements = zip(*(zip(*side, strict=True) for side in sides), strict=True)
    return rows, elements
