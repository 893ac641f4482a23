"""What a check is asked to do."""

from dataclasses import dataclass
from typing import NamedTuple

from rankbook._core.text import ranks_label


@dataclass
class Spec:
    """One machine's flags. The machine fills in those that are empty or 0."""

    backend: str = ""
    # On each machine.
    ranks: int = 0
    machines: int = 1
    machine: int = 0
    # Where machine 0 listens: as it was typed, and its parts.
    url: str = ""
    host: str = ""
    port: int = 0
    timeout: float = 10
    fork: bool = True
    # False if the ranks were counted as GPUs, so that a missing one must fail the check.
    may_share: bool = True
    # Ranks share a device on some machine. All then need the same settings.
    shared: bool = False
    device: str = ""
    address: str = ""

    @property
    def world_size(self) -> int:
        return self.ranks * self.machines

    def ranks_on(self, machine: int) -> range:
        return range(machine * self.ranks, (machine + 1) * self.ranks)


class Attempt(NamedTuple):
    """One pass of fresh ranks through the stages."""

    number: int
    backend: str
    device: str
    env: dict[str, str]
    only_pairs: bool


class CheckError(Exception):
    """The check cannot go on. The arguments are the stage, the text, and any ranks at fault."""


def machines_label(machines: set[int]) -> str:
    return ranks_label(machines).replace("rank", "machine")
