"""Finding the columns that carry no information of their own."""

import numpy as np

from bma_pp.arrays import Array
from bma_pp.subsets.compiled import SINGULAR
from bma_pp.subsets.gaussian import Gaussian

# Enough to invert a singular matrix, and too little to hide a small pivot.
_JITTER = 1e-14
_INVERTED_COLUMNS = 3000


def independent(gram: Array) -> Array:
    """Return which columns are not combinations of earlier ones."""
    kept, root = np.zeros(len(gram), dtype=bool), np.zeros(gram.shape)
    for j in range(len(gram)):
        residual = gram[j:, j] - root[j:, :j] @ root[j, :j]
        if residual[0] >= SINGULAR:
            kept[j], root[j:, j] = True, residual / np.sqrt(residual[0])
    return kept


def unexplained(problem: Gaussian) -> Array | None:
    """Return the share of each column, and last of the response, that all the others leave.

    With nearly as many columns as rows that is always zero, and ``None`` is returned.
    """
    columns = problem.space.columns
    if problem.gram is None or columns >= min(problem.rows - 1, _INVERTED_COLUMNS):
        return None
    shares = []
    for size in (columns, columns + 1):
        inverse = np.linalg.inv(problem.gram[:size, :size] + _JITTER * np.eye(size))
        shares.append(1 / np.abs(np.diag(inverse)))
    return np.append(shares[0], shares[1][-1])


def duplicated(problem: Gaussian) -> Array:
    """Return which columns are a multiple of another, from their angles with a few of them."""
    columns = problem.space.columns
    probes = np.linspace(0, columns, 4).astype(int)
    marks = np.abs(problem.cross_with_all(probes)[:, :-1]).T @ [1, 0.7, 0.3, 0.11]
    order, result = np.argsort(marks), np.zeros(columns, dtype=bool)
    for place in np.flatnonzero(np.diff(marks[order]) < 1e-11)[: 10 * _INVERTED_COLUMNS]:
        pair = order[place : place + 2]
        result[pair] |= 1 - problem.cross(pair)[0, 1] ** 2 < SINGULAR
    return result
