import numpy as np
import pandas as pd
import pytest


@pytest.fixture(scope="session")
def data():
    rng = np.random.default_rng(11)
    x, group = rng.normal(5, 2, 40), np.tile(list("bdfh"), 10)
    y = 1 + 0.4 * x + np.tile([-0.6, 0.2, 0.9, -0.3], 10) + rng.normal(0, 0.5, 40)
    return pd.DataFrame({"x": x, "group": group, "y": y, "count": rng.poisson(np.exp(0.25 * x))})


@pytest.fixture(scope="session")
def regression():
    """The predictive mean and sd of a normal regression with noise 0.5 and prior sd 3."""

    def predictive(design, y, new, noise=0.5):
        covariance = np.linalg.inv(design.T @ design / 0.25 + np.eye(design.shape[1]) / 9)
        variance = np.einsum("ij,jk,ik->i", new, covariance, new) + noise**2
        return new @ covariance @ design.T @ np.asarray(y) / 0.25, np.sqrt(variance)

    return predictive
