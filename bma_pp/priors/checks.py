"""Checks of the numbers that priors are made from."""

from numbers import Real

from bma_pp.errors import BmaError

# Far beyond any prior in use, and near enough that squares and products stay finite.
_LARGEST = 1e30


def above(value: object, bound: float, name: str) -> float:
    """Return ``value`` as a float, if it is a finite number above ``bound``."""
    if isinstance(value, bool) or not isinstance(value, Real) or not bound < float(value):
        raise BmaError(f"{name} is {value!r}. Give a number above {bound:g}.")
    if not 1 / _LARGEST <= float(value) <= _LARGEST:
        raise BmaError(f"{name} is {value!r}. Give a number between 1e-30 and 1e30.")
    return float(value)


def probability(value: object, name: str) -> float:
    """Return ``value`` as a float, if it lies between 0 and 1 inclusive."""
    if not isinstance(value, Real) or not 0 <= float(value) <= 1:
        raise BmaError(f"{name} is {value!r}. Give a probability between 0 and 1.")
    return float(value)
