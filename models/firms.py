"""Do firms invest alike? Pooled, hierarchical and robust models of Grunfeld's data.

Log investment of 11 US firms over 20 years, against their log market value and capital.
"""

from functools import partial

import numpy as np
import pandas as pd
import pymc as pm

import bma_pp as bma

data = bma.datasets.load("grunfeld")
FIRMS = sorted(data["firm"].unique())


def investment(data, varying, robust):
    firm = pd.Index(FIRMS).get_indexer(data["firm"])
    predictors = np.log(data[["value", "capital"]].to_numpy() / [500, 100])
    with pm.Model(coords={"firm": FIRMS, "predictor": ["value", "capital"]}) as model:
        elasticity = pm.Normal("elasticity", 0.5, 0.5, dims="predictor")
        mean = pm.Normal("intercept", 4, 1) + predictors @ elasticity
        if varying:
            mean += pm.Normal("firm_effect", 0, pm.HalfNormal("tau", 1), dims="firm")[firm]
        sigma, observed = pm.HalfNormal("sigma", 0.5), np.log(data["invest"])
        if robust:
            pm.StudentT("invest", nu=5, mu=mean, sigma=sigma, observed=observed)
        else:
            pm.Normal("invest", mean, sigma, observed=observed)
    return model


def candidate(varying, robust):
    tags = ["firm effects"] * varying + ["heavy tails"] * robust
    factory = partial(investment, varying=varying, robust=robust)
    return bma.Candidate(factory, transform="log", tags=tags)


models = {
    "pooled": candidate(varying=False, robust=False),
    "pooled, robust": candidate(varying=False, robust=True),
    "by firm": candidate(varying=True, robust=False),
    "by firm, robust": candidate(varying=True, robust=True),
}
seed = 1
