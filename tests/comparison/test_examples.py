"""Worked examples whose values were computed without this package."""

from functools import partial
from itertools import product

import numpy as np
import pymc as pm
import pytest
from numpy.testing import assert_allclose
from scipy.special import betaln, gammaln

import bma_pp as bma

COUNTS = {"y": np.array([0, 2, 1, 4, 0, 3, 1, 1, 6, 2])}


def test_polynomial_degree(curves):
    table = curves.summary()
    assert set(table["method"]) == {"exact"}
    evidence = [-18.741622, -19.187645, -20.949228, -21.873326, -22.615949, -23.254863]
    assert_allclose(table["log_evidence"], evidence, atol=1e-6, rtol=0)
    probability = [0.547793, 0.350680, 0.060237, 0.023908, 0.011377, 0.006005]
    assert_allclose(table["probability"], probability, atol=1e-6, rtol=0)
    assert (table[["error", "probability_error"]] == 0).all(axis=None)
    predicted = curves.predict({"x": np.array([0, 1.2])}).summary()
    expected = [[0.246647, 0.263346, 0.009603], [0.045389, 0.427429, 0.108768]]
    assert_allclose(predicted[["mean", "within", "between"]], expected, atol=1e-6, rtol=0)
    widest = curves.predict({"x": [1.2]}, weights={"degree 6": 1}).summary()["variance"]
    assert widest.item() == pytest.approx(4.745794, abs=1e-6)


def unknown_noise(data, degree):
    with pm.Model() as model:
        mean = np.vander(data["x"], degree + 1) @ pm.Normal("beta", 0, 3, shape=degree + 1)
        pm.Normal("y", mean, pm.HalfNormal("sigma"), observed=data["y"])
    return model


@pytest.mark.parametrize("method", ["auto", "bic"])
def test_bic_weights(method):
    x = np.linspace(-1, 1, 50)
    y = 0.5 + 0.3 * x - 0.8 * x**2 + 0.2 * x**3 + 0.4 * np.random.RandomState(42).randn(50)
    models = {degree: partial(unknown_noise, degree=degree) for degree in range(1, 8)}
    result = bma.compare(models, {"x": x, "y": y}, method=method, loo=False, seed=1, cores=1)
    expected = [0.015475, 0.798213, 0.155742, 0.022115, 0.004865, 0.003070, 0.000520]
    assert_allclose(result.weights("bic"), expected, atol=1e-6, rtol=0)
    if method == "bic":
        assert_allclose(result.weights(), expected, atol=1e-6, rtol=0)
        assert result.summary()["probability_error"].isna().all()
        assert "approximat" in repr(result)


def subset(data, held):
    with pm.Model() as model:
        design = np.column_stack([np.ones(len(data["X"])), data["X"][:, held]])
        beta = pm.Normal("beta", 0, np.sqrt(10), shape=design.shape[1])
        pm.Normal("y", design @ beta, np.sqrt(0.5), observed=data["y"])
    return model


@pytest.mark.slow
def test_all_subsets_of_eight_predictors():
    rng = np.random.RandomState(42)
    x = rng.randn(100, 8)
    data = {"X": x, "y": x @ [2, -1, 0.5, 0, 0, 0, 0, 0] + 0.5 * rng.randn(100)}
    models = {}
    for flags in product([0, 1], repeat=8):
        held = np.flatnonzero(flags)
        tags = [f"x{column}" for column in held]
        models[" ".join(tags) or "none"] = bma.Candidate(partial(subset, held=held), tags=tags)
    result = bma.compare(models, data, seed=1)
    assert set(result.summary()["method"]) == {"exact"}
    inclusion = [1, 1, 1, 0.025598, 0.022175, 0.022898, 0.029842, 0.023568]
    assert_allclose(result.inclusion()["inclusion"].sort_index(), inclusion, atol=1e-6, rtol=0)
    assert result.weights()["x0 x1 x2"] == pytest.approx(0.881933, abs=1e-6)
    assert result.predict().draws(100).shape == (100, 100)


def geometric(data):
    with pm.Model() as model:
        pm.NegativeBinomial("y", n=1, p=pm.Uniform("p"), observed=data["y"])
    return model


def poisson(data):
    with pm.Model() as model:
        pm.Poisson("y", pm.math.exp(pm.Flat("log_rate")), observed=data["y"])
    return model


def counts(improper, **declared):
    return {
        "geometric": geometric,
        "poisson": bma.Candidate(poisson, improper=improper, **declared),
    }


def test_geometric_or_poisson():
    result = bma.compare(counts("unit"), COUNTS, seed=1)
    table = result.summary()
    assert set(table["method"]) == {"exact"}
    assert_allclose(table["log_evidence"], [-20.652195, -19.647177], atol=1e-6, rtol=0)
    assert_allclose(table["probability"], [0.267956, 0.732044], atol=1e-6, rtol=0)
    prediction = result.predict({"y": np.arange(4)})
    masses = [0.200924, 0.256458, 0.226778, 0.150824]
    assert_allclose(np.exp(prediction.log_density()), masses, atol=1e-6, rtol=0)
    for shown in (result, prediction, result.bayes_factor(*result), result.parameter("p")):
        assert "improper" in repr(shown)
    assert "improper" in result.to_datatree(50).attrs["notes"]


def test_an_improper_prior_needs_a_convention_and_a_finite_integral():
    with pytest.raises(bma.BmaError, match=r"'poisson'.*improper"):
        bma.compare(counts(None), COUNTS)
    with pytest.raises(bma.BmaError, match="'poisson'"):
        bma.compare(counts("unit"), {"y": np.zeros(5, int)})


def test_a_fractional_bayes_factor_spends_the_same_share_in_every_model():
    n, total, b = 10, 20, 0.1
    of_geometric = betaln(n + 1, total + 1) - betaln(b * n + 1, b * total + 1)
    of_poisson = gammaln(total) - total * np.log(n) - gammaln(b * total) + b * total * np.log(b * n)
    of_poisson -= (1 - b) * gammaln(COUNTS["y"] + 1).sum()
    result = bma.compare(counts("fractional"), COUNTS, seed=1)
    assert_allclose(result.summary()["log_evidence"], [of_geometric, of_poisson], atol=1e-6)
    assert "ractional" in repr(result)
