"""The whitened residuals of a Gaussian term, as rows of a least-squares problem."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from math import prod

import numpy as np

from bma_pp.arrays import Array
from bma_pp.conjugate.compression import compress, row_keys
from bma_pp.conjugate.least_squares import Entries, Solution, Strand
from bma_pp.graph.atoms import Atoms, flattened
from bma_pp.graph.families import Residual
from bma_pp.graph.polynomial import Product, Shape

_CHUNK_CELLS = 1_000_000


def _part(array: Array, rows: Array | slice) -> Array:
    return array if len(array) == 1 else array[rows]


@dataclass(frozen=True, eq=False)
class Column:
    """One product, by row: a number, an unknown or -1, and rows of the table to multiply by.

    An array has one entry if that serves every row.
    """

    values: Array
    unknowns: Array
    factors: list[Array]

    @classmethod
    def of(
        cls, product: Product, shape: Shape, starts: Mapping[Hashable, int], atoms: Atoms
    ) -> "Column":
        own = [
            starts[f.atom] + flattened(f.cells, shape) for f in product.factors if f.atom in starts
        ]
        others = [factor for factor in product.factors if factor.atom not in starts]
        unknowns = own[0] if own else np.full(1, -1)
        return cls(flattened(product.coefficient, shape), unknowns, atoms.locate(others, shape))

    @property
    def labels(self) -> list[Array]:
        """The arrays that make this column mean different things in different rows."""
        return [array for array in (self.unknowns, *self.factors) if len(array) > 1]

    def evaluate(self, table: Array, rows: slice = slice(None)) -> Array:
        factors = (table[_part(factor, rows)] for factor in self.factors)
        return prod(factors, start=_part(self.values, rows)[:, None])


class Rows:
    """One array of residuals. `power` weights each row's log density."""

    def __init__(
        self, residual: Residual, power: Array | None, starts: Mapping[Hashable, int], atoms: Atoms
    ) -> None:
        self.shape = shape = residual.value.shape
        self.count = prod(shape)
        self.power = np.ones(1)
        if power is not None:
            self.power = flattened(
                power.reshape(power.shape + (1,) * (len(shape) - power.ndim)), shape
            )
        products = [product for product in residual.value.products if product.coefficient.any()]
        columns = [Column.of(product, shape, starts, atoms) for product in products]
        self.columns = sorted(columns, key=lambda column: not column.labels)
        self.scale = Column.of(residual.scale.products[0], shape, {}, atoms)

    def normaliser(self) -> tuple[float, Array, Array]:
        """Return the log of the densities' constants: a number, and table rows with counts."""
        weights = np.broadcast_to(self.power, self.count)
        constant = float(weights @ np.broadcast_to(np.log(self.scale.values), self.count))
        constant -= weights.sum() * np.log(2 * np.pi) / 2
        keys = row_keys(self.scale.labels, self.count)
        first = np.unique(keys, return_index=True)[1]
        return constant, _stacked([self.scale], first)[:, 0], np.bincount(keys, weights)

    def compressed(self) -> tuple[Array, Array, Array]:
        """Return few rows with the same sums of squares: values, unknowns and table rows."""
        matrix = np.empty((self.count, len(self.columns)), order="F")
        for j, column in enumerate(self.columns):
            matrix[:, j] = column.values * np.sqrt(self.power)
        keys = row_keys((x for column in self.columns for x in column.labels), self.count)
        varying = sum(bool(column.labels) for column in self.columns)
        source = np.arange(self.count)
        if keys.max() < self.count - 1:
            matrix, source = compress(matrix, keys, varying)
        unknowns = [np.broadcast_to(_part(c.unknowns, source), len(source)) for c in self.columns]
        return matrix, np.column_stack(unknowns), _stacked(self.columns, source)

    def fitted(self, solution: Solution, table: Array) -> tuple[Array, Array] | None:
        """Return each residual's posterior mean and variance, ``(rows, draws)``."""
        draws, design = table.shape[1], solution.design
        mean, variance = np.zeros((2, self.count, draws))
        step = max(1, _CHUNK_CELLS // (draws * (design.inner + design.shared + 1)))
        for start in range(0, self.count, step):
            rows = slice(start, start + step)
            strands: list[Strand] = [
                (_part(column.unknowns, rows), column.evaluate(table, rows))
                for column in self.columns
            ]
            for unknowns, values in strands:
                mean[rows] += values * solution.mean[unknowns]
            spread = solution.variance(strands, len(mean[rows]))
            if spread is None:
                return None
            variance[rows] = spread
        return mean, variance


def _stacked(columns: Sequence[Column], rows: Array) -> Array:
    """Return the table rows to multiply, ``(rows, columns, depth)``, filled up with the ones."""
    depth = max(len(column.factors) for column in columns)
    result = np.zeros((len(rows), len(columns), depth), int)
    for j, column in enumerate(columns):
        for k, factor in enumerate(column.factors):
            result[:, j, k] = _part(factor, rows)
    return result


def _joined(parts: Sequence[Array]) -> Array:
    depth = max([1, *(part.shape[1] for part in parts)])
    joined = np.zeros((sum(map(len, parts)), depth), int)
    for part, start in zip(parts, np.cumsum([0, *map(len, parts)]), strict=False):
        joined[start : start + len(part), : part.shape[1]] = part
    return joined


def assemble(pieces: Sequence[Rows]) -> tuple[Entries, Array]:
    """Return the entries of the whole problem, and the table rows that make each multiplier."""
    rows, columns, values, factors, height = [], [], [], [], 0
    for piece in pieces:
        if piece.columns:
            matrix, unknowns, table_rows = piece.compressed()
            where = np.nonzero(matrix)
            rows.append(where[0] + height)
            columns.append(unknowns[where])
            values.append(matrix[where])
            factors.append(table_rows[where])
            height += len(matrix)
    recipes = _joined(factors)
    keys = row_keys(recipes.T, len(recipes))
    entries = Entries(np.concatenate(rows), np.concatenate(columns), np.concatenate(values), keys)
    return entries, recipes[np.unique(keys, return_index=True)[1]]


def normaliser(pieces: Sequence[Rows]) -> tuple[float, Array, Array]:
    """Return the log constant: a number, and products of table rows with the count of each."""
    constants, recipes, counts = zip(*(piece.normaliser() for piece in pieces), strict=True)
    weights = np.concatenate(counts)
    return sum(constants), _joined(recipes)[weights > 0], weights[weights > 0]
