"""How fast a device multiplies matrices. docs/rules.md gives the sources of the table."""

import contextlib
import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

EFFICIENCY = 0.4
PRECISIONS = {
    "8": "float8",
    "16": "16-bit floats",
    "tf32": "TF32",
    "32": "float32",
    "64": "float64",
}
# TFLOP/s of the SXM versions without sparsity, in the order of `PRECISIONS`. An A100 has no float8.
_PEAKS = {
    "A100": (312, 312, 156, 19.5, 19.5),
    "H100": (1979, 989, 495, 67, 67),
    "H200": (1979, 989, 495, 67, 67),
    "B200": (4500, 2250, 1100, 75, 37),
}
_NAME = re.compile(r"(?:nvidia)?([ahb]\d00)(?:sxm\d?|\d+gi?b?|hbm\de?)*")
_RATE = re.compile(r"([\d.]+(?:e\+?\d+)?)(?:([gtp]?)flop(?:/?s)?)?")


class Speed(NamedTuple):
    # Empty for a number, which holds for every precision.
    name: str
    # FLOP/s by precision.
    peaks: Mapping[str, float]
    efficiency: float

    def seconds(self, flops: Mapping[str, int]) -> float:
        return sum(count / self.peaks[key] for key, count in flops.items()) / self.efficiency


def speed(given: Any, efficiency: Any) -> Speed:
    text, share = re.sub(r"[\s_-]|,(?=\d{3})", "", str(given).lower()), _share(efficiency)
    if (named := _NAME.fullmatch(text)) and (name := named[1].upper()) in _PEAKS:
        peaks = zip(PRECISIONS, _PEAKS[name], strict=True)
        return Speed(name, {key: 1e12 * peak for key, peak in peaks}, share)
    with contextlib.suppress(ValueError):
        if not str(given).strip().startswith("-") and (rate := _RATE.fullmatch(text)):
            number, prefix = float(rate[1]), rate[2]
            if prefix is None:
                prefix = "t" * (number < 1e6)
            if 0 < (peak := number * {"": 1, "g": 1e9, "t": 1e12, "p": 1e15}[prefix]) < math.inf:
                return Speed("", dict.fromkeys(PRECISIONS, peak), share)
    raise ValueError(
        f"speed must be one of {', '.join(_PEAKS)}, or a device's peak in TFLOP/s such as 989, "
        f"not {given!r}."
    )


def _share(given: Any) -> float:
    with contextlib.suppress(ValueError):
        text = str(EFFICIENCY if given is None else given).strip()
        if 0 < (share := float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)) <= 1:
            return share
    raise ValueError(
        f'efficiency must be a share of the peak, such as 0.4 or "40%", not {given!r}.'
    )
