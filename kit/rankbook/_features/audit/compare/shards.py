"""Explains a difference by what a rank does with its own shard, or its own input, alone."""

import math
from collections import defaultdict

from rankbook._core.text import ranks_label
from rankbook._features.audit.compare.measure import Comparison
from rankbook._features.audit.compare.observations import pools
from rankbook._features.audit.records import DRAW, INPUT, Observation, Place

_WORDS = {"amax": "max", "amin": "min", "linalg_vector_norm": "norm"}


def local_aggregate(
    comparison: Comparison, before: Observation | None = None
) -> tuple[str, Place] | None:
    """A mean or the like that covers one rank's part, and comes `before` that output."""
    log, reference = comparison.logs[0], comparison.references[0]
    seen = [each is before for each in log.steps[0].seen.values()]
    last = seen.index(True) if any(seen) else math.inf
    theirs = defaultdict(set)
    for each in reference.aggregates:
        theirs[each.place, each.name].add(each.over)
    for each in () if reference.ragged else log.aggregates:
        sizes = theirs.get((each.place, each.name), {0})
        if each.used and not each.sent and each.order <= last and min(sizes) > each.over:
            text = (
                f"This line's {_WORDS.get(each.name, each.name)} goes over {each.over:,} elements "
                f"on a rank and over {min(sizes):,} in the reference run, so each rank goes by its "
                "own shard. Reduce its sums over the ranks, or gather its input first."
            )
            return text, each.place
    return None


def unshared_input(comparison: Comparison, step: int) -> tuple[str, Place] | None:
    """Ranks that add up their activations must have computed them from one input."""
    inputs = pools(comparison.logs, step, INPUT).values()
    for pool in (each for each in inputs if each.first.first or not each.first.training):
        for call in comparison.own_calls("all_reduce"):
            adds = call.phase == "forward" and len(call.shape) > 1
            held = len(call.members) > 1 and {*call.members} <= pool.by_rank.keys()
            if not (adds and held and call.shape[:1] == pool.first.shape[:1]):
                continue
            if pool.are_copies(call.members):
                break
            text = (
                f"The model adds up the activations of {ranks_label(call.members)}, but they give "
                "it different inputs. Give them the same batch and the same random seed, or "
                "broadcast what one of them has drawn or sampled."
            )
            draws = pools(comparison.logs, step, DRAW).values()
            own = (each.first.place for each in draws if not each.are_copies(call.members))
            return text, next(own, pool.first.place)
    return None
