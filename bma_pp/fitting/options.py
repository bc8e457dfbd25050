"""How a model is to be fitted."""

from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any

from bma_pp.errors import BmaError
from bma_pp.estimators.estimate import Settings

METHODS = ("auto", "exact", "quadrature", "smc", "bridge", "importance", "laplace", "bic")

_FEWEST_DRAWS = 100


@dataclass(frozen=True)
class FitOptions:
    """The arguments of `bma_pp.evidence`, checked.

    Attributes
    ----------
    fraction
        The share of the likelihood that a fractional Bayes factor spends, or None for none.
    """

    method: str = "auto"
    tolerance: float = Settings.tolerance
    budget: int = Settings.budget
    draws: int = Settings.draws
    loo: bool = True
    refits: int | None = None
    fraction: float | None = None
    posterior: Any = field(default=None, compare=False, repr=False)

    def __post_init__(self) -> None:
        if self.method not in METHODS:
            raise BmaError(f"method is {self.method!r}. Use one of {', '.join(METHODS)}.")
        if not (isinstance(self.tolerance, Real) and self.tolerance > 0):
            raise BmaError(f"tolerance is {self.tolerance!r}. Give a positive number of nats.")
        self._count("budget", 1)
        self._count("draws", _FEWEST_DRAWS)
        if self.refits is not None:
            self._count("refits", 0)
        if self.posterior is not None and self.method not in ("auto", "bridge"):
            raise BmaError(
                f"method={self.method!r} does not use draws from posterior=. Use method='bridge'."
            )

    def _count(self, name: str, least: int) -> None:
        value = getattr(self, name)
        whole = isinstance(value, Integral) or (isinstance(value, float) and value.is_integer())
        if not whole or value < least:
            raise BmaError(f"{name} is {value!r}. Give a whole number of at least {least}.")
        object.__setattr__(self, name, int(value))
