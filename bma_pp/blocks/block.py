"""What every conjugate block can do.

`given` holds draws of the variables that are not integrated out. It is empty when there are
none, and results then have one draw.
"""

from collections.abc import Iterator
from typing import Any, Protocol

import numpy as np

from bma_pp.arrays import Array, Draws
from bma_pp.graph.families import Families

_CHUNK_CELLS = 150_000

type HeldOut = dict[str, tuple[Array, Array]]


class NotConjugateError(Exception):
    """A block met a value at which its closed form does not hold."""


class Block(Protocol):
    """
    Attributes
    ----------
    free, observed
        The variables integrated out, and the likelihoods that go with them.
    description
        A few words for the user on what kind of block this is.
    cells, work
        The numbers held, and roughly the operations done, for one draw.
    """

    free: list[str]
    observed: list[str]
    description: str
    cells: int
    work: int

    def log_marginal(self, given: Draws) -> Array:
        """Return the log of the integral, ``(draws,)``."""

    def draw(
        self, given: Draws, count: int, rng: np.random.Generator, inward: bool = False
    ) -> tuple[Draws, Array]:
        """Return posterior draws and their log density.

        With `inward`, the points are kept from the edges of the support, where a density loses
        its digits. They are then not posterior draws, but their density is the posterior's.
        """

    def held_out(self, given: Draws) -> HeldOut:
        """Return each row's log density and mean given the other rows, ``(draws, *rows)``."""

    def predictive(self, other: Families, name: str, expected: bool) -> Any:
        """Return a frozen SciPy distribution for the cells of `name` in `other`, or None."""


def chunks(given: Draws, cells: int) -> Iterator[Draws]:
    """Split draws into runs whose working arrays stay small."""
    size = max(1, _CHUNK_CELLS // cells)
    for start in range(0, max(map(len, given.values()), default=1), size):
        yield {name: values[start : start + size] for name, values in given.items()}
