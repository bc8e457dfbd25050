"""Which degree of polynomial? Thirty simulated points on a parabola."""

from functools import partial

import numpy as np
import pandas as pd
import pymc as pm

x = np.linspace(-1, 1, 30)
noise = 0.3 * np.random.RandomState(42).randn(30)
data = pd.DataFrame({"x": x, "y": 0.5 + 0.3 * x - 0.8 * x**2 + noise})


def polynomial(data, degree):
    powers = np.vander(data["x"], degree + 1, increasing=True)
    with pm.Model(coords={"power": range(degree + 1)}) as model:
        beta = pm.Normal("beta", 0, np.sqrt(10), dims="power")
        pm.Normal("y", powers @ beta, 0.5, observed=data["y"])
    return model


models = {f"degree {degree}": partial(polynomial, degree=degree) for degree in range(1, 7)}
seed = 1
