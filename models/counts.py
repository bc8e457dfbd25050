"""Geometric or Poisson? Ten counts, and a Poisson prior that is improper."""

import pandas as pd
import pymc as pm

import bma_pp as bma

data = pd.DataFrame({"y": [0, 2, 1, 4, 0, 3, 1, 1, 6, 2]})


def geometric(data):
    with pm.Model() as model:
        # pm.Geometric starts at 1, and this starts at 0.
        pm.NegativeBinomial("y", n=1, p=pm.Uniform("p", 0, 1), observed=data["y"])
    return model


def poisson(data):
    with pm.Model() as model:
        pm.Poisson("y", pm.math.exp(pm.Flat("log_rate")), observed=data["y"])
    return model


models = {"geometric": geometric, "Poisson": bma.Candidate(poisson, improper="unit")}
seed = 1
