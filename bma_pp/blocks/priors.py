"""Gamma and Dirichlet priors, as parameters that data can be added to."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bma_pp.arrays import Array, Draws
from bma_pp.conjugate.natural import Dirichlet, Family, Gamma
from bma_pp.graph.families import Families
from bma_pp.graph.program import Program

# The power of the variable that has a gamma distribution. Under a flat prior any power has.
_GAMMA_POWERS = {"Gamma": 1.0, "Exponential": 1.0, "InvGamma": -1.0}
_FLAT_SHAPES = {"Flat": 0.0, "HalfFlat": 1.0}
_TINY = np.finfo(float).tiny
_BELOW_ONE = np.nextafter(1.0, 0.0)


@dataclass(frozen=True, eq=False)
class Prior:
    """The prior of one free variable. If that is positive, the gamma is on its `power`."""

    families: Families
    name: str
    power: float = 1.0

    @cached_property
    def kind(self) -> str:
        return self.families.prior(self.name)[0]

    @property
    def conjugate(self) -> bool:
        return _GAMMA_POWERS.get(self.kind, self.power) == self.power

    @property
    def family(self) -> Family:
        return Dirichlet() if self.kind in ("Beta", "Uniform", "Dirichlet") else Gamma()

    @property
    def shape(self) -> tuple[int, ...]:
        return self.families.spec.free[self.name].shape

    @property
    def width(self) -> int:
        return self.shape[-1] if self.kind == "Dirichlet" else 2

    @property
    def groups(self) -> int:
        return int(np.prod(self.shape[:-1] if self.kind == "Dirichlet" else self.shape))

    @property
    def neutral(self) -> Array:
        """One draw of the variable at which its atom is one."""
        return np.full((1, *self.shape), float(self.kind != "Flat"))

    @cached_property
    def _program(self) -> Program:
        return self.families.spec.program(self.families.prior(self.name)[1])

    def update(self, given: Draws, added: Array) -> tuple[Array, Array]:
        """Return the posterior's parameters, and the log of the prior mean of the data's kernel."""
        parameters = self._parameters(given)
        gain = self.family.log_gain(parameters, added).sum(axis=0)
        if self.kind in _FLAT_SHAPES:
            gain = gain - self.groups * np.log(abs(self.power))
        else:
            gain = np.where((parameters > 0).all(axis=(0, 1)), gain, np.nan)
        return parameters + added, gain

    def _parameters(self, given: Draws) -> Array:
        if self.kind in _FLAT_SHAPES:
            flat = [[_FLAT_SHAPES[self.kind] / self.power], [0.0]]
            return np.broadcast_to(flat, (self.groups, 2, 1))
        values = [
            np.broadcast_to(x, (len(x), *self.shape)).reshape(len(x), -1).T.astype(float)
            for x in self._program(given)
        ]
        match self.kind:
            case "Uniform":
                values[0] = values[1]
            case "Exponential":
                values = [np.ones_like(values[0]), 1 / values[0]]
            case "Gamma":
                values[1] = 1 / values[1]
        return np.stack(values, axis=1).reshape(self.groups, self.width, -1)

    def draw(
        self, posterior: Array, count: int, rng: np.random.Generator, inward: bool
    ) -> tuple[Array, Array, Array]:
        """Return draws of the variable, their log density, and the logs of the gamma draws."""
        posterior = np.broadcast_to(posterior, (*posterior.shape[:2], count))
        lift = inward * (np.array([[1], [0]]) if isinstance(self.family, Gamma) else 1)
        logs = self.family.log_draws(posterior + lift, rng)
        density = self.family.log_kernel(posterior, logs) - self.family.log_normaliser(posterior)
        if isinstance(self.family, Dirichlet):
            values = np.exp(logs if self.kind == "Dirichlet" else logs[:, 0]).clip(
                _TINY, _BELOW_ONE
            )
        else:
            values = logs[:, 0] / self.power
            density = density + np.log(abs(self.power)) + logs[:, 0]
            if self.kind != "Flat":
                density, values = density - values, np.exp(values).clip(_TINY, 1 / _TINY)
        draws = np.moveaxis(values, -1, 0).reshape(count, *self.shape)
        return draws, density.sum(axis=0), logs[:, 0]
