"""Collectives in plain PyTorch, written to be read. They run on a rank, or under torchrun."""

from rankbook.algorithms._along_dim import all_gather, reduce_scatter
from rankbook.algorithms._doubling import halving_doubling_all_reduce, recursive_doubling_all_reduce
from rankbook.algorithms._ring import ring_all_gather, ring_all_reduce, ring_reduce_scatter
from rankbook.algorithms._tree import tree_all_reduce

__all__ = [
    "all_gather",
    "halving_doubling_all_reduce",
    "recursive_doubling_all_reduce",
    "reduce_scatter",
    "ring_all_gather",
    "ring_all_reduce",
    "ring_reduce_scatter",
    "tree_all_reduce",
]
