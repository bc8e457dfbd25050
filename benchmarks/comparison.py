"""`compare` and what follows it, beside the same jobs written with PyMC and ArviZ."""

from functools import partial

import arviz as az
import numpy as np
import pymc as pm
import xarray as xr
from scipy import stats
from scipy.special import logsumexp

import bma_pp as bma
from benchmarks._apart import apart
from benchmarks._studies import regression_data, regressions, sample_smc, six_models
from benchmarks.harness import Row, timed
from bma_pp.averaging.weights import stacking


def run(quick):
    models = dict(list(six_models().items())[: 2 if quick else 6])
    ours, peer = (apart(job, models)[1] for job in (whole_job, whole_job_in_pymc))
    case = f"Evidence, LOO, stacking and predictions, {len(models)} new models"
    yield Row(case, ours, peer, "pm.sample_smc and az.compare", target=5)
    for points, count in [(100, 6), (2_000 if quick else 20_000, 54)]:
        yield stacking_row(points, count)
    for rows in (100, 1_000 if quick else 5_000):
        yield from after_fitting(rows)


def whole_job(models):
    result = bma.compare(models, regression_data(200), seed=1, cores=2, progress=False)
    new = {"X": regression_data(200, seed=1)["X"]}
    return result.summary(), result.predict(new).summary()


def whole_job_in_pymc(models):
    data, new = regression_data(200), regression_data(200, seed=1)["X"]
    trees, draws = {}, []
    for name, factory in models.items():
        with factory(data) as model:
            trees[name] = sample_smc(model)
            pm.compute_log_likelihood(trees[name], progressbar=False)
        draws.append(predictive_draws(model, trees[name], new))
    table = az.compare(trees, round_to="none")
    return table, mixed_summary(draws, table["weight"][list(models)].to_numpy())


def predictive_draws(model, tree, x):
    with model:
        pm.set_data({"X": x})
        drawn = pm.sample_posterior_predictive(tree, predictions=True, progressbar=False)
    return drawn.predictions["y"].to_numpy().reshape(-1, len(x))


def mixed_summary(draws, weights):
    counts = np.random.default_rng(0).multinomial(len(draws[0]), weights / weights.sum())
    mixed = np.concatenate([own[:count] for own, count in zip(draws, counts, strict=True)])
    return mixed.mean(axis=0), mixed.var(axis=0), np.quantile(mixed, [0.055, 0.945], axis=0)


def stacking_row(points, count):
    rng = np.random.default_rng(0)
    means, sds = rng.normal(0, 0.5, count), rng.uniform(0.6, 2, count)
    scores = stats.norm.logpdf(rng.standard_t(5, (points, 1)), means, sds)
    fixed = {
        "se": 1.0,
        "p": 1.0,
        "n_samples": 4000,
        "scale": "log",
        "warning": False,
        "good_k": 0.7,
    }
    loos = {
        str(i): az.ELPDDataLOO(elpd=x.sum(), elpd_i=xr.DataArray(x), n_data_points=points, **fixed)
        for i, x in enumerate(scores.T)
    }
    weights, ours = timed(lambda: stacking(scores))
    table, peer = timed(lambda: az.compare(loos, round_to="none"))
    theirs = table["weight"][list(loos)].to_numpy()
    gain = (logsumexp(scores, b=weights, axis=1) - logsumexp(scores, b=theirs, axis=1)).sum()
    case = f"Stacking, {count} models of {points:,} points"
    return Row(case, ours, peer, "az.compare", note=f"log score {gain:+.2g} nats")


def after_fitting(rows):
    models = regressions([(0, 1), (0, 1, 2)], ["normal", "logistic"])
    data, new = regression_data(rows), regression_data(2 * rows, seed=1)["X"]
    case = f"4 models of {rows:,} rows"
    compare = partial(bma.compare, models, data, seed=1, progress=False)
    result, ours = timed(compare)
    _, each = timed(
        lambda: [bma.evidence(f, data, seed=1, progress=False).loo for f in models.values()]
    )
    yield Row(f"`compare`, {case}", ours, each, "a loop of `evidence`")

    weights = np.full(4, 0.25)
    trees = {name: result[name].to_datatree(2000) for name in models}
    _, predicting = timed(lambda: result.predict({"X": new}, weights=weights).summary())
    _, peer = timed(
        lambda: mixed_summary(
            [predictive_draws(models[name](data), trees[name], new) for name in models], weights
        )
    )
    yield Row(
        f"`predict` {len(new):,} rows, {case}", predicting, peer, "pm.sample_posterior_predictive"
    )

    _, seconds = timed(lambda: result.sensitivity((0.25, 0.5, 1, 2, 4)))
    yield Row(f"`sensitivity` at 4 more scales, {case}", seconds, 4 * ours, "4 × `compare`")
    _, seconds = timed(lambda: result.cross_validate(4, progress=False))
    baseline = 4 * (ours + timed(lambda: result.score(regression_data(rows // 4, seed=2)))[1])
    yield Row(f"`cross_validate` in 4 folds, {case}", seconds, baseline, "4 × (`compare`, `score`)")
