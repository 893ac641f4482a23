"""Has a new group's members meet in Python first: nothing frees a rank from gloo's rendezvous."""

from rankbook._engine import clock
from rankbook._engine.flight import Flight, Stopped
from rankbook._engine.internals import world
from rankbook._engine.watcher import Watcher
from rankbook._protocol import Group
from rankbook._records import Call, Channel


class Meetings:
    def __init__(self, watcher: Watcher) -> None:
        self.watcher = watcher
        # The last group that this rank made, which ranks outside it may still have to make.
        self.last: Call | None = None

    def before(self, group: Group, local: bool) -> None:
        """`local` says that only the members make the group."""
        watcher = self.watcher
        if watcher.exempt or group.backend == "fake":
            return
        default = group.name == world.DEFAULT
        call, _ = watcher.record("init_process_group" if default else "new_group", group)
        call._signature = f"{call.op} {list(group.members)} {group.backend}"
        watcher.enter(call, Channel(f"new {group.name if local else 'group'}"))
        self._count(call, "all", 1)
        if watcher.rank in group.members:
            self._count(call, "members", 1)
            self._await(call, "members", len(group.members))
        call.end = clock.now()
        if not local:
            self.last = call

    def await_outsiders(self, world_size: int) -> None:
        """A rank that skips the making of a group it is not in will misname every later group."""
        call, self.last = self.last, None
        if call:
            call._awaits = tuple(range(world_size))
            self._await(call, "all", world_size)

    def _count(self, call: Call, who: str, add: int) -> int:
        guard, (channel, number) = self.watcher.guard, call._slot
        return guard.store.add(f"{guard.epoch}/{channel.group}/{number}/{who}", add)

    def _await(self, call: Call, who: str, wanted: int) -> None:
        def wait(pause: float = 0.001) -> None:
            while self._count(call, who, 0) < wanted:
                if self.watcher.stopping.wait(pause):
                    raise Stopped
                pause = min(2 * pause, 0.05)

        self.watcher.block(Flight(call, [], []), None, wait)
