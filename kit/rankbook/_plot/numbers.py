"""Tensor elements as text."""

import math
import re

ROUNDED = "Some numbers are rounded. Hover for more digits."


def short_number(value: complex) -> str:
    """A few characters, for a cell."""
    if isinstance(value, bool):
        return str(value)
    if isinstance(value, complex):
        imaginary = short_number(value.imag)
        return f"{short_number(value.real)}{'' if imaginary[0] == '-' else '+'}{imaginary}j"
    if not math.isfinite(value):
        return str(value)
    if 1000 <= abs(value) < 1e8:
        if value == round(value):
            return str(round(value))
        return f"{value:.1f}" if abs(value) < 1e5 else f"≈{round(value)}"
    digits = 4 if 10 <= abs(value) < 1000 else 3
    text = f"{value:.{digits}g}"
    if not _same(text, value):
        # With its zeros, 1.001 does not pass for a whole number.
        text = f"{value:#.{digits}g}"
        text += "0" * text.endswith(".")
    return re.sub(r"e\+?(-?)0*", r"e\1", text)


def _same(text: str, value: float) -> bool:
    """As float32's 0.1 is 0.1."""
    exact = float(text)
    return exact == value or (value != round(value) and math.isclose(exact, value, rel_tol=6e-8))


def is_rounded(value: complex) -> bool:
    """Whether `short_number` leaves out digits."""
    if isinstance(value, complex):
        return is_rounded(value.real) or is_rounded(value.imag)
    if isinstance(value, bool) or not math.isfinite(value):
        return False
    return not _same(short_number(value).removeprefix("≈"), value)


def full_number(value: object) -> str:
    """Every digit that a NumPy scalar holds, for the hover."""
    return str(value).removesuffix(".0")
