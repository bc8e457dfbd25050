"""Looking for mass that tempering from the prior can miss.

Tempering follows the mass as it moves. A mode far out in the prior's tail, which takes over only
near the end, has no particle near it by then. So in few dimensions a second, small run starts
from a distribution with much heavier tails.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from bma_pp.arrays import Array
from bma_pp.errors import BmaError
from bma_pp.sampling.density import Density, Level, Meter, Particles
from bma_pp.sampling.tempering import Tempered, temper

# The scouts on each island: the most, the fewest, and the array elements that they may share.
_MOST_SCOUTS, _FEWEST_SCOUTS, _SHARED_WORK = 400, 120, 600_000
_CLIMBERS, _CLIMBS = 120, 30


@dataclass(frozen=True, eq=False)
class _Widened:
    """The same density, with wide Cauchys as its start."""

    inner: Density
    centre: Array
    scale: Array
    differentiable = False

    @property
    def size(self) -> int:
        return self.inner.size

    @property
    def discrete(self) -> Array:
        return self.inner.discrete

    @property
    def work(self) -> int:
        return self.inner.work

    @property
    def levels(self) -> Sequence[Level]:
        return ()

    def draw(self, count: int, rng: np.random.Generator) -> Array:
        return self.centre + self.scale * rng.standard_cauchy((count, self.size))

    def evaluate(self, points: Array) -> tuple[Array, Array]:
        log_start = -(
            np.log1p(((points - self.centre) / self.scale) ** 2) + np.log(np.pi * self.scale)
        ).sum(axis=1)
        log_rest = np.add(*self.inner.evaluate(points)) - log_start
        return log_start, np.where(np.isfinite(log_rest), log_rest, -np.inf)

    def gradient(self, points: Array, beta: float) -> tuple[Array, Array, Array]:
        raise NotImplementedError


def scout(meter: Meter, rng: np.random.Generator, first: int = 0) -> Tempered | None:
    """Temper from a wide start, or return None if that fails."""
    density = meter.density
    low, centre, high = np.nanquantile(density.draw(500, rng), [0.25, 0.5, 0.75], axis=0)
    own = Meter(_Widened(density, centre, 2 * (high - low)), meter.budget / 20)
    count = int(np.clip(_SHARED_WORK / max(density.work, 1), _FEWEST_SCOUTS, _MOST_SCOUTS))
    try:
        return temper(own, count, rng, first=first)
    except BmaError:
        return None
    finally:
        meter.evaluations += own.evaluations


def climb(meter: Meter, visited: Particles, rng: np.random.Generator) -> Particles:
    """Send some of the points uphill, each by random steps whose size follows its success."""
    climbers = visited[rng.integers(len(visited), size=_CLIMBERS)]
    low, high = np.quantile(visited.points, [0.25, 0.75], axis=0)
    sizes = np.full((_CLIMBERS, 1), 0.1)
    for _ in range(_CLIMBS):
        steps = sizes * (high - low) * rng.standard_normal(climbers.points.shape)
        offered = meter.evaluate(climbers.points + steps)
        higher = offered.log_density() > climbers.log_density()
        climbers, sizes = (
            climbers.replaced(higher, offered),
            sizes * np.where(higher, 1.8, 0.7)[:, None],
        )
    return climbers
