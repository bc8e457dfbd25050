"""Predictions on new rows are those of the fitted model, or are refused."""

import numpy as np
import pandas as pd
import polars as pl
import pymc as pm
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import bma_pp as bma

NEW = pd.DataFrame({"x": [14.0, 2.5, 6.0]}, index=["far", "low", "mid"])


def fit(model, data=None, **options):
    return bma.evidence(model, data, **{"seed": 1, "progress": False, "loo": False, **options})


def on_features(features):
    def factory(data):
        design = np.column_stack([np.ones(len(data["x"])), *features(np.asarray(data["x"]))])
        with pm.Model() as model:
            beta = pm.Normal("beta", 0, 3, shape=design.shape[1])
            pm.Normal("y", design @ beta, 0.5, observed=np.asarray(data["y"]))
        return model

    return factory


line = on_features(lambda x: [x])


def with_ones(*columns):
    return np.column_stack([np.ones(len(columns[0])), *columns])


def assert_normal(prediction, mean, sd, tolerance=1e-8):
    table = prediction.summary(ci_prob=0.9, ci_kind="eti")
    assert_allclose(table["mean"], mean, atol=tolerance)
    assert_allclose(np.sqrt(table["variance"]), sd, atol=tolerance)
    assert_allclose(table["upper"], mean + stats.norm.ppf(0.95) * sd, atol=2 * tolerance)


@pytest.mark.parametrize(
    "features",
    [
        lambda x, s: [x],
        lambda x, s: [(x - s.mean()) / s.std()],
        lambda x, s: [((x - s.mean()) / s.std()) ** k for k in (1, 2, 3)],
        lambda x, s: [(x - s.min()) / np.ptp(s)],
    ],
    ids=["raw", "standardised", "powers", "range"],
)
@pytest.mark.parametrize("rows", [1, 3])
def test_inputs_keep_their_training_scale(data, regression, features, rows):
    x, new = data["x"].to_numpy(), NEW["x"].to_numpy()[:rows]
    prediction = fit(on_features(lambda x: features(x, x)), data).predict(NEW[:rows])
    truth = regression(with_ones(*features(x, x)), data["y"], with_ones(*features(new, x)))
    assert_normal(prediction, *truth)
    assert list(prediction.summary().index) == list(NEW.index[:rows])


@pytest.mark.parametrize(
    "features",
    [
        lambda x: [stats.rankdata(x) / len(x)],
        lambda x: [np.clip((x - x.mean()) / x.std(), -3, 3)],
        lambda x: [x, np.maximum(x - np.median(x), 0)],
    ],
    ids=["ranks", "clipped", "knot"],
)
def test_inputs_that_cannot_be_mapped_back_are_refused(data, features):
    with pytest.raises(bma.BmaError, match=r"Model 'factory'.*changes how it treats the training"):
        fit(on_features(features), data).predict(NEW[:1])


def test_a_factory_that_sorts_is_refused_even_if_the_training_rows_stay(data):
    result = fit(lambda d: line(d.sort_values("x")), data.sort_values("x"))
    with pytest.raises(bma.BmaError, match="reorders"):
        result.predict(pd.DataFrame({"x": [22.0, 20.0, 23.0, 21.0]}))


def test_a_factory_that_drops_a_new_row_is_refused(data):
    with pytest.raises(bma.BmaError, match="3 new rows were given"):
        fit(lambda d: line(d[d["x"] < 13]), data).predict(NEW)


@pytest.mark.parametrize(
    ("new", "message"),
    [
        ({"y": [1.0]}, "has no 'x'"),
        ({"x": [1.0, np.nan]}, "'x' is missing in 1"),
        ({"x": ["1,5"]}, "'x' holds numbers"),
        ({"x": []}, "no rows"),
    ],
)
def test_bad_new_rows_are_named(data, new, message):
    with pytest.raises(bma.BmaError, match=message):
        fit(line, data).predict(pd.DataFrame(new))


@pytest.mark.parametrize(
    "hold", [pl.from_pandas, lambda d: d.to_dict("list"), pd.DataFrame.convert_dtypes]
)
def test_any_table_gives_the_same_prediction(data, hold):
    wanted = fit(line, data).predict(NEW).summary().to_numpy()
    assert_allclose(fit(line, hold(data)).predict(hold(NEW)).summary().to_numpy(), wanted)


