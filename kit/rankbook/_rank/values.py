"""Jobs that move the user's values between a rank and the notebook."""

from __future__ import annotations

from typing import Any

import torch

from rankbook._core import wire
from rankbook._core.protocol import RANK_NAMES


class Missing:
    """The expression's name is not defined on this rank."""


def evaluate(namespace: dict[str, Any], expression: str) -> Any:
    try:
        return eval(expression.strip(), namespace)
    except NameError:
        return Missing


def pull(namespace: dict[str, Any], expression: str) -> wire.Packed | None:
    value = evaluate(namespace, expression)
    if isinstance(value, torch.nn.parallel.DistributedDataParallel):
        raise TypeError(
            f"A DDP model belongs to its process group. Pull `{expression}.module` instead."
        )
    return None if value is Missing else wire.dumps(value)


def push(namespace: dict[str, Any], name: str, data: wire.Packed) -> None:
    names = {key: namespace[key] for key in RANK_NAMES if key in namespace}
    namespace[name] = wire.loads(data, {"device": "cpu"} | names)
