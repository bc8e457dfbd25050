"""Replacing many rows of a least-squares problem by a few that give the same sums of squares."""

from collections.abc import Iterable

import numpy as np

from bma_pp.arrays import Array


def row_keys(labels: Iterable[Array], rows: int) -> Array:
    """Number the rows so that two share a number only if they agree in every array of labels."""
    keys = np.zeros(rows, int)
    for label in labels:
        if keys.max() < rows - 1:
            keys = np.unique(keys * (label.max() + 2) + label + 1, return_inverse=True)[1]
    return keys


def compress(matrix: Array, keys: Array, varying: int) -> tuple[Array, Array]:
    """Reduce by QR the rows that share a key.

    The first `varying` columns mean different things under different keys. Rows that QR has
    cleared of them are alike under every key, so they are pooled and reduced again.

    Returns
    -------
    matrix, source
        The new rows, and for each an original row that has its key.
    """
    order = np.argsort(keys, kind="stable")
    counts = np.bincount(keys)
    starts = np.cumsum(counts) - counts
    width = matrix.shape[1]
    kept, sources, pooled = [], [], []
    for count in np.unique(counts):
        members = order[starts[counts == count, None] + np.arange(count)]
        reduced = np.linalg.qr(matrix[members] if len(counts) > 1 else matrix[None], mode="r")
        own = reduced[:, :varying]
        kept.append(own.reshape(-1, width))
        sources.append(np.repeat(members[:, 0], own.shape[1]))
        pooled.append(reduced[:, varying:].reshape(-1, width))
    common = np.concatenate(pooled)
    if len(counts) > 1 and len(common) > width - varying:
        common = np.pad(np.linalg.qr(common[:, varying:], mode="r"), ((0, 0), (varying, 0)))
    return np.concatenate([*kept, common]), np.concatenate([*sources, np.zeros(len(common), int)])