def test_the_response_is_scored_where_the_new_rows_hold_it(data, regression):
    new = NEW.assign(y=[6.0, np.nan, 3.0])
    truth = regression(with_ones(data["x"]), data["y"], with_ones(new["x"]))
    result = fit(line, data)
    assert_allclose(result.predict(new).log_density(), stats.norm.logpdf(new["y"], *truth))
    assert result.predict(NEW).observed is None


def test_a_lagged_response_predicts_one_step_or_as_far_as_it_is_known(data, regression):
    y = data["y"].to_numpy()
    result = fit(lambda d: line({"x": d["y"].to_numpy()[:-1], "y": d["y"].to_numpy()[1:]}), data)
    truth = regression(with_ones(y[:-1]), y[1:], with_ones([y[-1], 2.0]))
    assert_normal(result.predict(NEW[:1]), truth[0][:1], truth[1][:1])
    assert_normal(result.predict(pd.DataFrame({"y": [2.0, np.nan]})), *truth)
    with pytest.raises(bma.BmaError, match="one step at a time"):
        result.predict(NEW)


def by_group(coding):
    def factory(data):
        codes = coding(data["group"])
        with pm.Model() as model:
            effect = pm.Normal("effect", 0, 3, shape=int(max(codes)) + 1)
            pm.Normal("y", effect[codes], 0.5, observed=data["y"])
        return model

    return factory


@pytest.mark.parametrize("sort", [False, True])
def test_factors_keep_their_levels_and_a_new_level_gets_the_prior(data, regression, sort):
    result = fit(by_group(lambda g: pd.factorize(g, sort=sort)[0]), data)
    design = np.eye(5)[np.tile(range(4), 10)]
    assert_normal(result.predict({"group": ["f"]}), *regression(design, data["y"], np.eye(5)[[2]]))
    prediction = result.predict({"group": ["f", "c", "h"]})
    assert_normal(prediction, *regression(design, data["y"], np.eye(5)[[2, 4, 3]]), tolerance=0.2)
    assert "come from the prior" in prediction.notes[0]


def test_an_unknown_level_coded_minus_one_is_refused(data):
    result = fit(by_group(lambda g: pd.Index(list("bdfh")).get_indexer(g)), data)
    with pytest.raises(bma.BmaError, match="negative index"):
        result.predict({"group": ["z"]})


@pytest.mark.parametrize("method", ["exact", "importance"])
@pytest.mark.parametrize("held", [False, True])
def test_a_built_model_takes_new_values_for_its_data(data, regression, held, method):
    with pm.Model(coords={"row": data.index}) as model:
        x = pm.Data("predictor", data["x"], dims="row")
        y = pm.Data("response", data["y"], dims="row") if held else data["y"]
        mean = pm.Normal("a", 0, 3) + pm.Normal("b", 0, 3) * (x - x.mean()) / x.std()
        pm.Normal("y", mean, 0.5, observed=y, dims="row")
    old, new = ((v - data["x"].mean()) / data["x"].std(ddof=0) for v in (data["x"], NEW["x"]))
    truth = regression(with_ones(old), data["y"], with_ones(new))
    tolerance = 1e-8 if method == "exact" else 0.04
    assert_normal(fit(model, method=method).predict({"predictor": NEW["x"]}), *truth, tolerance)
    assert_normal(fit(model, data, method=method).predict(NEW), *truth, tolerance)
    assert_allclose(x.get_value(), data["x"])


def test_a_built_model_with_a_constant_predictor_is_refused_whatever_the_row_count(data):
    with pm.Model() as model:
        x = pm.Data("x", data["x"])
        mean = pm.Normal("a") * x + pm.Normal("b") * data["count"].to_numpy()
        pm.Normal("y", mean, 0.5, observed=data["y"])
    with pytest.raises(bma.BmaError, match=r"pm\.Data"):
        fit(model).predict({"x": data["x"] + 1})


