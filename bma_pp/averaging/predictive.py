"""One model's predictive distribution over the flattened cells of a response."""

import copy
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Protocol

import numpy as np
from scipy import stats
from scipy.special import logsumexp

from bma_pp.arrays import Array
from bma_pp.averaging.allotment import allot
from bma_pp.averaging.marginal import (
    Empirical,
    Marginal,
    Members,
    Parametric,
    without_point_masses,
)
from bma_pp.errors import BmaError

type Drawer = Callable[[int, np.random.Generator], Array]

# The most numbers that a block of cells may hold: 64 MB.
_BLOCK = 2**23


class Predictive(Protocol):
    """What a mixture needs from each model.

    Attributes
    ----------
    size
        The number of cells.
    discrete
        Whether every value is an integer.
    width
        How many numbers `marginal` holds for a cell, which sets the size of a block.
    """

    size: int
    discrete: bool
    width: int

    def moments(self) -> tuple[Array, Array]:
        """Return the mean and the variance, each ``(size,)``."""

    def marginal(self, cells: slice) -> Marginal:
        """Return the distributions of a block of cells."""

    def log_density(self, values: Array) -> Array:
        """Score ``(size,)`` values: by cell, or by row under a multivariate likelihood."""

    def draw(self, count: int, rng: np.random.Generator) -> Array:
        """Return draws shaped ``(count, size)``."""


