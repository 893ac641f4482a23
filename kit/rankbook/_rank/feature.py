"""How a feature gives a rank its observers.

The notebook's process imports this too, so it must not import torch.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rankbook._core.protocol import Cell
    from rankbook._rank.agent import Agent
    from rankbook._rank.observer import Observer


class RankFeature:
    """The part of a `Feature` that the ranks use."""

    # The kind of its findings, by which `start(ignore=...)` turns it off.
    warning = ""

    def install(self, agent: Agent) -> Observer | None:
        """On a watched rank, once: an observer of every cell."""

    def observe(self, agent: Agent, cell: Cell) -> Observer | None:
        """On a rank: an observer of this cell."""
