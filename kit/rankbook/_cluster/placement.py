"""Which machine and device each rank gets, and the settings that it starts with."""

from typing import Any

from rankbook._cluster.forkserver import hash_seed
from rankbook._cluster.settings import Settings
from rankbook._core import devices
from rankbook._core.protocol import Group, RankPlacement


class Placement:
    """Every machine has the same number of ranks, numbered consecutively."""

    def __init__(self, settings: Settings, machine: devices.Machine) -> None:
        self.settings = settings
        each = settings.ranks and settings.ranks // settings.machines
        local = devices.choose(each, settings.backend, settings.device, machine)
        self.each = len(local.devices)
        self.plan = local._replace(devices=local.devices * settings.machines)

    def check(self, name: str, machine: devices.Machine) -> None:
        """Another machine must have the same devices as the notebook's ranks use."""
        device = ",".join(dict.fromkeys(self.plan.devices))
        try:
            devices.choose(self.each, self.plan.backend, device, machine)
        except ValueError as error:
            raise ValueError(f"On {name}: {error}") from None

    def machine_of(self, rank: int) -> int:
        return rank // self.each

    def ranks_on(self, number: int) -> tuple[int, ...]:
        return tuple(range(number * self.each, (number + 1) * self.each))

    def groups(self) -> list[Group]:
        """Each machine's `local_group`, if there are several."""
        numbers = range(self.settings.machines) if self.settings.machines > 1 else ()
        backend = self.plan.backend
        return [Group(f"machine{n}", self.ranks_on(n), backend, None, "local") for n in numbers]

    def spec(self, rank: int, host: dict[str, Any], store: tuple[str, int]) -> RankPlacement:
        settings, size = self.settings, len(self.plan.devices)
        number, local_rank = divmod(rank, self.each)
        device, indices = self.plan.on_ranks[rank], self.plan.indices
        defaults = {"OMP_NUM_THREADS": str(max(host["cores"] // self.each, 1))}
        for backend in devices.BACKENDS.values():
            defaults |= backend.env
            if backend.interface_variable:
                defaults[backend.interface_variable] = host["interface"]
        env: dict[str, object] = {
            "RANK": rank,
            # Scripts take it for the index of their device.
            "LOCAL_RANK": device.partition(":")[2] or local_rank,
            "GROUP_RANK": number,
            "WORLD_SIZE": size,
            "LOCAL_WORLD_SIZE": self.each,
            "GROUP_WORLD_SIZE": settings.machines,
            "ROLE_NAME": "default",
            "ROLE_RANK": rank,
            "ROLE_WORLD_SIZE": size,
            "MASTER_ADDR": store[0],
            "MASTER_PORT": store[1],
            # As under torchrun, the store is already being served.
            "TORCHELASTIC_USE_AGENT_STORE": True,
            # By this one, libraries know that the ranks have been launched for them.
            "TORCHELASTIC_RUN_ID": f"rankbook-{store[1]}",
            "TORCHELASTIC_RESTART_COUNT": 0,
            "TORCHELASTIC_MAX_RESTARTS": 0,
        }
        if settings.hashes_apart:
            env["PYTHONHASHSEED"] = hash_seed(settings, rank)
        if self.plan.shared:
            backend = devices.BACKENDS[self.plan.backend]
            defaults |= backend.sharing
            env |= backend.own_host(rank)
        return {
            "rank": rank,
            "local_rank": local_rank,
            "world_size": size,
            "remote": number > 0,
            "device": device,
            "visible": [] if indices == [*range(len(indices))] else indices,
            "backend": self.plan.backend,
            "seed": settings.seed,
            "hash_seed": hash_seed(settings, rank),
            "watch": settings.watch,
            "store": store,
            "env": {name: str(value) for name, value in env.items()},
            "defaults": defaults,
        }
