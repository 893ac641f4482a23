"""Collectives in plain PyTorch, written to be read. They run on a rank, or under torchrun."""

from rankbook.algorithms._along_dim import all_gather, reduce_scatter

__all__ = ["all_gather", "reduce_scatter"]
