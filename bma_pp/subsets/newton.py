"""Kernels that fit one binomial or Poisson model, and approximate its evidence.

Newton's method finds the mode for one value of g. The log likelihood is replaced by its
quadratic expansion there, which makes the integral over the coefficients Gaussian for every g.
If the posterior of g then puts the mode elsewhere, the expansion is made again at that place.
"""

from typing import NamedTuple

import numpy as np

from bma_pp.arrays import Array
from bma_pp.subsets.compiled import ALIVE, DEAD, SINGULAR, allocating_kernel, exp, log, part, sweep

UNBOUNDED = 2 * DEAD
"""The evidence of a model whose likelihood has no maximum."""

MIXED, BEST, MAXIMUM = range(3)
"""What is done with g: average over it, choose the best, or drop the prior and use BIC."""

_ITERATIONS = 200
_CONVERGED = 1e-11
_EXPANSIONS = 3
_MOVED = 0.02
_ROWS_TOGETHER = 1024


class Glm(NamedTuple):
    """The data and the prior. The slopes have precision ``precision / g``."""

    data: Array  # (columns + 1, rows) with the intercept's last
    response: Array
    weights: Array
    offset: Array
    poisson: bool
    treatment: int
    g: Array  # (nodes,)
    log_weights: Array  # (nodes,)
    first_g: float
    per_column: float  # BIC's penalty
    null_intercept: float


class Work(NamedTuple):
    """Memory for one fit. Vectors hold the slopes and then the intercept."""

    rows: Array  # (4, rows together)
    matrices: Array  # (3, side, side) the information, and two for scratch
    vectors: Array  # (4, side) the score, the coefficients, the step, and scratch
    nodes: Array  # (3, nodes)


def allocate(glm: Glm, columns: int) -> Work:
    """Return memory for models of up to this many columns."""
    side = columns + 2
    return Work(
        np.zeros((4, _ROWS_TOGETHER)),
        np.zeros((3, side, side)),
        np.zeros((4, side)),
        np.zeros((3, len(glm.g))),
    )


@part
def _likelihood(glm: Glm, work: Work, start: int, stop: int) -> float:
    """Turn a run of linear predictors into residuals and variances, and sum its likelihood."""
    eta, residual, variance = work.rows[0], work.rows[1], work.rows[2]
    response, weights, total = glm.response[start:stop], glm.weights[start:stop], 0.0
    if glm.poisson:
        for i in range(len(response)):
            mean = exp(min(eta[i], 300.0))
            total += weights[i] * (response[i] * min(eta[i], 300.0) - mean)
            residual[i], variance[i] = weights[i] * (response[i] - mean), weights[i] * mean
    else:
        for i in range(len(response)):
            small = exp(-abs(eta[i]))
            large = 1 / (1 + small)
            total += weights[i] * (response[i] * eta[i] - max(eta[i], 0.0) - log(1 + small))
            residual[i] = weights[i] * (response[i] - (large if eta[i] > 0 else small * large))
            variance[i] = weights[i] * small * large * large
    return total


@part
def _expand(glm: Glm, work: Work, columns: Array) -> float:
    """Return the log likelihood, and leave its score and information."""
    information, score, beta = work.matrices[0], work.vectors[0], work.vectors[1]
    eta, residual, variance, scaled = work.rows[0], work.rows[1], work.rows[2], work.rows[3]
    for j in range(len(columns)):
        score[j] = 0
        for k in range(j + 1):
            information[j, k] = 0
    total = 0.0
    for start in range(0, len(glm.response), len(eta)):
        stop = min(start + len(eta), len(glm.response))
        offset = glm.offset[start:stop]
        for i in range(len(offset)):
            eta[i] = offset[i]
        for j in range(len(columns)):
            x, slope = glm.data[columns[j], start:stop], beta[j]
            for i in range(len(x)):
                eta[i] += slope * x[i]
        total += _likelihood(glm, work, start, stop)
        for j in range(len(columns)):
            x, dot = glm.data[columns[j], start:stop], 0.0
            for i in range(len(x)):
                dot += x[i] * residual[i]
                scaled[i] = x[i] * variance[i]
            score[j] += dot
            for k in range(j + 1):
                other, dot = glm.data[columns[k], start:stop], 0.0
                for i in range(len(other)):
                    dot += scaled[i] * other[i]
                information[j, k] += dot
                information[k, j] = information[j, k]
    return total


