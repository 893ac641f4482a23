"""Tensor elements as text."""

import math
import re


def short_number(value: complex) -> str:
    """A few characters, for a cell."""
    if isinstance(value, bool):
        return str(value)
    if isinstance(value, complex):
        imaginary = short_number(value.imag)
        return f"{short_number(value.real)}{'' if imaginary[0] == '-' else '+'}{imaginary}j"
    if math.isfinite(value) and 1000 <= abs(value) < 1e8:
        return str(round(value))
    digits = 4 if 10 <= abs(value) < 1000 else 3
    return re.sub(r"e\+?(-?)0*", r"e\1", f"{value:.{digits}g}")


def full_number(value: object) -> str:
    """Every digit that a NumPy scalar holds, for the hover."""
    return str(value).removesuffix(".0")
