"""The Bayesian information criterion, with the likelihood at its true maximum.

The priors serve only to say where the parameters may lie. The parameters are counted by the rank
of the map from them to the likelihood's own parameters, so constraints, redundant columns and
hyperparameters add nothing.

Schwarz (1978), Estimating the dimension of a model.
"""

from math import prod

import numpy as np

from bma_pp.arrays import Array, Draws
from bma_pp.errors import BmaError
from bma_pp.estimators import exact, laplace
from bma_pp.estimators.estimate import Estimate, Settings
from bma_pp.estimators.optimum import Objective, Peak, continuous_target, starting_points
from bma_pp.graph.correlated import is_correlated
from bma_pp.graph.moments import defining_graphs
from bma_pp.graph.spec import Spec
from bma_pp.graph.target import Target

_DIFFERENCE, _RANK = 1e-5, 1e-8


def criterion(spec: Spec, settings: Settings, starts: Draws | None = None) -> tuple[float, int]:
    """Return the criterion and the number of parameters. `starts` are draws to climb from."""
    relevant, rng = spec.relevant(), np.random.default_rng(settings.seed)
    target = continuous_target(Target(relevant), "bic")
    likelihood = _log_likelihood(relevant, target)
    rows = sum(_rows(relevant, name) for name in relevant.observed)
    if not target.size:
        return float(-2 * likelihood(np.zeros((1, 0)))[0]), 0
    if starts is None:
        points = starting_points(target, likelihood, rng)
    else:
        points = target.unconstrain(starts)
        points = points[np.argsort(-likelihood(points))[:3]]
    peak = _maximum(likelihood, points)
    # Away from the maximum, which may lie on an edge where the map loses rank.
    generic = np.clip(peak.point, -1, 1) / 2 + rng.uniform(-0.3, 0.3, target.size)
    count = max(_rank(relevant, target, point) for point in (generic, *points[-1:]))
    return float(count * np.log(rows) - 2 * peak.value), count


def estimate(spec: Spec, settings: Settings) -> Estimate:
    """Return minus half the criterion in place of the log evidence."""
    value, count = criterion(spec, settings)
    draws = None
    if exact.solve(spec) is None:
        rng, target = np.random.default_rng(settings.seed), Target(spec.relevant())
        mode = laplace.find_modes(target, rng)[0]
        draws = laplace.approximate_draws(spec, target, mode, settings.draws, rng)[0]
    reason = f"Minus half of BIC, as asked. Identified parameters: {count}."
    return Estimate(-value / 2, np.nan, "bic", reason, draws, {"parameters": count})


def _rows(spec: Spec, name: str) -> float:
    item = spec.observed[name]
    if item.rv is None and not item.rows:
        raise BmaError(
            f"BIC needs the number of rows, and the Potential {name!r} is one number. "
            "Give it a term for each row, without summing."
        )
    whole = is_correlated(spec, name) or not item.rows
    return np.size(item.values) if whole else prod(item.rows)


def _log_likelihood(spec: Spec, target: Target) -> Objective:
    def function(points: Array) -> Array:
        total = np.zeros(len(points))
        for name, values in spec.log_likelihood(target.constrain(points)).items():
            power = spec.observed[name].power
            weighted = values if power is None else np.where(power > 0, values, 0) * power
            total += weighted.reshape(len(values), -1).sum(axis=1)
        return total

    if not target.differentiable:
        return Objective(function)
    # The joint with the likelihood squared differs from the joint by the likelihood alone.
    squared = Target(spec.powered(dict.fromkeys(spec.observed, 2.0)))
    return Objective(function, lambda x: squared.gradient(x)[2] - target.gradient(x)[2])


def _maximum(likelihood: Objective, starts: Array) -> Peak:
    peaks = likelihood.peaks(starts)
    # A scale that has shrunk to rounding error is a likelihood that has no bound.
    bounded = [
        peak
        for peak in peaks
        if peak.converged and np.all(np.abs(peak.basis).max(axis=1) > 1e-11 * np.abs(peak.point))
    ]
    if not bounded:
        raise BmaError(
            "its likelihood has no maximum, as when a scale can shrink onto the data, so it has "
            "no BIC. Use the evidence, with method='auto'."
        )
    return bounded[0]


def _rank(spec: Spec, target: Target, point: Array) -> int:
    steps = np.diag(_DIFFERENCE * np.maximum(np.abs(point), 1))
    program = spec.program(defining_graphs(spec))
    up, down = (program(target.constrain(point + sign * steps)) for sign in (1, -1))
    with np.errstate(all="ignore"):
        parts = [(a - b).reshape(len(a), -1) for a, b in zip(up, down, strict=True)]
        slopes = np.nan_to_num(np.hstack(parts), posinf=0, neginf=0)
    for axis in (0, 1):
        sizes = np.abs(slopes).max(axis=axis, keepdims=True)
        slopes = slopes / np.where(sizes > 0, sizes, 1)
    return int(np.linalg.matrix_rank(slopes, rtol=_RANK))
