"""Formatting of numbers and option names for tables and sentences."""

import math
import textwrap
from collections.abc import Iterable
from typing import TypeGuard

OptionValue = float | str
"""An option's value as a report shows it: a number, or else a short label."""


def is_number(value: object) -> TypeGuard[float]:
    """Return whether `value` is an `int` or a `float`. A `bool` is not a number here."""
    return type(value) in (int, float)


def choose_decimals(scores: Iterable[float]) -> int:
    """Return the number of decimals with which to print all `scores`.

    That is 3 for fractions such as accuracy. Otherwise the largest score gets four digits.
    """
    magnitude = max((abs(score) for score in scores if math.isfinite(score)), default=0)
    if not magnitude or 0.1 <= magnitude <= 1:
        return 3
    return max(3 - math.floor(math.log10(magnitude)), 0)


def format_number(value: float, decimals: int | None = None, sign: str = "") -> str:
    """Format `value` with a true minus sign, or return "" for NaN. `sign="+"` shows a plus."""
    if math.isnan(value):
        return ""
    if decimals is None:
        decimals = choose_decimals([value])
    return f"{value:{sign}z.{decimals}f}".replace("-", "−")


def format_mean_and_deviation(mean: float, deviation: float, decimals: int) -> str:
    """Return "`mean` ± `deviation`", omitting a value that is NaN."""
    parts = [format_number(mean, decimals), format_number(deviation, decimals)]
    return " ± ".join(filter(None, parts))


def format_interval(low: float, high: float, decimals: int) -> str:
    """Return "`low` to `high`" with signs, or "" if both are NaN."""
    parts = [format_number(low, decimals, "+"), format_number(high, decimals, "+")]
    return " to ".join(filter(None, parts))


def format_p_value(p: float) -> str:
    return "< 0.001" if p < 0.001 else format_number(p, 3)


def format_option(option: str) -> str:
    """Return the short name of `option`: a model's options need no prefix."""
    return option.removeprefix("model.")


def format_option_value(value: object) -> str:
    """Format a tuned option's `value` with three digits, or as at most 40 characters."""
    if isinstance(value, float) and abs(value) < 1000:
        return f"{value:.3g}"
    return textwrap.shorten(str(value), 40, placeholder=" …")
