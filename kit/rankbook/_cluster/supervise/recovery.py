"""Brings the ranks back to a working group after a failure, and says what that cost."""

from collections.abc import Collection, Mapping

from rankbook._cluster.cluster import Cluster, ClusterError, StuckError
from rankbook._cluster.supervise.repair import repair_models
from rankbook._core.protocol import Death, Registry
from rankbook._core.text import agree, alike, ranks_label

Names = Mapping[int, list[str]]

# Failures after which a recovery gives up. The death of one more rank is not counted as one.
ATTEMPTS = 3
# Seconds that a rank with no job may take to answer.
SILENCE = 30.0


def restart(cluster: Cluster) -> None:
    cluster.kill(cluster.ranks)
    cluster.launch(cluster.ranks)
    cluster.connect([], 1)


def recover(
    cluster: Cluster,
    gone: Collection[int],
    partial: Names,
    suspects: Names,
    failed: Collection[int] = (),
) -> tuple[str, dict[int, Death]]:
    """Replace the ranks that are `gone` and rebuild the groups. No rank may be in a job.

    `failed` are the jobs that were under way. Returns what became of the variables, and the other
    ranks that died meanwhile.
    """
    gone, deaths, failures, why = {*gone}, dict[int, Death](), 0, ""
    while True:
        more = {rank: death for rank, death in cluster.take_deaths().items() if rank not in gone}
        deaths |= more
        gone |= {*cluster.ranks} - {*cluster.engines}
        if vacant := cluster.vacant():
            waits = f"A cell for {ranks_label(vacant)} waits until a machine has joined again."
            return _without(cluster, waits), deaths
        if not cluster.watching and (gone or partial):
            return _restart(cluster, "without the watcher, a group cannot be rebuilt."), deaths
        failures += bool(why and not more)
        if failures == ATTEMPTS:
            return _give_up(cluster, gone, why), deaths
        try:
            remarks = _rebuild(cluster)
        except StuckError as error:
            return _restart(cluster, f"the group could not be rebuilt. {error}"), deaths
        except ClusterError as error:
            cluster.check_alive()
            why = str(error)
        else:
            summary = _summary(cluster, gone, partial) + _suspect_variables(suspects)
            return "\n".join([summary, *remarks, *repair_models(cluster, failed)]), deaths


def _rebuild(cluster: Cluster) -> list[str]:
    cluster.launch([rank for rank in cluster.ranks if rank not in cluster.engines])
    answers: dict[int, Registry | None]
    answers = cluster.ask(cluster.ranks, "resume", timeout=SILENCE, strict=False)
    if silent := {*cluster.ranks} - {*answers}:
        cluster.kill(silent & {*cluster.engines})
        raise ClusterError(f"{ranks_label(silent).capitalize()} did not answer.")
    known = {rank: registry for rank, registry in answers.items() if registry}
    # A group that only some of its members have was half made, or half destroyed.
    groups = {(g.name, g.members): g for registry in known.values() for g in registry.groups}
    held = {r: {(g.name, g.members) for g in registry.groups} for r, registry in known.items()}
    whole = [
        group
        for key, group in groups.items()
        if group.name != "default" and all(key in held[r] for r in group.members if r in held)
    ]
    return cluster.connect(whole, max([1, *(registry.made for registry in known.values())]))


def _restart(cluster: Cluster, why: str) -> str:
    text = f"The ranks were restarted and their variables are lost: {why}"
    try:
        restart(cluster)
    except ClusterError as error:
        cluster.check_alive()
        cluster.kill(cluster.ranks)
        cluster.take_deaths()
        return f"{text}\n{error}\nThe next cell tries again."
    return text


def _without(cluster: Cluster, outlook: str) -> str:
    cluster.send(cluster.ranks, "resume")
    return (
        "The other ranks keep their variables, and cells sent to them alone (-t) can read them. "
        + outlook
    )


def _give_up(cluster: Cluster, gone: Collection[int], why: str) -> str:
    why = why.replace("\n", "\n  ")
    if missing := {*cluster.ranks} - {*cluster.engines}:
        return f"{why}\n" + _without(cluster, f"A cell for {ranks_label(missing)} tries again.")
    cluster.send(cluster.ranks, "resume")
    replaced = f", except on {ranks_label(gone)}" if gone else ""
    return (
        f"The group could not be rebuilt. {why}\nYour variables are kept{replaced}. Cells run "
        "without a group until a rebuild succeeds, which is tried again after each of them."
    )


def _summary(cluster: Cluster, gone: Collection[int], partial: Names) -> str:
    text = "The group was rebuilt and your variables are kept"
    if len(gone) == len(cluster.ranks):
        return "Every rank was replaced, and the new ones have no variables."
    if gone:
        new = "the new rank has" if len(gone) == 1 else "the new ranks have"
        text = f"{ranks_label(gone).capitalize()} {agree('were', gone)} replaced"
        text += f", and {new} no variables. The group was rebuilt and the others keep theirs"
    incomplete = alike(
        {r: ", ".join(names) for r, names in partial.items() if names and r not in gone}
    )
    for names, ranks in incomplete.items():
        text += f"; {names} may hold partial data on {ranks_label(ranks)}"
    return f"{text}."


def _suspect_variables(suspects: Names) -> str:
    if not suspects:
        return ""
    text = "\nThe device kept running after the aborted call, so later results may be wrong"
    named = alike({rank: ", ".join(names) for rank, names in suspects.items() if names})
    places = [f"{names} on {ranks_label(ranks)}" for names, ranks in named.items()]
    return f"{text}: {'; '.join(places)}." if places else f"{text} on {ranks_label(suspects)}."
