"""Fewer bars than there are labels: layers that are alike share one, and the least go together."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any

OTHERS = "others"
# Layers are alike if none sends more than this many times what another does.
_ALIKE = 1.25
_NUMBER = re.compile(r"\b\d+\b")


def sums(labels: Iterable[Any], values: Iterable[Any]) -> Counter[Any]:
    found: Counter[Any] = Counter()
    for label, value in zip(labels, values, strict=True):
        found[label] += value
    return found


def fold(
    labels: list[str], sizes: list[float], most: int, *, layers: bool
) -> tuple[list[str], dict[str, float]]:
    """The new labels, of which at most `most` differ. Also each bar whose layers send more than
    the usual one of their name, with the factor."""
    own, names, outliers = sums(labels, sizes), dict[str, str](), dict[str, float]()
    families: dict[str, list[str]] = defaultdict(list)
    for label in own if layers and len(own) > most else ():
        families[_NUMBER.sub("*", label)].append(label)
    for pattern, family in families.items():
        groups: list[list[str]] = []
        for label in sorted(family, key=own.__getitem__):
            if not groups or own[label] > _ALIKE * own[groups[-1][0]]:
                groups.append([])
            groups[-1].append(label)
        usual = max(groups, key=len)
        for group in groups:
            name = group[0]
            if len(group) > 1:
                first = min(group, key=lambda label: [*map(int, _NUMBER.findall(label))])
                name = pattern if group is usual else f"{first} and {len(group) - 1} alike"
            names |= dict.fromkeys(group, name)
            if len(usual) > 1 and own[group[0]] > own[usual[-1]] > 0:
                outliers[name] = own[group[0]] / own[usual[len(usual) // 2]]
    labels = [names.get(label, label) for label in labels]
    order = [label for label, _ in sums(labels, sizes).most_common()]
    if len(order) > most:
        first_few = [label for label in order if label in outliers][: most // 3]
        order = [*dict.fromkeys(first_few + order)][: most - 1]
    kept = {label: times for label, times in outliers.items() if label in order}
    return [label if label in order else OTHERS for label in labels], kept
