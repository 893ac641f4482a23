"""Brings the ranks back to a working group after a failure, and says what that cost."""

from collections.abc import Collection, Mapping

from rankbook._cluster.cluster import Cluster, ClusterError
from rankbook._core.protocol import Group
from rankbook._core.text import alike, ranks_label
from rankbook._diagnose.scene import agree

Names = Mapping[int, list[str]]


def restart(cluster: Cluster) -> None:
    cluster.kill(cluster.ranks)
    cluster.launch(cluster.ranks)
    cluster.connect([], 1)


def recover(cluster: Cluster, gone: Collection[int], partial: Names, suspects: Names) -> str:
    """Replace the ranks that are `gone` and rebuild the groups. No rank may be in a job."""
    if cluster.join_server and (vacant := cluster.vacant()):
        cluster.send(cluster.ranks, "resume")
        return (
            "The other ranks keep their variables, and cells sent to them alone (-t) can read "
            f"them. A cell for {ranks_label(vacant)} waits until a machine has joined again."
        )
    gone = {*gone, *(rank for rank in cluster.ranks if rank not in cluster.engines)}
    why = "without the watcher a group cannot be repaired in place"
    if cluster.watching or not (gone or partial):
        try:
            remarks = _heal(cluster, gone)
        except ClusterError as error:
            if cluster.lost:
                raise
            why = f"the group could not be rebuilt ({str(error).rstrip('.')})"
        else:
            return " ".join([_account(cluster, gone, partial) + _doubts(suspects), *remarks])
    restart(cluster)
    return f"The ranks were restarted and their variables are lost: {why}."


def _heal(cluster: Cluster, gone: Collection[int]) -> list[str]:
    survivors = [rank for rank in cluster.ranks if rank not in gone]
    known: dict[int, tuple[list[Group], int]] = cluster.ask(survivors, "resume", timeout=30)
    cluster.launch(gone)
    # A group that only some of its members have was half made, or half destroyed.
    groups = {(g.name, g.members): g for registered, _ in known.values() for g in registered}
    held = {r: {(g.name, g.members) for g in registered} for r, (registered, _) in known.items()}
    whole = [
        group
        for key, group in groups.items()
        if group.name != "default" and all(key in held[r] for r in group.members if r in held)
    ]
    return cluster.connect(whole, max([1, *(count for _, count in known.values())]))


def _account(cluster: Cluster, gone: Collection[int], partial: Names) -> str:
    text = "The group was rebuilt and your variables are kept"
    if len(gone) == len(cluster.ranks):
        return "Every rank was replaced, and the new ones have no variables."
    if gone:
        new = "the new rank has" if len(gone) == 1 else "the new ranks have"
        text = agree(f"{ranks_label(gone).capitalize()} {{was}} replaced", list(gone))
        text += f", and {new} no variables. The group was rebuilt and the others keep theirs"
    spoiled = alike(
        {r: ", ".join(names) for r, names in partial.items() if names and r not in gone}
    )
    for names, ranks in spoiled.items():
        text += f"; {names} may hold partial data on {ranks_label(ranks)}"
    return f"{text}."


def _doubts(suspects: Names) -> str:
    if not suspects:
        return ""
    text = "\nThe device ran on past the aborted call, so what was computed after it is suspect"
    named = alike({rank: ", ".join(names) for rank, names in suspects.items() if names})
    places = [f"{names} on {ranks_label(ranks)}" for names, ranks in named.items()]
    return f"{text}: {'; '.join(places)}." if places else f"{text} on {ranks_label(suspects)}."
