"""Declarations that a model observes a function of the response, such as its logarithm.

Evidences can be compared only on one scale. Given the function, the package adds its Jacobian
to the evidence and to leave-one-out scores, and returns predictions on the original scale.

Box and Cox (1964), An analysis of transformations.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from bma_pp.arrays import Array
from bma_pp.errors import BmaError

_NODES, _WEIGHTS = np.polynomial.hermite_e.hermegauss(12)


class Transform(ABC):
    """A strictly monotone function, applied cell by cell, from the response to what is observed."""

    @abstractmethod
    def forward(self, y: Array) -> Array:
        """What the model observes, given the response."""

    @abstractmethod
    def inverse(self, z: Array) -> Array:
        """The response, given what the model observes."""

    @abstractmethod
    def log_derivative(self, y: Array) -> Array:
        """The log of the absolute derivative of `forward`."""

    def normal_moments(self, location: Array, scale: Array) -> tuple[Array, Array]:
        """The mean and variance of the response when what the model observes is normal."""
        centre = self.inverse(location)
        first, second = np.zeros((2, *np.broadcast(location, scale).shape))
        for node, weight in zip(_NODES, _WEIGHTS / _WEIGHTS.sum(), strict=True):
            shift = self.inverse(location + scale * node) - centre
            first += weight * shift
            second += weight * shift**2
        return centre + first, second - first**2


@dataclass(frozen=True)
class Log(Transform):
    """The model observes ``log(y + shift)``.

    Examples
    --------
    >>> float(Log(base=10).forward(1000.0).round(6))
    3.0
    """

    shift: float = 0.0
    base: float = math.e

    def __post_init__(self) -> None:
        if not self.base > 1:
            raise BmaError(f"Log needs a base above 1, not {self.base}.")

    def forward(self, y: Array) -> Array:
        return np.log(y + self.shift) / math.log(self.base)

    def inverse(self, z: Array) -> Array:
        return np.exp(z * math.log(self.base)) - self.shift

    def log_derivative(self, y: Array) -> Array:
        return -np.log(y + self.shift) - math.log(math.log(self.base))

    def normal_moments(self, location: Array, scale: Array) -> tuple[Array, Array]:
        variance = (scale * math.log(self.base)) ** 2
        mean = np.exp(location * math.log(self.base) + variance / 2)
        return mean - self.shift, mean**2 * np.expm1(variance)


@dataclass(frozen=True)
class Sqrt(Transform):
    """The model observes ``sqrt(y)``. Predictions of a negative root count as zero."""

    def forward(self, y: Array) -> Array:
        return np.sqrt(y)

    def inverse(self, z: Array) -> Array:
        return np.maximum(z, 0) ** 2

    def log_derivative(self, y: Array) -> Array:
        return -np.log(4 * y) / 2


@dataclass(frozen=True)
class BoxCox(Transform):
    """The model observes ``(y**power - 1) / power``, or ``log(y)`` when the power is zero.

    Predictions beyond the function's range count as zero, or as infinite for a negative power.

    Examples
    --------
    >>> float(BoxCox(0.5).forward(9.0).round(6))
    4.0
    """

    power: float

    def forward(self, y: Array) -> Array:
        return np.expm1(self.power * np.log(y)) / self.power if self.power else np.log(y)

    def inverse(self, z: Array) -> Array:
        if not self.power:
            return np.exp(z)
        with np.errstate(divide="ignore"):
            return np.exp(np.log1p(np.maximum(self.power * z, -1)) / self.power)

    def log_derivative(self, y: Array) -> Array:
        return (self.power - 1) * np.log(y)


@dataclass(frozen=True)
class Affine(Transform):
    """The model observes ``(y - shift) / scale``, as after standardising."""

    shift: float = 0.0
    scale: float = 1.0

    def __post_init__(self) -> None:
        if self.scale == 0 or not math.isfinite(self.shift + self.scale):
            raise BmaError(f"Affine needs a finite shift and a finite, non-zero scale: got {self}.")

    def forward(self, y: Array) -> Array:
        return (y - self.shift) / self.scale

    def inverse(self, z: Array) -> Array:
        return self.shift + self.scale * z

    def log_derivative(self, y: Array) -> Array:
        return np.full(np.shape(y), -math.log(abs(self.scale)))


class Custom(Transform):
    """The model observes ``forward(y)``.

    Parameters
    ----------
    forward, inverse
        Functions of a NumPy array that act on each cell and undo each other.
    log_derivative
        The log of the absolute derivative of `forward`. By default it is found numerically.

    Examples
    --------
    >>> arcsinh = Custom(np.arcsinh, np.sinh)
    >>> float(arcsinh.log_derivative(np.array(1.0)).round(6))
    -0.346574
    """

    def __init__(
        self,
        forward: Callable[[Array], Array],
        inverse: Callable[[Array], Array],
        log_derivative: Callable[[Array], Array] | None = None,
    ) -> None:
        self._forward, self._inverse, self._log_derivative = forward, inverse, log_derivative

    def forward(self, y: Array) -> Array:
        return np.asarray(self._forward(y))

    def inverse(self, z: Array) -> Array:
        return np.asarray(self._inverse(z))

    def log_derivative(self, y: Array) -> Array:
        if self._log_derivative is not None:
            return np.broadcast_to(self._log_derivative(y), np.shape(y))
        # The step is taken on the model's scale, where it cannot leave the response's range.
        z = self.forward(y)
        step = 1e-5 * np.where(z == 0, 1, np.clip(np.abs(z), 1e-3, None))
        return -np.log(np.abs(self.inverse(z + step) - self.inverse(z - step)) / (2 * step))

    def __repr__(self) -> str:
        return f"Custom({getattr(self._forward, '__name__', 'function')})"
