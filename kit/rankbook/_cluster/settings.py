"""What a lab is started with."""

from dataclasses import dataclass
from typing import Any

from rankbook._cluster.feature import Feature


@dataclass(frozen=True)
class Settings:
    """The arguments of `start`, checked."""

    ranks: int | None
    backend: str | None
    device: str | None
    seed: int
    env: dict[str, str]
    watch: bool
    ignore: tuple[str, ...]
    preload: tuple[str, ...]
    machines: int = 1
    # Where the other machines reach this one, and what starts `rankbook join` on them.
    address: str = "127.0.0.1"
    launcher: Any = None
    idle_minutes: float = 0
    # Those that are not ignored.
    features: tuple[Feature, ...] = ()
    # PYTHONHASHSEED, from `env` or from the notebook's environment when the lab was started.
    hash_seed: str = ""

    @property
    def hashes_apart(self) -> bool:
        """Whether each rank is to have a hash seed of its own."""
        return self.hash_seed == "random"
