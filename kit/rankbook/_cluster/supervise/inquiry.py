"""Asks the ranks of a hang or a mismatch how they got there, while their frames are intact."""

import contextlib

from rankbook._cluster.cluster import Cluster
from rankbook._diagnose import deadlock, failures
from rankbook._diagnose.hints import UNFINISHED
from rankbook._diagnose.scene import Scene

# Seconds for each of the two rounds. The finding does without a rank that takes longer.
PATIENCE = 5.0


def add_paths(cluster: Cluster, scene: Scene) -> None:
    unfinished = any(UNFINISHED in raised.text for raised in scene.raised.values())
    if not (any(failures.stalled(scene)) or unfinished):
        return
    # The variables of a rank that is still running would change while they are read.
    ranks = [
        rank
        for rank, state in scene.states.items()
        if rank in cluster.engines and rank in scene.sent_to
        if rank in scene.stuck or not state.active
    ]
    channels = {c._sequence.channel for s in scene.states.values() for c in deadlock.blocked_in(s)}
    trails = cluster.ask(ranks, "trail", channels, timeout=PATIENCE, strict=False)
    scene.trails = {rank: trail for rank, trail in trails.items() if trail}
    classes = {key: kind for trail in scene.trails.values() for key, kind in trail.classes.items()}
    # The diagnosis meets the same exception, and reports it.
    with contextlib.suppress(Exception):
        if routes := failures.routes(scene):
            scene.readings = cluster.ask(
                [*scene.trails], "read_forks", routes, classes, timeout=PATIENCE, strict=False
            )