def blocks(size: int, width: int) -> Iterator[slice]:
    """Cut ``size`` cells of ``width`` numbers each into blocks of bounded memory."""
    step = max(1, _BLOCK // width)
    return (slice(start, min(start + step, size)) for start in range(0, size, step))


class Analytic:
    """A frozen SciPy distribution, with its parameters broadcast to ``shape`` and flattened.

    The cells are drawn independently, unless ``draw`` supplies joint draws.
    """

    width = 1

    def __init__(
        self, frozen: Any, shape: tuple[int, ...] | None = None, draw: Drawer | None = None
    ) -> None:
        # Freezing copies the family with its docstrings, which a thousand models should not keep.
        self._family = getattr(stats, frozen.dist.name, frozen.dist)
        names = [*(frozen.dist.shapes or "").replace(",", " ").split(), "loc", "scale"]
        given = dict(zip(names, frozen.args, strict=False)) | frozen.kwds
        if shape is None:
            shape = np.broadcast_shapes(*map(np.shape, given.values()))
        self._parameters = {
            name: np.broadcast_to(values, shape or (1,)).reshape(-1)
            for name, values in given.items()
        }
        self._draw = draw
        self.size = int(np.prod(shape))
        self.discrete = isinstance(frozen.dist, stats.rv_discrete)

    def moments(self) -> tuple[Array, Array]:
        return _family_moments(self._family, self._parameters, (self.size,))

    def marginal(self, cells: slice) -> Marginal:
        return Parametric(self._family, {k: v[cells] for k, v in self._parameters.items()})

    def log_density(self, values: Array) -> Array:
        return _family_log_density(self._family, values, self._parameters)

    def draw(self, count: int, rng: np.random.Generator) -> Array:
        if self._draw is not None:
            return self._draw(count, rng)
        return self._family.rvs(**self._parameters, size=(count, self.size), random_state=rng)

    def drawn_by(self, draw: Drawer) -> "Analytic":
        """Return the same distribution with another source of joint draws."""
        other = copy.copy(self)
        other._draw = draw
        return other


class Compound:
    """A weighted mixture of members of one SciPy family.

    ``parameters`` maps a slice of cells to the family's keyword arguments, each broadcastable
    to ``(members, cells)``. Only one block of them is held at a time.
    """

    def __init__(
        self,
        family: Any,
        parameters: Callable[[slice], Mapping[str, Array]],
        weights: Array,
        size: int,
        draw: Drawer | None = None,
    ) -> None:
        self._family = family
        self._parameters = parameters
        self._weights = weights / weights.sum()
        self._draw = draw
        self.size = size
        self.discrete = isinstance(family, stats.rv_discrete)
        # SciPy makes several temporary copies of its arguments.
        self.width = 8 * len(weights)

    def moments(self) -> tuple[Array, Array]:
        mean, variance = np.empty((2, self.size))
        for cells in blocks(self.size, self.width):
            shape = (len(self._weights), cells.stop - cells.start)
            means, variances = _family_moments(self._family, self._block(cells), shape)
            mean[cells] = self._weights @ means
            variance[cells] = self._weights @ (variances + (means - mean[cells]) ** 2)
        return mean, variance

    def marginal(self, cells: slice) -> Marginal:
        return Members(self._family, self._block(cells), self._weights, self.discrete)

    def log_density(self, values: Array) -> Array:
        result = np.empty(self.size)
        for cells in blocks(self.size, self.width):
            each = _family_log_density(self._family, values[cells], self._block(cells))
            result[cells] = logsumexp(each, b=self._weights[:, None], axis=0)
        return result

    def draw(self, count: int, rng: np.random.Generator) -> Array:
        if self._draw is not None:
            return self._draw(count, rng)
        members = allot(self._weights, count, rng)
        parts = []
        for cells in blocks(self.size, self.width + count):
            chosen = {name: values[members] for name, values in self._block(cells).items()}
            shape = (count, cells.stop - cells.start)
            parts.append(self._family.rvs(**chosen, size=shape, random_state=rng))
        return np.concatenate(parts, axis=1)

    def _block(self, cells: slice) -> dict[str, Array]:
        shape = (len(self._weights), cells.stop - cells.start)
        return {k: np.broadcast_to(v, shape) for k, v in self._parameters(cells).items()}


class Sampled:
    """A predictive known through draws, and through whatever is also known exactly.

    Parameters
    ----------
    draws
        An array ``(count, size)``, or a function that returns the same columns of one for the
        same slice of cells. A function needs ``size`` and ``count``.
    moments, log_density, draw
        Replace what would be taken from the draws. There is no density without ``log_density``.
    """

    def __init__(
        self,
        draws: Array | Callable[[slice], Array],
        *,
        size: int | None = None,
        count: int | None = None,
        discrete: bool = False,
        moments: Callable[[], tuple[Array, Array]] | None = None,
        log_density: Callable[[Array], Array] | None = None,
        draw: Drawer | None = None,
    ) -> None:
        if not callable(draws):
            count, size = draws.shape
        if size is None or count is None:
            raise TypeError("Draws given by a function need both size and count.")
        self._draws = draws
        self._moments = moments
        self._log_density = log_density
        self._draw = draw
        self.size, self.width, self.discrete = size, count, discrete

    def moments(self) -> tuple[Array, Array]:
        if self._moments is not None:
            return self._moments()
        mean, variance = np.empty((2, self.size))
        for cells in blocks(self.size, self.width):
            block = self._block(cells)
            mean[cells] = block.mean(axis=0, dtype=float)
            variance[cells] = block.var(axis=0, dtype=float)
        return mean, variance

    def marginal(self, cells: slice) -> Marginal:
        return Empirical(self._block(cells), self.discrete)

    def log_density(self, values: Array) -> Array:
        if self._log_density is None:
            raise BmaError(
                "This prediction is known only through draws, so it has no density. "
                "Score it with crps()."
            )
        return self._log_density(values)

    def draw(self, count: int, rng: np.random.Generator) -> Array:
        if self._draw is not None:
            return self._draw(count, rng)
        rows = allot(np.ones(self.width), count, rng)
        parts = [self._block(cells)[rows] for cells in blocks(self.size, self.width)]
        return np.concatenate(parts, axis=1)

    def _block(self, cells: slice) -> Array:
        return self._draws(cells) if callable(self._draws) else self._draws[:, cells]


def _family_moments(
    family: Any, parameters: Mapping[str, Array], shape: tuple[int, ...]
) -> tuple[Array, Array]:
    usable, point = without_point_masses(parameters)
    mean, variance = (np.broadcast_to(v, shape) for v in family.stats(**usable, moments="mv"))
    return np.where(point, usable.get("loc", 0), mean), np.where(point, 0.0, variance)


def _family_log_density(family: Any, values: Array, parameters: Mapping[str, Array]) -> Array:
    score = family.logpmf if isinstance(family, stats.rv_discrete) else family.logpdf
    return score(values, **parameters)
