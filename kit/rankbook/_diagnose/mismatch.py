"""The rule by which calls with the same sequence number match or not.

The guard applies it to live calls, and `rankbook explain` to recorded ones.
"""

from collections.abc import Sequence

from rankbook._core.records import Call

# For all_to_all: the elements that a rank sends to each member, and those it expects from each.
Splits = Sequence[Sequence[int]]


def terms(call: Call) -> tuple[str, ...]:
    """What the members must agree on: the signature and, under FSDP2, the unit's name and age."""
    unit = call._unit
    return (call._signature, unit.name, str(unit.age)) if unit else (call._signature,)


def terms_differ(mine: Sequence[str], theirs: Sequence[str]) -> bool:
    """A unit's name or its age may differ between ranks for a good reason, but not both."""
    return mine[0] != theirs[0] or sum(map(str.__ne__, mine[1:], theirs[1:])) == 2


def splits_differ(me: int, mine: Splits, other: int, theirs: Splits) -> bool:
    """Whether one of two members expects something else than the other sends.

    `me` and `other` are their ranks within the group, and may be the same.
    """
    return mine[0][other] != theirs[1][me] or mine[1][other] != theirs[0][me]
