"""Likelihoods that are conjugate to a gamma or a Dirichlet.

Each is ``base * kernel``, where the kernel adds its statistics to the prior's parameters. The
responses `y`, exposures `w` and sizes `n` have rows first and draws last, and `p` holds each
row's posterior parameters, ``(rows, K, draws)``.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy
from scipy.special import gammaln, xlogy

from bma_pp.arrays import Array
from bma_pp.conjugate.natural import Dirichlet, Family, Gamma


@dataclass(frozen=True)
class Likelihood:
    """What a likelihood adds to its conjugate prior, and what it predicts.

    Attributes
    ----------
    terms
        ``(y, w, n)`` to the log base measure and the statistics.
    mean
        ``(p, w, n)`` to the predictive mean.
    observation, expectation
        ``(p, w, n)`` to the SciPy distribution of a new response and of its expected value, or
        to None where SciPy has none.
    """

    family: Family
    terms: Callable[..., tuple[Array, Array]]
    mean: Callable[..., Array]
    observation: Callable[..., Any] = lambda p, w, n: None
    expectation: Callable[..., Any] = lambda p, w, n: None


def _pair(first: Array | float, second: Array | float) -> Array:
    return np.stack(np.broadcast_arrays(first, second), axis=1)


def _log_choose(total: Array, chosen: Array) -> Array:
    return gammaln(total + 1) - gammaln(chosen + 1) - gammaln(total - chosen + 1)


def _over(numerator: Array, shape: Array) -> Array:
    """Divide by ``shape - 1``, as the mean of a reciprocal does while it is finite."""
    return np.where(shape > 1, numerator / (shape - 1), np.inf)


def _shares(p: Array) -> Array:
    return p / p.sum(axis=1, keepdims=True)


def _poisson(y: Array, w: Array, n: Array) -> tuple[Array, Array]:
    return xlogy(y, w) - gammaln(y + 1), _pair(y, w)


def _gamma(y: Array, w: Array, n: Array) -> tuple[Array, Array]:
    return n * np.log(w) + xlogy(n - 1, y) - gammaln(n), _pair(n, w * y)


def _binomial(y: Array, w: Array, n: Array) -> tuple[Array, Array]:
    return _log_choose(n, y), _pair(y, n - y)


def _negative_binomial(y: Array, w: Array, n: Array) -> tuple[Array, Array]:
    return _log_choose(y + n - 1, y), _pair(n, y)


def _multinomial(y: Array, w: Array, n: Array) -> tuple[Array, Array]:
    return np.where(y.sum(axis=1) == n, gammaln(n + 1) - gammaln(y + 1).sum(axis=1), -np.inf), y


def _failures(p: Array, w: Array, n: Array, start: int = 0) -> Any:
    whole = np.all(n == np.round(n))
    return scipy.stats.betanbinom(n.astype(int), p[:, 0], p[:, 1], loc=start) if whole else None


_GAMMA = Likelihood(
    Gamma(),
    _gamma,
    mean=lambda p, w, n: _over(n * p[:, 1] / w, p[:, 0]),
    observation=lambda p, w, n: scipy.stats.betaprime(n, p[:, 0], scale=p[:, 1] / w),
    expectation=lambda p, w, n: scipy.stats.invgamma(p[:, 0], scale=n * p[:, 1] / w),
)
_BINOMIAL = Likelihood(
    Dirichlet(),
    _binomial,
    mean=lambda p, w, n: n * _shares(p)[:, 0],
    observation=lambda p, w, n: scipy.stats.betabinom(n.astype(int), p[:, 0], p[:, 1]),
    expectation=lambda p, w, n: scipy.stats.beta(p[:, 0], p[:, 1], scale=n),
)

LIKELIHOODS = {
    "Poisson": Likelihood(
        Gamma(),
        _poisson,
        mean=lambda p, w, n: w * p[:, 0] / p[:, 1],
        observation=lambda p, w, n: scipy.stats.nbinom(p[:, 0], p[:, 1] / (p[:, 1] + w)),
        expectation=lambda p, w, n: scipy.stats.gamma(p[:, 0], scale=w / p[:, 1]),
    ),
    "Exponential": _GAMMA,
    "Gamma": _GAMMA,
    "Bernoulli": _BINOMIAL,
    "Binomial": _BINOMIAL,
    "NegBinomial": Likelihood(
        Dirichlet(),
        _negative_binomial,
        mean=lambda p, w, n: _over(n * p[:, 1], p[:, 0]),
        observation=_failures,
        expectation=lambda p, w, n: scipy.stats.betaprime(p[:, 1], p[:, 0], scale=n),
    ),
    "Geometric": Likelihood(
        Dirichlet(),
        lambda y, w, n: _negative_binomial(y - 1, w, n),
        mean=lambda p, w, n: 1 + _over(p[:, 1], p[:, 0]),
        observation=lambda p, w, n: _failures(p, w, n, start=1),
        expectation=lambda p, w, n: scipy.stats.betaprime(p[:, 1], p[:, 0], loc=1),
    ),
    # A category's response is given as a row of counts that holds a single one.
    "Categorical": Likelihood(
        Dirichlet(),
        _multinomial,
        mean=lambda p, w, n: np.einsum("k,nks->ns", np.arange(p.shape[1]), _shares(p)),
    ),
    "Multinomial": Likelihood(Dirichlet(), _multinomial, lambda p, w, n: n[:, None] * _shares(p)),
}