@part
def _climb(glm: Glm, work: Work, columns: Array, precision: Array, weight: float) -> float:
    """Maximise the likelihood under the prior ``weight * precision``, and return its log there.

    The second of the work's matrices is left holding minus the covariance.
    """
    size, best = len(columns), DEAD
    information, system = work.matrices[0], work.matrices[1]
    score, beta, step, pull = work.vectors[0], work.vectors[1], work.vectors[2], work.vectors[3]
    for _ in range(_ITERATIONS):
        likelihood = objective = _expand(glm, work, columns)
        for j in range(size):
            pull[j] = 0
            for k in range(size - 1 if j < size - 1 else 0):
                pull[j] += weight * precision[j, k] * beta[k]
            objective -= pull[j] * beta[j] / 2
        if objective < best - 1e-10 * (1 + abs(best)):
            for j in range(size):
                step[j] /= 2
                beta[j] -= step[j]
            continue
        best, system[size, size] = objective, 0
        for j in range(size):
            system[j, size] = system[size, j] = score[j] - pull[j]
            for k in range(size):
                prior = weight * precision[j, k] if max(j, k) < size - 1 else 0.0
                system[j, k] = information[j, k] + prior
        for j in range(size):
            system[j, j] = max(system[j, j], 1e-15 * information[j, j], 1e-100)
            sweep(system, size + 1, j)
        if -system[size, size] < _CONVERGED * (1 + 1e-4 * abs(best)):
            return likelihood
        for j in range(size):
            step[j] = system[j, size]
            beta[j] += step[j]
    return UNBOUNDED


@part
def _whiten(precision: Array, count: int, root: Array, ridge: bool) -> bool:
    """Leave in ``root`` the lower triangle R with R·precision·Rᵀ = I, unless it is singular."""
    for j in range(count):
        for k in range(count):
            root[j, k] = j == k
        for k in range(j):
            along = 0.0
            for i in range(k + 1):
                along += root[k, i] * precision[j, i]
            for i in range(k + 1):
                root[j, i] -= along * root[k, i]
        pivot = 0.0
        for i in range(j + 1):
            pivot += root[j, i] * precision[j, i]
        if pivot < SINGULAR and not ridge:
            return False
        for i in range(j + 1):
            root[j, i] /= np.sqrt(pivot)
    return True


@part
def _over_g(glm: Glm, work: Work, values: Array, linear: Array) -> float:
    """Integrate the expansion at each g, leave the posterior of g, and return the log total."""
    g, mass, product = glm.g, work.nodes[0], work.nodes[1]
    for node in range(len(g)):
        mass[node], product[node] = glm.log_weights[node], 1
    for j in range(len(values)):
        value, square = max(values[j], 0.0), linear[j] ** 2 / 2
        for node in range(len(g)):
            spread = 1 + g[node] * value
            mass[node] += square * g[node] / spread
            product[node] *= spread
        if j % 3 == 2 or j == len(values) - 1:
            for node in range(len(g)):
                mass[node], product[node] = mass[node] - log(product[node]) / 2, 1
    peak, total = DEAD, 0.0
    for node in range(len(g)):
        peak = max(peak, mass[node])
    for node in range(len(g)):
        mass[node] = exp(mass[node] - peak) if glm.treatment == MIXED else mass[node] >= peak
        total += mass[node]
    for node in range(len(g)):
        mass[node] /= total
    return peak + (log(total) if glm.treatment == MIXED else 0.0)


@part
def _sandwich(left: Array, middle: Array, count: int, scratch: Array, out: Array) -> None:
    """out = left · middle · leftᵀ, for a symmetric ``middle``, on the leading ``count`` rows."""
    for j in range(count):
        for k in range(count):
            dot = 0.0
            for i in range(count):
                dot += left[j, i] * middle[k, i]
            scratch[j, k] = dot
    for j in range(count):
        for k in range(count):
            dot = 0.0
            for i in range(count):
                dot += scratch[j, i] * left[k, i]
            out[j, k] = dot


@part
def _profile(work: Work, root: Array, count: int, out: Array) -> float:
    """Integrate the intercept out of the expansion, and write the rest in whitened slopes.

    Leaves the curvature in ``out`` and the slope at zero in the step, and returns the constant.
    """
    information, profile = work.matrices[0], work.matrices[1]
    score, beta, linear, raw = work.vectors[0], work.vectors[1], work.vectors[2], work.vectors[3]
    own = max(information[count, count], 1e-100)
    constant = -log(own) / 2
    for j in range(count):
        raw[j] = score[j] - information[j, count] * score[count] / own
        constant -= raw[j] * beta[j]
        for k in range(count):
            profile[j, k] = information[j, k] - information[j, count] * information[k, count] / own
            raw[j] += profile[j, k] * beta[k]
            constant -= beta[j] * profile[j, k] * beta[k] / 2
    for j in range(count):
        linear[j] = 0
        for k in range(j + 1):
            linear[j] += root[j, k] * raw[k]
    _sandwich(root, profile, count, work.matrices[2], out)
    return constant