def test_a_model_with_no_predictor_needs_only_the_number_of_rows(data):
    with pm.Model() as model:
        pm.Poisson("count", pm.Gamma("rate", 2, 1), observed=data["count"])
    shape, rate = 2 + data["count"].sum(), 41
    wanted = stats.nbinom.logpmf([0, 4], shape, rate / (rate + 1))
    assert_allclose(fit(model).predict({"count": [0, 4]}).log_density(), wanted)


def test_a_response_that_depends_on_an_absent_one_integrates_it_out(data):
    def chain(data):
        with pm.Model() as model:
            first = pm.Normal("x", pm.Normal("m", 5, 0.001), 2, observed=data["x"])
            pm.Normal("y", pm.Normal("b", 0.5, 0.001) * first, 0.5, observed=data["y"])
        return model

    result = fit(chain, data)
    absent = result.predict({"group": ["b"]}).summary().loc["y"]
    assert_allclose(absent[["mean", "variance"]], [[2.5, 1.25]], atol=0.1)
    given = result.predict({"x": [8.0]}).summary().loc["y"]
    assert_allclose(given[["mean", "variance"]], [[4, 0.25]], atol=0.01)


def test_a_marginal_gaussian_process_conditions_on_the_training_rows(data):
    def process(data):
        with pm.Model() as model:
            gp = pm.gp.Marginal(cov_func=9 * pm.gp.cov.ExpQuad(1, ls=4))
            gp.marginal_likelihood("y", data[["x"]].to_numpy(), data["y"], sigma=0.5, jitter=0)
        return model

    def kernel(a, b):
        return 9 * np.exp(-(np.subtract.outer(a.to_numpy(), b.to_numpy()) ** 2) / 32)

    result = fit(process, data, loo=True)
    inverse = np.linalg.inv(kernel(data["x"], data["x"]) + 0.25 * np.eye(40))
    for rows, argument in [(NEW, NEW), (data, None)]:
        cross = kernel(rows["x"], data["x"])
        mean, variance = cross @ inverse @ data["y"], 9 - ((cross @ inverse) * cross).sum(axis=1)
        assert_normal(result.predict(argument), mean, np.sqrt(variance + 0.25), 0.02)
        assert_normal(result.predict(argument, expected=True), mean, np.sqrt(variance), 0.02)
    sd = inverse.diagonal() ** -0.5
    wanted = stats.norm.logpdf(inverse @ data["y"] * sd**2, 0, sd)
    assert_allclose(result.loo.pointwise["y"], wanted, atol=1e-6)


def test_a_random_walk_continues_from_its_last_fitted_value(data):
    def walk(data):
        with pm.Model() as model:
            start = pm.Normal.dist(0, 3)
            level = pm.GaussianRandomWalk("level", 0, 0.4, init_dist=start, shape=len(data))
            pm.Normal("y", level, 0.5, observed=data["y"])
        return model

    prior = 9 + 0.16 * np.minimum.outer(np.arange(43), np.arange(43))
    gain = prior[40:, :40] @ np.linalg.inv(prior[:40, :40] + 0.25 * np.eye(40))
    variance = (prior[40:, 40:] - gain @ prior[:40, 40:]).diagonal() + 0.25
    assert_normal(fit(walk, data).predict(NEW), gain @ data["y"], np.sqrt(variance), 0.05)


def test_a_multivariate_response_has_a_density_a_row_and_a_summary_a_cell():
    counts = np.array([[3, 1, 1], [2, 2, 4], [0, 1, 5]])

    def shares(data):
        with pm.Model() as model:
            p = pm.Dirichlet("p", np.ones(3))
            pm.Multinomial("counts", data["total"], p, observed=data["counts"])
        return model

    result = fit(shares, {"counts": counts, "total": counts.sum(axis=1)})
    prediction, alpha = result.predict({"total": [4, 10]}), 1 + counts.sum(axis=0)
    assert_allclose(prediction.summary()["mean"], np.outer([4, 10], alpha).ravel() / 22, rtol=0.03)
    values = np.array([[1, 1, 2], [5, 0, 5]])
    wanted = stats.dirichlet_multinomial.logpmf(values, alpha, [4, 10])
    assert_allclose(prediction.log_density(values), wanted, atol=0.06)
    assert (prediction.draws(50).sum(axis=2) == [4, 10]).all()
