"""Draws from a regression's posterior, laid out for ArviZ."""

import numpy as np
import xarray as xr

from bma_pp.averaging.allotment import allot
from bma_pp.averaging.options import draw_count
from bma_pp.averaging.trees import SAMPLE_DIMS, mixture_tree
from bma_pp.regression.fitted import Fitted

# By default the groups with a value for each draw and row are left out beyond this many values.
_DEFAULT_CELLS = 2**25


def posterior_tree(
    fitted: Fitted, draws: int, rng: np.random.Generator, predictive: bool | None
) -> xr.DataTree:
    """Return one chain of equally weighted draws."""
    design, posed, members = fitted.design, fitted.posed, fitted.members
    draws = draw_count(draws, len(design.coefficients) + 1)
    source = allot(members.weight, draws, rng)
    drawn, noise = members.draw(source, len(posed.columns) + 1, rng)
    slopes = np.zeros((draws, len(design.coefficients)))
    slopes[:, posed.columns] = drawn[:, :-1] * posed.unit / posed.scale
    intercept = posed.origin + posed.unit * drawn[:, -1] - slopes[:, posed.columns] @ posed.centre
    rows, which = np.unique(members.model[source], return_inverse=True)
    models = fitted.solution.posterior.models[rows]
    included = np.zeros((len(models), len(design.terms)), dtype=np.int8)
    for row, model in zip(included, models, strict=True):
        row[fitted.held(model)] = 1
    posterior = xr.Dataset(
        {
            "Intercept": (SAMPLE_DIMS, intercept[None]),
            "coefficient": ((*SAMPLE_DIMS, "coefficient_name"), slopes[None]),
            "included": ((*SAMPLE_DIMS, "term"), included[which][None]),
        },
        coords={"coefficient_name": list(design.coefficients), "term": list(design.terms)},
    )
    if design.family == "gaussian":
        posterior["sigma"] = SAMPLE_DIMS, posed.unit * np.sqrt(noise)[None]
    pool = fitted.pool(design.rows, members, expected=False)
    outcome, notes = fitted.outcome(pool), list(fitted.solution.notes)
    assert outcome.observed is not None
    groups = {"observed_data": outcome.labelled(outcome.observed)}
    if predictive or (predictive is None and draws * pool.size <= _DEFAULT_CELLS):
        draw_count(draws, pool.size)
        given = pool.given(pool.linear(drawn), noise)
        scores = (given.logpmf if pool.discrete else given.logpdf)(outcome.observed)
        if pool.discrete and design.rows.weights is not None and not design.trials:
            scores *= design.rows.weights
        replicas = given.rvs(size=scores.shape, random_state=rng)
        groups["log_likelihood"] = outcome.labelled(scores[None], SAMPLE_DIMS)
        groups["posterior_predictive"] = outcome.labelled(replicas[None], SAMPLE_DIMS)
    elif predictive is None:
        notes.append("The rows are many, so their draws are left out. Ask with predictive=True.")
    datasets = {name: xr.Dataset({outcome.name: values}) for name, values in groups.items()}
    names = [fitted.name_of(model) for model in models]
    return mixture_tree({"posterior": posterior, **datasets}, which, names, "bma", notes)
