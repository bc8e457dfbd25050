"""The gamma and Dirichlet families, in the parameters to which data are added.

Parameters have shape ``(groups, K, draws)``: shape and rate for a gamma, and the concentrations
for a Dirichlet, of which the beta is the case of two.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import gammaln, logsumexp

from bma_pp.arrays import Array

_STIRLING = 1e4


def _log_gamma_draws(shape: Array, rng: np.random.Generator) -> Array:
    # Drawn directly, a gamma with a small shape underflows to zero.
    return np.log(rng.gamma(shape + 1)) - rng.exponential(size=shape.shape) / shape


def _log_rising(start: Array, steps: Array) -> Array:
    """Return ``gammaln(start + steps) - gammaln(start)`` without cancelling a huge `start`."""
    plain = gammaln(start + steps) - gammaln(start)
    if not np.any(start > _STIRLING):
        return plain
    stirling = (start - 0.5) * np.log1p(steps / start) + steps * (np.log(start + steps) - 1)
    stirling -= steps / (12 * start * (start + steps))
    return np.where(start > _STIRLING, stirling, plain)


def _or_infinite(value: Array, parameters: Array) -> Array:
    return np.where((parameters <= 0).any(axis=1), np.inf, value)


@dataclass(frozen=True)
class Gamma:
    @staticmethod
    def log_normaliser(parameters: Array) -> Array:
        """Return the log of each group's integral, which is infinite if it diverges."""
        shape, rate = parameters[:, 0], parameters[:, 1]
        return _or_infinite(gammaln(shape) - shape * np.log(rate), parameters)

    @classmethod
    def log_gain(cls, parameters: Array, added: Array) -> Array:
        """Return the log of the integral after adding, over that before if it was finite."""
        (shape, rate), (count, exposure) = parameters.swapaxes(0, 1), added.swapaxes(0, 1)
        gain = _log_rising(shape, count) - shape * np.log1p(exposure / rate)
        gain = np.where((shape > 0) & (rate > 0), gain - count * np.log(rate + exposure), np.nan)
        return np.where(rate == 0, cls.log_normaliser(parameters + added), gain)

    @staticmethod
    def log_draws(parameters: Array, rng: np.random.Generator) -> Array:
        """Return the logs of draws, ``(groups, 1, draws)``."""
        return _log_gamma_draws(parameters[:, :1], rng) - np.log(parameters[:, 1:])

    @staticmethod
    def log_kernel(parameters: Array, logs: Array) -> Array:
        return (parameters[:, 0] - 1) * logs[:, 0] - parameters[:, 1] * np.exp(logs[:, 0])


@dataclass(frozen=True)
class Dirichlet:
    @staticmethod
    def log_normaliser(parameters: Array) -> Array:
        """Return the log of each group's integral."""
        value = gammaln(parameters).sum(axis=1) - gammaln(parameters.sum(axis=1))
        return _or_infinite(value, parameters)

    @staticmethod
    def log_gain(parameters: Array, added: Array) -> Array:
        """Return the log of the integral after adding, over that before."""
        whole = _log_rising(parameters.sum(axis=1), added.sum(axis=1))
        gain = _log_rising(parameters, added).sum(axis=1) - whole
        return np.where((parameters > 0).all(axis=1), gain, np.nan)

    @staticmethod
    def log_draws(parameters: Array, rng: np.random.Generator) -> Array:
        """Return the logs of draws, ``(groups, K, draws)``."""
        logs = _log_gamma_draws(parameters, rng)
        return logs - logsumexp(logs, axis=1, keepdims=True)

    @staticmethod
    def log_kernel(parameters: Array, logs: Array) -> Array:
        return ((parameters - 1) * logs).sum(axis=1)


type Family = Gamma | Dirichlet
