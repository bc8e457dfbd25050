"""Checks of the arguments that summaries share."""

import numbers
from typing import Any

from bma_pp.errors import BmaError

_MAX_DRAWN = 2**28


def interval_options(ci_prob: float | None, ci_kind: str | None) -> tuple[float, str]:
    """Check the probability and kind of an interval, taking ArviZ's settings for any not given."""
    if ci_prob is None or ci_kind is None:
        from arviz_base import rcParams

        ci_prob = rcParams["stats.ci_prob"] if ci_prob is None else ci_prob
        ci_kind = rcParams["stats.ci_kind"] if ci_kind is None else ci_kind
    if not (isinstance(ci_prob, numbers.Real) and 0 < float(ci_prob) < 1):
        raise BmaError(f"ci_prob is {ci_prob!r}. Give a probability between 0 and 1, such as 0.9.")
    if ci_kind not in ("eti", "hdi"):
        raise BmaError(f"ci_kind is {ci_kind!r}. Use 'eti' (equal tails) or 'hdi' (shortest).")
    return float(ci_prob), ci_kind


def positive_count(value: Any, name: str) -> int:
    """Check that the argument called ``name`` is a whole number of at least one."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or value < 1:
        raise BmaError(f"{name} is {value!r}. Give a whole number of at least 1.")
    return int(value)


def draw_count(value: Any, size: int) -> int:
    """Check a number of draws, each of which holds ``size`` values."""
    count = positive_count(value, "The number of draws")
    if count * size > _MAX_DRAWN:
        raise BmaError(
            f"{count:,} draws of {size:,} values would take more than 2 GB. Ask for at most "
            f"{_MAX_DRAWN // size:,} draws, or predict fewer rows at a time."
        )
    return count
