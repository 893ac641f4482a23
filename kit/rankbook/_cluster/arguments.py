"""Reads the arguments that people type, and says what is wrong with them."""

import contextlib
import operator
import os
import re
import secrets
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rankbook._cluster import limits
from rankbook._cluster.feature import Feature
from rankbook._cluster.forkserver import forks
from rankbook._cluster.settings import Settings
from rankbook._core import network
from rankbook._core.text import ranks_label

_SPAN = re.compile(r"(\d+)[-–](\d+)")


def settings(
    features: Sequence[Feature],
    ranks: int | None = None,
    backend: str | None = None,
    device: Any = None,
    seed: int | None = None,
    env: Mapping[str, object] | None = None,
    watch: bool = True,
    ignore: Iterable[str] = (),
    preload: Iterable[str] = (),
    machines: int = 1,
    address: str | None = None,
    launcher: Any = None,
) -> Settings:
    kinds = tuple(kind.lower() for kind in _names(ignore))
    warnings = [str(feature.warning) for feature in features if feature.warning]
    warnings += [str(kind) for feature in features for kind in feature.kinds]
    if unknown := [kind for kind in kinds if kind not in warnings]:
        raise ValueError(f"{unknown[0]!r} cannot be ignored. Choose from {', '.join(warnings)}.")
    # Defaults from the administrator of a shared machine.
    if ranks is None and (default := _number("RANKBOOK_RANKS", int)):
        ranks = int(default) * machines
    if device is None and backend is None:
        device = os.environ.get("RANKBOOK_DEVICE", "").strip() or None
    if threads := _number("RANKBOOK_THREADS", int):
        env = {"OMP_NUM_THREADS": threads, **(env or {})}
    devices = device if isinstance(device, list | tuple | range) else [device]
    seed = secrets.randbelow(2**31) if seed is None else operator.index(seed)
    if not -(2**62) < seed < 2**62:
        raise ValueError(f"The seed {seed} is too large for torch.")
    if not isinstance(machines, int) or machines < 1:
        raise ValueError(f"machines must be a whole number from 1, not {machines!r}.")
    if machines == 1 and (address or launcher):
        raise ValueError("address and launcher are for several machines: pass machines= too.")
    variables = {str(name): str(value) for name, value in (env or {}).items()}
    if "PYTHONHASHSEED" in variables:
        variables["PYTHONHASHSEED"] = variables["PYTHONHASHSEED"].strip().lower()
    hash_seed = (os.environ | variables).get("PYTHONHASHSEED", "")
    sharing = forks() and hash_seed != "random"
    return Settings(
        None if ranks is None else limits.check_ranks(ranks, sharing, machines),
        backend,
        None if device is None else ",".join(map(str, devices)),
        seed,
        variables,
        bool(watch),
        kinds,
        _names(preload),
        machines,
        network.own_address(address) if machines > 1 else network.LOOPBACK,
        launcher,
        _number("RANKBOOK_IDLE_MINUTES", float),
        tuple(feature for feature in features if feature.warning not in {*kinds} - {""}),
        hash_seed,
    )


def _number(variable: str, kind: type[int] | type[float]) -> float:
    """0 if the variable is not set."""
    text = os.environ.get(variable, "").strip() or "0"
    with contextlib.suppress(ValueError):
        if 0 <= kind(text) < 1e6:
            return kind(text)
    whole = "whole " if kind is int else ""
    raise ValueError(f"{variable} must be a positive {whole}number, not {text!r}.")


def _names(given: Iterable[str]) -> tuple[str, ...]:
    return tuple(n.strip() for n in (given.split(",") if isinstance(given, str) else given) if n)


def targets(on: Any, world_size: int, of: str = "lab") -> tuple[int, ...]:
    """Ranks from a number, a collection, a slice, or text such as '0', '1,3', '0-2' or '::2'."""
    everyone = range(world_size)
    if on is None:
        return tuple(everyone)
    try:
        if isinstance(on, str):
            chosen = _parse(on, everyone)
        elif isinstance(on, slice):
            chosen = list(everyone[on])
        else:
            chosen = [everyone[rank] for rank in (on if isinstance(on, Iterable) else [on])]
    except (IndexError, TypeError, ValueError):
        chosen = []
    if not chosen:
        raise ValueError(
            f"{on!r} does not name ranks of this {of}, which has {ranks_label(everyone)}. "
            "Write, for example, 0 or 0,1 or 0:2."
        )
    return tuple(sorted(set(chosen)))


def _parse(text: str, everyone: range) -> list[int]:
    text = text.strip().strip("'\"").lower()
    if text == "all":
        return list(everyone)
    if text.startswith("range("):
        return [everyone[rank] for rank in range(*map(int, text[6:-1].split(",")))]
    chosen: list[int] = []
    for part in re.sub(r"\s*([:,])\s*", r"\1", text.strip("[]() ,")).replace(",", " ").split():
        if span := _SPAN.fullmatch(part):
            chosen += [everyone[rank] for rank in range(int(span[1]), int(span[2]) + 1)]
        elif ":" in part:
            chosen += everyone[slice(*(int(n) if n else None for n in part.split(":")))]
        else:
            chosen.append(everyone[int(part)])
    return chosen
