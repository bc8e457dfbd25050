"""Averaging against stacking, on simulated data that none of the candidates produced."""

from functools import partial

import numpy as np
import pandas as pd
import pymc as pm


def simulate(rows, among, seed):
    """A line in `a` alone, which is `among` the candidates, or a plane in both, which is not."""
    a, b, noise = np.random.default_rng(seed).normal(size=(3, rows))
    return pd.DataFrame({"a": a, "b": b, "y": a + (0 if among else b) + 0.5 * noise})


def line(data, predictor):
    with pm.Model() as model:
        sigma = pm.math.sqrt(pm.InverseGamma("variance", alpha=2, beta=1))
        slope = pm.Normal("slope", 0, 2 * sigma)
        pm.Normal("y", slope * data[predictor].to_numpy(), sigma, observed=data["y"])
    return model


data = simulate(200, among=False, seed=1)
models = {f"line in {name}": partial(line, predictor=name) for name in "ab"}
seed = 1
