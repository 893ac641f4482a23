"""Turns the arguments of `explore`, as people type them, into the values of its controls."""

import operator
import re
from collections.abc import Iterable, Sequence
from typing import Any

from rankbook._cluster.session import Session, current
from rankbook._core.devices import Option
from rankbook._core.ops import REDUCTIONS, find_op
from rankbook._core.refusals import plainly
from rankbook._features import FEATURES
from rankbook._features.explorer import sessions
from rankbook._features.explorer.choice import BUILT_IN, DTYPES, FILLS, algorithms, choose
from rankbook._features.explorer.run import run
from rankbook._features.explorer.widget import Explorer
from rankbook._notebook.start import start
from rankbook._plot.theme import Figure


@plainly
def explore(
    *,
    backend: str | None = None,
    op: str = "all_reduce",
    shape: int | str | Sequence[int] = (8,),
    ranks: int | None = None,
    device: str | None = None,
    dtype: object = "float32",
    reduce_op: object = "SUM",
    root: int = 0,
    dim: int = 0,
    fill: str = "count",
    async_op: bool = False,
    iterations: int = 1,
    algorithm: str = BUILT_IN,
    controls: bool = True,
) -> Explorer | Figure:
    """Widgets that run one collective on real ranks and draw it. The arguments set the controls.

    Uses the current lab, or starts one. A backend or a rank count other than the lab's runs in a
    private lab, and in either case the variables on your ranks are left alone. With
    `controls=False` it returns the figure alone.
    """
    op = find_op(op).name
    algorithm = str(algorithm).strip().removesuffix(f"_{op}")
    values = {
        "op": op,
        "algorithm": _pick(f"{op} algorithm", algorithm, algorithms(op)),
        "shape": shape if isinstance(shape, str) else _shape_text(shape),
        "dtype": _pick("dtype", dtype, DTYPES),
        "reduce_op": _pick("reduce op", reduce_op, REDUCTIONS),
        "root": _whole("root", root),
        "dim": _whole("dim", dim),
        "fill": _pick("fill", fill, FILLS),
        "async_op": _switch("async_op", async_op),
        "iterations": _whole("iterations", iterations),
    }
    controls = _switch("controls", controls)
    if ranks is not None and (ranks := _whole("ranks", ranks)) < 1:
        raise ValueError(f"ranks must be at least 1, not {ranks}.")
    session = current() or start(ranks, backend=backend, device=device)._session
    option = _pick_backend(session, backend, device)
    values |= {"backend": option, "ranks": session.world_size if ranks is None else ranks}
    if controls:
        return Explorer(values, session.options(), FEATURES)
    choice = choose(values)
    try:
        return run(sessions.get(choice.ranks, option, FEATURES), choice).figure
    finally:
        sessions.release()


def _whole(what: str, value: Any) -> int:
    try:
        return int(value) if isinstance(value, str) else operator.index(value)
    except (TypeError, ValueError):
        raise ValueError(f"{what} must be a whole number, not {value!r}.") from None


def _switch(what: str, value: object) -> bool:
    word = str(value).strip().lower()
    if word not in ("true", "1", "false", "0", "none"):
        raise ValueError(f"{what} must be True or False, not {value!r}.")
    return word in ("true", "1")


def _shape_text(shape: object) -> str:
    return (", ".join(map(str, shape)) or "()") if isinstance(shape, Sequence) else str(shape)


def _pick(what: str, value: object, options: Iterable[str]) -> str:
    """The option that `value` names, in any case, with or without 'torch.' or 'ReduceOp.'."""
    names = {re.sub("[ _-]", "", option.lower()): option for option in options}
    name = re.sub("[ _-]", "", str(value).strip().lower().rpartition(".")[2])
    if name not in names:
        raise ValueError(f"There is no {what} {value!r}. Choose from {', '.join(names.values())}.")
    return names[name]


def _pick_backend(session: Session, backend: str | None, device: str | None) -> Option:
    """Of the pairs that fit, one that can run, and then the one most like the lab's."""
    options = session.options()
    if backend is not None:
        backend = _pick("backend", backend, (option.backend for option in options))
    if device is not None:
        device = _pick("device", device, (option.device for option in options))
    asked = [o for o in options if backend in (None, o.backend) and device in (None, o.device)]
    if not asked:
        raise ValueError(f"{backend} does not run on {device}. Leave one of the two out.")
    return max(
        asked,
        key=lambda o: (not o.reason, o.device == session.device, o.backend == session.backend),
    )