@part
def _moments(
    glm: Glm, work: Work, root: Array, axes: Array, values: Array, mean: Array, covariance: Array
) -> None:
    """Average the Gaussian posteriors over g, and take them back to the slopes and intercept."""
    count, mass, linear, centre = len(values), work.nodes[0], work.vectors[3], work.vectors[2]
    information, inner, back = work.matrices[0], work.matrices[1], root
    for j in range(count):
        centre[j] = 0
        for k in range(count):
            inner[j, k] = 0
    for second in range(2):
        for node in range(len(mass)):
            g = glm.g[node]
            for j in range(count if mass[node] > 1e-10 else 0):
                shrunk = g / (1 + g * max(values[j], 0.0))
                if not second:
                    centre[j] += mass[node] * shrunk * linear[j]
                    continue
                mean[j] = shrunk * linear[j] - centre[j]
                inner[j, j] += mass[node] * shrunk
                for k in range(j + 1):
                    inner[j, k] += mass[node] * mean[j] * mean[k]
                    inner[k, j] = inner[j, k]
    for j in range(count):
        for k in range(count):
            dot = 0.0
            for i in range(j, count):
                dot += root[i, j] * axes[i, k]
            covariance[j, k] = dot
    for j in range(count):
        mean[j] = 0
        for k in range(count):
            back[j, k] = covariance[j, k]
            mean[j] += back[j, k] * centre[k]
    _sandwich(back, inner, count, work.matrices[2], covariance)
    own, beta = max(information[count, count], 1e-100), work.vectors[1]
    mean[count], covariance[count, count] = beta[count], 1 / own
    for j in range(count):
        mean[count] -= information[j, count] / own * (mean[j] - beta[j])
        cross = 0.0
        for k in range(count):
            cross -= covariance[j, k] * information[k, count] / own
        covariance[j, count] = covariance[count, j] = cross
        covariance[count, count] -= cross * information[j, count] / own


@allocating_kernel
def _fit(
    glm: Glm,
    work: Work,
    columns: Array,
    precision: Array,
    root: Array,
    mean: Array,
    covariance: Array,
) -> float:
    """Return one model's log evidence, starting from the work's coefficients."""
    count, g = len(columns) - 1, glm.first_g
    if glm.treatment == MAXIMUM:
        likelihood = _climb(glm, work, columns, precision, 0.0)
        for j in range(count + 1):
            mean[j] = work.vectors[1, j] + work.matrices[1, j, count + 1]
            for k in range(count + 1):
                covariance[j, k] = -work.matrices[1, j, k]
        return likelihood + glm.per_column * count
    for expansion in range(_EXPANSIONS):
        likelihood = _climb(glm, work, columns, precision, 1 / g)
        if likelihood < ALIVE:
            return likelihood
        likelihood += _profile(work, root, count, covariance)
        values, axes = np.linalg.eigh(covariance[: max(count, 1), : max(count, 1)])
        values, linear = values[:count], work.vectors[3]
        for k in range(count):
            linear[k] = 0
            for j in range(count):
                linear[k] += axes[j, k] * work.vectors[2, j]
        likelihood += _over_g(glm, work, values, linear)
        log_g, moved = 0.0, 0.0
        for node in range(len(glm.g)):
            log_g += work.nodes[0, node] * log(glm.g[node])
        for j in range(count):
            before, after = max(values[j], 0.0) + 1 / g, max(values[j], 0.0) + exp(-log_g)
            moved += (linear[j] * (1 / after - 1 / before)) ** 2 * max(values[j], 0.0)
        if moved < _MOVED or expansion == _EXPANSIONS - 1:
            _moments(glm, work, root, axes, values, mean, covariance)
            break
        g = exp(log_g)
    return likelihood


@allocating_kernel
def fit_models(
    glm: Glm,
    work: Work,
    columns: Array,
    counts: Array,
    precisions: Array,
    ridge: bool,
    starts: Array,
    evidence: Array,
    means: Array,
    covariances: Array,
) -> None:
    """Fit each model, starting from the coefficients last found for a smaller one.

    ``starts`` holds those by number of columns, ``(sizes, columns + 1)``. With a single row,
    each fit starts from the one before.
    """
    beta, intercept = work.vectors[1], starts.shape[1] - 1
    root = np.empty((columns.shape[1], columns.shape[1]))
    for model in range(len(counts)):
        own = columns[model, : counts[model] + 1]
        if not _whiten(precisions[model], counts[model], root, ridge):
            evidence[model] = DEAD
            continue
        level = min(counts[model], len(starts) - 1)
        for warm in (True, False):
            for j in range(len(own)):
                beta[j] = starts[max(level - 1, 0), own[j]] * warm
            if not warm:
                beta[len(own) - 1] = glm.null_intercept
            found = _fit(glm, work, own, precisions[model], root, means[model], covariances[model])
            if found > ALIVE:
                break
        evidence[model] = found
        for row in range(level, len(starts)):
            for j in range(intercept):
                starts[row, j] = 0
            for j in range(len(own)):
                starts[row, own[j]] = beta[j]
