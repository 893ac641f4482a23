"""Has the ranks reset the models that a failure has left in different states."""

from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING, Any

from rankbook._cluster.cluster import Cluster
from rankbook._cluster.forkserver import place
from rankbook._core.protocol import Job, Outcome, Repair
from rankbook._core.remote import RemoteModule
from rankbook._core.text import ranks_label
from rankbook._diagnose import replicas

if TYPE_CHECKING:
    from rankbook._rank import jobs
else:
    jobs = RemoteModule("rankbook._rank.jobs")

# Seconds that a rank may take to look at its models, or to reset them.
TIMEOUT = 60.0


def repair_models(cluster: Cluster, failed: Collection[int]) -> list[str]:
    """No rank may be in a job. Returns lines on what the user has to do, if anything."""
    outcomes = _run(cluster, jobs.survey, {*failed})
    if trouble := _refuse_on_error(cluster, outcomes):
        return trouble
    surveys = {rank: outcome.value for rank, outcome in sorted(outcomes.items())}
    resets = replicas.resets(surveys)
    advice = replicas.advise(surveys, resets)
    outcomes = _run(cluster, jobs.repair, Repair(resets, advice.spoiled))
    if trouble := _refuse_on_error(cluster, outcomes):
        return trouble
    remarks = {remark for outcome in outcomes.values() for remark in outcome.value}
    return [*sorted(remarks), *advice.lines()]


def _run(cluster: Cluster, function: Callable[..., Any], *arguments: object) -> dict[int, Outcome]:
    job = Job(next(cluster.tokens), function, arguments, place())
    outcomes: dict[int, Outcome]
    outcomes = cluster.ask(list(cluster.engines), "submit", job, timeout=TIMEOUT, strict=False)
    cluster.send([rank for rank, o in outcomes.items() if o.raised or o.broken], "resume")
    return outcomes


def _refuse_on_error(cluster: Cluster, outcomes: Mapping[int, Outcome]) -> list[str]:
    errors = {rank: o.raised.text.strip() for rank, o in outcomes.items() if o.raised}
    errors |= dict.fromkeys({*cluster.engines} - {*outcomes}, "there was no answer")
    if not errors:
        return []
    _run(cluster, jobs.refuse_models)
    return [
        f"The models on {ranks_label(errors)} were not checked ({errors[min(errors)]}). Build "
        "every DDP model, FSDP model and pipeline again on all ranks."
    ]
