"""Models and data that several test files use."""

from functools import partial

import numpy as np
import pymc as pm


def curve_data():
    x = np.linspace(-1, 1, 30)
    return {"x": x, "y": 0.5 + 0.3 * x - 0.8 * x**2 + 0.3 * np.random.RandomState(42).randn(30)}


def polynomial(data, degree, variance=10.0):
    design = np.vander(np.asarray(data["x"]), degree + 1, increasing=True)
    with pm.Model(coords={"power": range(degree + 1)}) as model:
        beta = pm.Normal("beta", 0, np.sqrt(variance), dims="power")
        pm.Deterministic("at_one", beta.sum())
        pm.Normal("y", design @ beta, 0.5, observed=data["y"])
    return model


def polynomials(*degrees):
    return {f"degree {degree}": partial(polynomial, degree=degree) for degree in degrees}


def polynomial_posterior(data, degree):
    """The mean and covariance of `polynomial`'s coefficients, by the textbook formula."""
    design = np.vander(data["x"], degree + 1, increasing=True)
    covariance = np.linalg.inv(design.T @ design / 0.25 + np.eye(degree + 1) / 10)
    return covariance @ design.T @ data["y"] / 0.25, covariance


def robust(data, nu):
    with pm.Model() as model:
        line = pm.Normal("a", 0, 2) + pm.Normal("b", 0, 2) * data["x"]
        pm.StudentT("y", nu, mu=line, sigma=0.4, observed=data["y"])
    return model


def robusts(*nus):
    return {f"t{nu}": partial(robust, nu=nu) for nu in nus}


def mean_of(values, name="y", sigma=1.0):
    with pm.Model() as model:
        pm.Normal(name, pm.Normal("mu", 0, 3), sigma, observed=values)
    return model
