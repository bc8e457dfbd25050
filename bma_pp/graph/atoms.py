"""One table of the values that the factors of some polynomials take, for many draws."""

from collections.abc import Hashable, Sequence
from math import prod

import numpy as np

from bma_pp.arrays import Array, Draws
from bma_pp.graph.families import Families
from bma_pp.graph.polynomial import Factor, Shape
from bma_pp.graph.program import Program


def flattened(array: Array, shape: Shape) -> Array:
    """Return an array's value in every cell of `shape`, or once if they are all the same."""
    return array.reshape(1) if array.size == 1 else np.broadcast_to(array, shape).reshape(-1)


class Atoms:
    """Gives each cell of each power of an atom a row of the table. Row zero is one."""

    def __init__(self, families: Families) -> None:
        self._families = families
        self._rows: dict[tuple[Hashable, float], slice] = {}
        self._program: Program | None = None
        self.size = 1

    def locate(self, factors: Sequence[Factor], shape: Shape) -> list[Array]:
        """Return the table's rows for each factor, flattened."""
        for factor in factors:
            if (factor.atom, factor.power) not in self._rows:
                cells = prod(self._families.expander.shape(factor.atom))
                self._rows[factor.atom, factor.power] = slice(self.size, self.size + cells)
                self.size += cells
                self._program = None
        return [flattened(f.cells, shape) + self._rows[f.atom, f.power].start for f in factors]

    def powers(self, atom: Hashable) -> tuple[Array, Array]:
        """Return each row's power of an atom, and which cell of it that is, or -1."""
        powers, cells = np.zeros(self.size), np.full(self.size, -1)
        for (other, power), rows in self._rows.items():
            if other is atom:
                powers[rows], cells[rows] = power, np.arange(rows.stop - rows.start)
        return powers, cells

    @property
    def members(self) -> list[Hashable]:
        return [atom for atom, _ in self._rows]

    def evaluate(self, draws: Draws) -> Array:
        """Return the table, ``(size, draws)``."""
        if not self._rows:
            return np.ones((1, 1))
        if self._program is None:
            self._program = self._families.spec.program(self.members)
        values = self._program(draws)
        table = np.ones((self.size, len(values[0])))
        for ((_, power), rows), value in zip(self._rows.items(), values, strict=True):
            cells = value.reshape(len(value), -1).T
            table[rows] = cells if power == 1 else cells.astype(float) ** power
        return table
