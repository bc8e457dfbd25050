"""Simulated data and plain PyMC factories for the benchmarks of `compare`."""

import logging
import warnings
from functools import partial
from itertools import islice, product

import numpy as np
import pymc as pm


def regression_data(rows, columns=4, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(rows, columns))
    mean = 1 + x[:, :3] @ [1.0, -0.5, 2 / np.sqrt(rows)]
    return {"X": x, "y": mean + rng.standard_t(6, rows)}


def regression(data, held, noise):
    """Exact with ``"known"`` noise, quadrature with ``"normal"``, and SMC otherwise."""
    with pm.Model() as model:
        x = pm.Data("X", data["X"])
        mean = pm.Normal("intercept", 0, 3)
        if held:
            mean = mean + x[:, list(held)] @ pm.Normal("beta", 0, 1, shape=len(held))
        sigma = 1.2 if noise == "known" else pm.HalfNormal("sigma", 2)
        seen = {"observed": data["y"], "shape": x.shape[0]}
        if noise == "student":
            pm.StudentT("y", pm.Gamma("nu", 2, 0.1), mu=mean, sigma=sigma, **seen)
        elif noise == "logistic":
            pm.Logistic("y", mean, sigma, **seen)
        else:
            pm.Normal("y", mean, sigma, **seen)
    return model


def regressions(subsets, noises):
    pairs = product(subsets, noises)
    return {f"{noise} {held}": partial(regression, held=held, noise=noise) for held, noise in pairs}


def six_models():
    return regressions([(0, 1), (0, 1, 2)], ["normal", "student", "logistic"])


def eight_sampled():
    return regressions([(0, 1), (0, 1, 2), (0, 1, 3), (0, 1, 2, 3)], ["student", "logistic"])


def exact_subsets(count):
    """Subsets of ten columns, from the full one down."""
    flags = islice(product([1, 0], repeat=10), count)
    return regressions([tuple(np.flatnonzero(flag).tolist()) for flag in flags], ["known"])


def grouped_data(groups):
    rng = np.random.default_rng(0)
    group = np.repeat(np.arange(groups), 10)
    x = rng.normal(size=len(group))
    y = rng.normal(size=groups)[group] + 0.5 * x + rng.normal(size=len(group))
    return {"group": group, "x": x, "y": y}


def hierarchy(data):
    with pm.Model() as model:
        size = int(data["group"].max()) + 1
        level = pm.Normal("level", pm.Normal("mu", 0, 3), pm.HalfNormal("tau"), shape=size)
        mean = level[data["group"]] + pm.Normal("slope") * data["x"]
        pm.Normal("y", mean, pm.HalfNormal("sigma"), observed=data["y"])
    return model


def sample_smc(model, seed=1):
    """PyMC's sampler at its defaults, without its messages."""
    logging.disable(logging.ERROR)
    warnings.simplefilter("ignore")
    return pm.sample_smc(model=model, random_seed=seed, progressbar=False)
