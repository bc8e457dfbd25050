"""Models that do not describe the same observations are refused before any is fitted."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from numpy.testing import assert_allclose

import bma_pp as bma
from tests.comparison.studies import mean_of

Y = np.array([1.2, 0.7, 3.1, 2.4, 1.9, 0.9])
COUNTS = np.array([0, 2, 1, 4, 0, 3])


def model_of(likelihood):
    with pm.Model() as model:
        likelihood(pm.Gamma("rate", 2, 1))
    return model


def split():
    with pm.Model() as model:
        pm.Normal("low", pm.Normal("a"), observed=Y[:3])
        pm.Normal("high", pm.Normal("b"), observed=Y[3:])
    return model


@pytest.mark.parametrize(
    ("other", "words"),
    [
        (lambda: mean_of(np.log(Y)), r"'other' observes a function.*transform='log'"),
        (lambda: mean_of(np.sqrt(Y)), "transform='sqrt'"),
        (lambda: mean_of((Y - Y.mean()) / Y.std()), r"'other' observes.*transform='affine'"),
        (lambda: mean_of(Y[::-1]), "another order"),
        (split, "one variable"),
        (lambda: mean_of(np.r_[Y[:4], 1.91, Y[5]]), r"value 4 is 1\.9 in 'plain' and 1\.91"),
    ],
)
def test_other_values_are_refused(other, words, fitted):
    with pytest.raises(bma.BmaError, match=words):
        bma.compare({"plain": mean_of(Y), "other": other()})
    assert not fitted


def test_a_large_mean_hides_no_difference():
    with pytest.raises(bma.BmaError, match="same observations"):
        bma.compare({"a": mean_of(1e9 + Y), "b": mean_of(1e9 + Y**2)})


def test_a_dropped_row_is_refused_with_the_counts():
    data = pd.DataFrame({"y": Y, "x": [1, 2, np.nan, 4, 5, 6]})
    models = {"all": lambda d: mean_of(d["y"]), "complete": lambda d: mean_of(d.dropna()["y"])}
    with pytest.raises(bma.BmaError, match=r"'all' has 6 .* 'complete' has 5"):
        bma.compare(models, data)


def test_names_and_precision_do_not_matter():
    models = {"a": mean_of(Y), "b": mean_of(Y.astype("float32"), "obs", sigma=2)}
    result = bma.compare(models)
    assert result.summary()["stacking"].sum() == pytest.approx(1)
    assert list(result.predict().to_datatree(20).posterior_predictive) == ["y"]


def test_a_declared_logarithm_equals_the_lognormal_model():
    def lognormal(data):
        with pm.Model() as model:
            pm.LogNormal("y", pm.Normal("mu", 0, 3), 1, observed=data["y"])
        return model

    logged = bma.Candidate(lambda data: mean_of(np.log(data["y"]), "log_y"), transform="log")
    result = bma.compare({"logged": logged, "lognormal": lognormal}, {"y": Y}, seed=1)
    factor = result.bayes_factor("logged", "lognormal")
    assert abs(factor.log_bayes_factor) <= 1e-3 + 4 * factor.error
    assert_allclose(*result.pointwise().to_numpy().T, atol=0.05)
    assert_allclose(*result.predict().by_model().to_numpy().T, rtol=0.05)
    assert_allclose(result.to_datatree(20).observed_data["y"], Y)


def test_a_mass_is_not_a_density():
    poisson = model_of(lambda rate: pm.Poisson("y", rate, observed=COUNTS))
    with pytest.raises(bma.BmaError, match=r"'poisson' and 'normal'.*mass is not a density"):
        bma.compare({"poisson": poisson, "normal": mean_of(COUNTS)})
    negative = model_of(lambda rate: pm.NegativeBinomial("y", mu=rate, alpha=2, observed=COUNTS))
    assert len(bma.compare({"poisson": poisson, "negative": negative}, seed=1)) == 2


@pytest.mark.parametrize(
    "likelihood",
    [
        lambda rate: pm.HurdleGamma("y", 0.7, alpha=2, beta=rate, observed=COUNTS * 1.0),
        lambda rate: pm.Censored("y", pm.Normal.dist(rate), 0, None, observed=COUNTS * 1.0),
    ],
)
def test_a_point_mass_at_some_values_is_not_a_density_either(likelihood):
    with pytest.raises(bma.BmaError, match="'normal' gives a probability to 0 and 'mixed' to 2"):
        bma.compare({"normal": mean_of(COUNTS), "mixed": model_of(likelihood)})


def test_several_responses_are_paired_by_their_values():
    def both(order, sigma):
        with pm.Model() as model:
            for name, values in order:
                pm.Normal(name, pm.Normal(f"mean_{name}", 0, 3), sigma, observed=values)
        return model

    first = both([("u", Y), ("v", Y**2)], 1)
    swapped, straight = both([("q", Y**2), ("p", Y)], 2), both([("u", Y), ("v", Y**2)], 2)
    results = [bma.compare({"a": first, "b": other}, seed=1) for other in (swapped, straight)]
    assert_allclose(*(result.pointwise() for result in results))
    pd.testing.assert_frame_equal(*(result.predict().summary() for result in results))
    assert_allclose(*(result.weights("least-squares") for result in results))


def test_a_potential_is_compared_with_a_note_and_never_stacked():
    with pm.Model() as opaque:
        pm.Potential("fit", pm.logp(pm.Normal.dist(pm.Normal("mu", 0, 3)), Y).sum())
    result = bma.compare({"plain": mean_of(Y), "opaque": opaque}, seed=1)
    assert_allclose(result.weights(), 0.5, atol=0.01)
    assert "cannot be checked" in repr(result)
    assert result.summary()["stacking"].isna().all()
    with pytest.raises(bma.BmaError, match="'opaque'"):
        result.weights("stacking")
    with pytest.raises(bma.BmaError, match="'opaque'"):
        result.predict()
