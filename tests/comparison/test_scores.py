"""Held-out scores, and whether averaging delivers what it promises."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import bma_pp as bma
from tests.comparison.studies import curve_data, polynomial, polynomials

FRAME = pd.DataFrame(curve_data()).set_axis([f"row {i}" for i in range(30)])


def test_each_fold_refits_the_models_and_the_weights():
    models, labels = polynomials(1, 2, 3), np.arange(30) % 3
    scores = bma.compare(models, FRAME, prior=[1, 2, 3]).cross_validate(labels, cores=1)
    assert list(scores.summary().index) == ["bma", "stacking", "best"]
    inner = bma.compare(models, FRAME[labels != 1], prior=[1, 2, 3])
    for kind, rows in scores.rows.items():
        by_hand = inner.predict(FRAME[labels == 1], weights=kind)
        assert_allclose(scores.weights.loc[2, kind], inner.weights(kind), atol=1e-9)
        pd.testing.assert_series_equal(
            rows.loc[2, "log_score"], by_hand.log_density(), check_names=False
        )


def test_folds_give_the_same_numbers_however_they_are_shared_out(tmp_path, fitted):
    result = bma.compare(polynomials(1, 2, 3), curve_data(), seed=1)
    with ThreadPoolExecutor(1) as pool:
        for folds in (2, 3):
            serial = result.cross_validate(folds, cores=1, checkpoint=tmp_path)
            shared = result.cross_validate(folds, executor=pool)
            pd.testing.assert_frame_equal(serial.summary(), shared.summary(), check_exact=True)
    assert sorted(serial.rows["bma"].index.get_level_values("row")) == list(range(30))
    fitted.clear()
    result.cross_validate(3, cores=1, checkpoint=tmp_path)
    assert not fitted


def test_what_cannot_be_scored_is_refused(curves):
    with pytest.raises(bma.BmaError, match="from 2 to the 30 rows"):
        curves.cross_validate(31)
    with pytest.raises(bma.BmaError, match="one label for each"):
        curves.cross_validate([0, 1])
    with pytest.raises(bma.BmaError, match="no value of 'y'"):
        curves.score({"x": [0.1]})
    with pytest.raises(bma.BmaError, match="'built' cannot be built on other rows"):
        bma.compare({"built": polynomial(FRAME, 1)}).cross_validate()


@pytest.mark.slow
def test_averaging_is_calibrated_and_beats_the_best_model_when_the_truth_is_a_candidate():
    rng, degrees, tables = np.random.default_rng(0), (1, 2, 3), []
    for _ in range(250):
        beta = rng.normal(0, np.sqrt(10), rng.choice(degrees) + 1)
        x = np.r_[rng.uniform(-0.5, 0.5, 6), rng.uniform(-1, 1, 20)]
        frame = pd.DataFrame({"x": x, "y": np.polyval(beta, x) + rng.normal(0, 0.5, 26)})
        result = bma.compare(polynomials(*degrees), frame[:6], loo=False, seed=1, cores=1)
        tables.append(result.score(frame[6:], weights=["bma", "best"], ci_prob=0.9).summary())
    studies = pd.concat(tables).groupby("weights")
    mean, error = studies.mean(), studies.sem()
    assert abs(mean.loc["bma", "coverage"] - 0.9) < 3 * error.loc["bma", "coverage"] < 0.04
    assert mean.loc["best", "log_score_diff"] < -3 * error.loc["best", "log_score_diff"]
    assert mean.loc["best", "coverage"] < mean.loc["bma", "coverage"]
