"""The jobs that work on the agent itself, rather than on the user's variables."""

from typing import TYPE_CHECKING

import torch.distributed as dist

from rankbook._core.devices import BACKENDS
from rankbook._core.protocol import Group, Outcome
from rankbook._rank.recovery.groups import ABORT_TIMEOUT

if TYPE_CHECKING:
    from rankbook._rank.agent import Agent


def connect(
    agent: "Agent", _: Outcome, epoch: int, subgroups: list[Group], count: int
) -> tuple[bool, list[str]]:
    """Build the groups, anew if need be. Returns whether the watcher is on, and any remarks."""
    if agent.models is None:
        agent.groups.connect(epoch)
        for group in subgroups:
            _offer(agent, group, dist.new_group(list(group.members)))
        return False, []
    if agent.streams:
        agent.groups.cut()
        aborts = BACKENDS[agent.groups.spec["backend"]].recovery != "restart"
        if not agent.streams.settles(ABORT_TIMEOUT if aborts else 2):
            raise RuntimeError("a call that cannot be aborted is still on the device")
        agent.streams.forget()
    agent.watcher.reset(epoch)
    agent.groups.rebuild(epoch, subgroups, count)
    for handle, known in agent.groups.known.items():
        _offer(agent, known.group, handle)
    agent.watcher.broken = False
    agent.models.reset()
    if agent.streams and "divergence" not in agent.ignore:
        # The failed cell could not read them, and the next must not be blamed for its changes.
        agent.models.replicas({})
    return True, list(filter(None, [agent.models.warning()]))


def _offer(agent: "Agent", group: Group, handle: object) -> None:
    if group.name.startswith("machine") and agent.names["rank"] in group.members:
        agent.names["local_group"] = agent.namespace["local_group"] = handle


def post_mortem(agent: "Agent", _: Outcome) -> bool:
    """False if the rank has no stopped frames."""
    if agent.frames.traceback is None:
        return False
    with agent.interruptible():
        agent.console.post_mortem(agent.frames.traceback)
    return True


def release(agent: "Agent", _: Outcome) -> None:
    agent.frames.release()
