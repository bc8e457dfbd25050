"""Model weights: posterior probabilities, and the weights that predict held-out points best.

Throughout, there are ``M`` models and ``n`` points, and weights have shape ``(M,)``.
"""

from collections.abc import Callable

import numpy as np
from scipy.optimize import nnls
from scipy.special import log_softmax, logsumexp, softmax

from bma_pp.arrays import Array
from bma_pp.errors import BmaError

# Stacking stops when no weights can add this much to the mean log score, and refuses above
# the second figure.
_GAP_SOUGHT = 1e-10
_GAP_ACCEPTED = 1e-6
_MAX_NEWTON_STEPS = 500
_ENTRANTS = 32


def probabilities(log_weights: Array) -> Array:
    """Normalise weights given by their logarithms."""
    return softmax(log_weights)


def log_probabilities(log_weights: Array) -> Array:
    """Normalise on the log scale, where weights thousands of nats apart stay distinct."""
    return log_softmax(log_weights)


def log_odds(log_weights: Array, members: Array) -> float:
    """Return the log odds of the models in a boolean mask against all the others."""
    return float(logsumexp(log_weights[members]) - logsumexp(log_weights[~members]))


def log_odds_error(log_weights: Array, errors: Array, members: Array) -> float:
    """Return the standard error of `log_odds`, from independent errors of the log weights."""
    variance = 0.0
    for side in (members, ~members):
        held = side & np.isfinite(log_weights)
        if held.any():
            variance += np.sum((softmax(log_weights[held]) * errors[held]) ** 2)
    return float(np.sqrt(variance))


def probability_errors(probabilities: Array, errors: Array) -> Array:
    """Carry independent errors of the log evidences over to the probabilities.

    This is the delta method. A model whose error is unknown (NaN) makes every probability's
    error unknown, unless it has no probability at all.
    """
    terms = np.where(probabilities > 0, probabilities * errors, 0.0) ** 2
    rest = _sum_of_others(probabilities)
    return np.sqrt(terms * rest**2 + probabilities**2 * _sum_of_others(terms))


def _sum_of_others(values: Array) -> Array:
    # Subtracting from the total would cancel to nothing beside a dominant model.
    before = np.concatenate([[0.0], np.cumsum(values)[:-1]])
    after = np.concatenate([np.cumsum(values[::-1])[-2::-1], [0.0]])
    return before + after


def pseudo_bma(log_density: Array) -> Array:
    """Weight models by their exponentiated total leave-one-out score, given as ``(n, M)``."""
    totals = _relative_scores(log_density).sum(axis=0)
    if not np.isfinite(totals).any():
        raise BmaError(
            "Every model gives some held-out point no density, so pseudo-BMA weights do not "
            "exist. Use stacking or BMA weights."
        )
    return softmax(totals)


def stacking(log_density: Array) -> Array:
    """Return the weights whose mixture has the best log score.

    The result is certified: the objective is concave, so its gradient bounds what any other
    weights could gain. Models with the same scores share their weight equally.

    Parameters
    ----------
    log_density
        Leave-one-out log predictive densities, ``(n, M)``.

    References
    ----------
    Yao, Vehtari, Simpson and Gelman (2018), "Using stacking to average Bayesian predictive
    distributions". The solver is the constrained Newton method of Wang (2007), "On fast
    computation of the non-parametric maximum likelihood estimate of a mixing distribution".
    """
    density = _relative_scores(log_density)
    np.exp(density, out=density)
    return _shared_among_equals(density, _maximise_log_score)


def least_squares(means: Array, observed: Array, *, simplex: bool = True) -> Array:
    """Return the weights whose combined mean has the least squared error.

    Parameters
    ----------
    means
        Leave-one-out predictive means, ``(n, M)``.
    observed
        The response, ``(n,)``.
    simplex
        Keep the weights non-negative with sum one. Otherwise they are free, and the shortest
        solution is returned when there are several.

    References
    ----------
    Breiman (1996), "Stacked regressions".
    """
    if not np.isfinite(means).all():
        raise BmaError(
            "Least-squares weights need a finite leave-one-out mean from every model at every "
            "point. Use stacking weights, which need only densities."
        )
    if not simplex:
        return np.linalg.lstsq(means, observed)[0]
    residuals = means - observed[:, None]
    # The typical model sets the scale, so that one wild model cannot hide the others' differences.
    scale = np.median(np.abs(residuals).max(axis=0)) or 1.0
    return _shared_among_equals(residuals / scale, _shortest_combination)


def _relative_scores(log_density: Array) -> Array:
    """Subtract each point's best score, and drop the points that every model rules out."""
    best = log_density.max(axis=1)
    if np.isnan(best).any() or np.isposinf(best).any():
        raise BmaError(
            "A leave-one-out score is NaN or infinite, so predictive weights do not exist. "
            "Use BMA weights."
        )
    possible = np.isfinite(best)
    scores = log_density[possible].astype(float, copy=False)
    scores -= best[possible, None]
    return scores


def _shared_among_equals(columns: Array, solve: Callable[[Array], Array]) -> Array:
    """Solve for the distinct columns, so that the order of the models decides nothing."""
    keys = [hash((np.round(column, 10) + 0.0).tobytes()) for column in columns.T]
    _, first, group, sizes = np.unique(
        keys, return_index=True, return_inverse=True, return_counts=True
    )
    if len(first) == 1:
        return np.full(len(keys), 1 / len(keys))
    if len(first) == len(keys):
        return solve(columns)
    return (solve(columns[:, first]) / sizes)[group]


def _shortest_combination(columns: Array) -> Array:
    """Return the weights on the simplex that minimise the norm of ``columns @ weights``."""
    if len(columns) > columns.shape[1]:
        columns = np.linalg.qr(columns, mode="r")
    # The problem is homogeneous, so a soft constraint on the sum changes only the length of
    # the solution. The shortest column's scale keeps that length between 1/2 and 1.
    scale = np.linalg.norm(columns, axis=0).min() or 1.0
    system = np.vstack([columns / scale, np.ones(columns.shape[1])])
    target = np.append(np.zeros(len(columns)), 1.0)
    solution = nnls(system, target, maxiter=100 * system.shape[1])[0]
    return solution / solution.sum()


def _maximise_log_score(density: Array) -> Array:
    points, models = density.shape
    weights = np.full(models, 1 / models)
    for _ in range(_MAX_NEWTON_STEPS):
        mixed = density @ weights
        gradient = (1 / mixed) @ density / points
        gap = gradient.max() - 1
        if gap < _GAP_SOUGHT:
            break
        working = np.union1d(np.flatnonzero(weights), np.argsort(gradient)[-_ENTRANTS:])
        ratios = density[:, working] / mixed[:, None]
        direction = _shortest_combination(ratios - 2) - weights[working]
        step = _step_length(ratios @ direction)
        if step == 0:
            break
        weights[working] += step * direction
    if not gap < _GAP_ACCEPTED:
        raise BmaError(
            f"Stacking stopped up to {gap:.2g} nats a point short of the best weights. "
            "Remove models that nearly duplicate others, or use pseudo-BMA weights."
        )
    return weights / weights.sum()


def _step_length(change: Array) -> float:
    """Backtrack along a direction that multiplies each point's density by ``1 + change``."""
    # Newton's method only doubles a density at each step, so none may fall too far at once.
    step = 0.95 / max(0.95, -change.min())
    while step > 1e-12:
        if np.log1p(step * change).sum() >= 0.1 * step * change.sum():
            return float(step)
        step /= 2
    return 0.0
