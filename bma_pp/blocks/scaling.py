"""Whether a variance scales a Gaussian problem as a whole, which makes it conjugate too.

Suppose that every entry in unknown j's column carries the power ``d[j]`` of a positive variable
``s``, and every constant the power ``D``. Then the least sum of squares is ``s**(2 D)`` times its
value at one, and the determinant is a power of ``s``, so a gamma prior on ``s**(2 D)`` is
conjugate. That covers the normal-inverse-gamma prior, centred or not. If ``s`` is a vector, each
cell must scale a part of the problem that shares no unknown with the others.
"""

from dataclasses import dataclass

import numpy as np

from bma_pp.arrays import Array
from bma_pp.conjugate.least_squares import Entries


@dataclass(frozen=True)
class Scaling:
    """
    Attributes
    ----------
    power
        ``2 D``.
    degrees, unknown_cells
        For each unknown, ``d[j]`` and the cell of ``s`` that scales it, or -1.
    row_cells
        The cell for each row, or -1.
    """

    power: float
    degrees: Array
    unknown_cells: Array
    row_cells: Array


def by_multiplier(recipes: Array, powers: Array, cells: Array) -> tuple[Array, Array] | None:
    """Return each multiplier's power of ``s`` and its cell, or None if one mixes two cells."""
    held = cells[recipes]
    cell = held.max(axis=1)
    return None if np.any((held >= 0) & (held != cell[:, None])) else (powers[recipes].sum(1), cell)


def _common(values: Array, labels: Array, count: int, missing: float) -> Array | None:
    """Return the one value that each label has, or None if some label has two."""
    common = np.full(count, missing, values.dtype)
    common[labels] = values
    return common if np.array_equal(common[labels], values) else None


def find_scaling(entries: Entries, size: int, degrees: Array, cells: Array) -> Scaling | None:
    """Find the scaling, given each multiplier's power of ``s`` and its cell."""
    degree, cell = degrees[entries.multipliers], cells[entries.multipliers]
    unknown_labels, row_labels = entries.components(np.ones(size, bool))
    labels, scaled = row_labels[entries.rows], cell >= 0
    part_cells = _common(cell[scaled], labels[scaled], size + entries.height, -1)
    if part_cells is None:
        return None
    inside = part_cells[labels] >= 0
    column_degrees = _common(degree[inside], entries.columns[inside], size + 1, 0.0)
    if column_degrees is None or not column_degrees[-1]:
        return None
    power = 2 * float(column_degrees[-1])
    return Scaling(power, column_degrees[:-1], part_cells[unknown_labels], part_cells[row_labels])
