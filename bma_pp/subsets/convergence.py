"""Monte Carlo errors and R-hat, from batch means shaped ``(chains, batches, terms)``."""

import numpy as np

from bma_pp.arrays import Array

GOOD_R_HAT = 1.01


def standard_errors(batches: Array) -> Array:
    """Return the standard error of each term's mean.

    Batches are compared with the mean of all chains, and widened for the correlation between
    neighbours, so that chains which disagree or move slowly give a large error.
    """
    chains, length, _ = batches.shape
    gaps = batches - batches.mean(axis=(0, 1))
    variance = (gaps**2).sum(axis=(0, 1)) / (chains * length - 1)
    lagged = (gaps[:, 1:] * gaps[:, :-1]).mean(axis=(0, 1))
    correlation = np.clip(lagged / np.maximum(variance, 1e-300), 0, 1 - 2 / (length + 1))
    return np.sqrt(variance * (1 + correlation) / (1 - correlation) / (chains * length))


def r_hats(batches: Array) -> Array:
    """Return the split R-hat of each term's indicator, whose variance follows from its mean.

    See Gelman and Rubin (1992), "Inference from iterative simulation using multiple sequences".
    """
    halves = np.concatenate([half.mean(axis=1) for half in np.array_split(batches, 2, axis=1)])
    within = np.maximum(halves * (1 - halves), 0).mean(axis=0)
    return np.sqrt(1 + halves.var(axis=0, ddof=1) / (within + 1e-6))
