import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import special, stats

import bma_pp as bma
from bma_pp.factories import count, linear, polynomial

NILE, STRIKES = bma.datasets.load("nile"), bma.datasets.load("strikes")


def log_evidence(factory, data, method="exact"):
    result = bma.evidence(factory(data), seed=1)
    assert result.method == method
    return result.log_evidence


@pytest.mark.parametrize("degree", [0, 1, 3, 12])
def test_polynomials_are_orthonormal_with_the_stated_prior(degree):
    y = NILE["volume"].to_numpy(float)
    basis = np.linalg.qr(np.polynomial.legendre.legvander(np.linspace(-1, 1, 100), degree))[0]
    covariance = 150**2 * np.eye(100) + y.var() * 100 * basis @ basis.T
    expected = stats.multivariate_normal(np.full(100, y.mean()), covariance).logpdf(y)
    found = log_evidence(polynomial(degree, "year", "volume", noise=150), NILE)
    assert found == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(("noise", "method"), [("conjugate", "exact"), ("unknown", "quadrature")])
def test_units_change_the_evidence_by_the_jacobian_alone(noise, method):
    factory = linear("year", "volume", noise=noise)
    scaled = NILE.assign(year=NILE["year"] * 12 - 7, volume=NILE["volume"] * 1000 + 5)
    change = log_evidence(factory, scaled, method) - log_evidence(factory, NILE, method)
    assert change == pytest.approx(-100 * np.log(1000), abs=1e-3)


def test_counts_match_their_closed_forms():
    y = STRIKES["duration"].to_numpy()
    n, total, typical = len(y), y.sum(), (y.sum() + 0.5) / len(y)
    geometric = special.betaln(2 + n, typical + total) - special.betaln(2, typical)
    poisson = special.gammaln(total + 1) - (total + 1) * np.log(n + 1 / typical)
    poisson -= np.log(typical) + special.gammaln(y + 1).sum()
    assert log_evidence(count("Geometric", "duration"), STRIKES) == pytest.approx(geometric)
    assert log_evidence(count("poisson", "duration"), STRIKES) == pytest.approx(poisson)
    exposed = count("poisson", "duration", exposure="days")
    assert log_evidence(exposed, STRIKES.assign(days=7)) == pytest.approx(poisson)


@pytest.mark.parametrize(
    ("factory", "data"),
    [
        (polynomial(3, "year", "volume", noise="conjugate"), NILE),
        (linear("year", "volume", noise=150), NILE.set_axis(NILE.index[::-1])),
        (count("negative binomial", "duration", predictors="iprod"), STRIKES),
    ],
)
def test_one_new_row_keeps_the_training_scale(factory, data):
    result = bma.compare({"m": factory}, data, seed=1, tolerance=0.1, progress=False)
    alone, among = result.predict(data.iloc[[5]]), result.predict()
    assert alone.summary()["mean"].item() == pytest.approx(among.summary()["mean"].iloc[5])


@pytest.mark.parametrize(
    "convert",
    [pl.from_pandas, pd.DataFrame.convert_dtypes, lambda d: d.astype(object), dict],
)
def test_other_containers_and_names_give_the_same(convert):
    renamed = convert(NILE.set_axis(["sigma", "flow / é"], axis=1))
    assert log_evidence(linear("sigma", "flow / é", noise="conjugate"), renamed) == pytest.approx(
        log_evidence(linear("year", "volume", noise="conjugate"), NILE)
    )


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: polynomial(-1), "degree"),
        (lambda: linear(["x", "y"]), "include the response"),
        (lambda: linear(noise=0), "positive"),
        (lambda: count("binomial"), "poisson"),
        (lambda: linear("Year", "volume")(NILE), "'year', 'volume'"),
        (lambda: linear("year", "volume")(NILE.assign(year=1)), "does not vary"),
        (lambda: linear("year", "volume")(NILE.astype(str)), "does not hold numbers"),
        (lambda: linear("year", "volume")(NILE.shift()), "1 of 100 rows"),
        (lambda: count(y="iprod")(STRIKES), "counts"),
    ],
)
def test_bad_input_is_refused_by_name(build, cause):
    with pytest.raises(bma.BmaError, match=cause):
        build()
