"""A comparison as plain data, and giving it its models again."""

from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
import pymc as pm
import pytest

import bma_pp as bma
from bma_pp import records
from tests.comparison.studies import curve_data, polynomial, robust

DATA = pd.DataFrame(curve_data())
MODELS = {
    "a/b é": bma.Candidate(partial(polynomial, degree=2), tags="bend"),
    "<script> t": partial(robust, nu=3),
}
NEW = pd.DataFrame({"x": [0.0, 1.3]})


@pytest.fixture(scope="module")
def result():
    return bma.compare(MODELS, DATA, prior=[1, 2], method={"<script> t": "smc"}, seed=1, cores=1)


@pytest.fixture(scope="module")
def loaded(result, tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "result.nc"
    records.write(result.to_record(), path)
    return bma.Comparison.from_record(records.read(path))


def test_a_loaded_comparison_says_the_same(result, loaded):
    pd.testing.assert_frame_equal(loaded.summary(), result.summary(), check_exact=True)
    pd.testing.assert_frame_equal(loaded.inclusion(), result.inclusion(), check_exact=True)
    assert loaded.weights("least-squares").equals(result.weights("least-squares"))
    assert repr(loaded) == repr(result)
    assert not loaded.attached
    for needs_models in (loaded.predict, loaded.cross_validate, loaded.to_datatree):
        with pytest.raises(bma.BmaError, match="load"):
            needs_models()


def with_other_fingerprints(loaded):
    """As after an upgrade of PyMC that changes its graphs but not their values."""
    members = {name: replace(own, fingerprint=name) for name, own in loaded.members.items()}
    return bma.Comparison(members, np.array([1, 2]) / 3, loaded.seed, loaded.data, loaded.versions)


def test_it_predicts_the_same_once_it_has_its_factories(result, loaded):
    for saved in (loaded, with_other_fingerprints(loaded)):
        again = saved.attach(dict(reversed(MODELS.items())))
        expected = result.predict(NEW).summary()
        pd.testing.assert_frame_equal(again.predict(NEW).summary(), expected, check_exact=True)


def wider_robust(data):
    with pm.Model() as model:
        line = pm.Normal("a", 0, 2) + pm.Normal("b", 0, 2.01) * data["x"]
        pm.StudentT("y", 3, mu=line, sigma=0.4, observed=data["y"])
    return model


@pytest.mark.parametrize(
    ("models", "data", "words"),
    [
        ({"a/b é": partial(polynomial, degree=2, variance=10.1)}, DATA, "'a/b é'.*priors"),
        ({"a/b é": partial(robust, nu=3)}, DATA, "'a/b é'.*priors"),
        ({"<script> t": wider_robust}, DATA, "'<script> t'.*priors"),
        ({"<script> t": partial(robust, nu=4)}, DATA, "'<script> t'.*likelihood"),
        ({"<script> t": partial(polynomial, degree=1)}, DATA, "variables"),
        ({"extra": wider_robust}, DATA, "names 'extra'"),
        ({}, DATA.assign(y=DATA["y"] + 1e-4), "observations"),
        ({}, DATA.assign(x=DATA["x"] * 1.001), "likelihood"),
    ],
)
def test_other_models_or_data_are_refused(loaded, models, data, words):
    with pytest.raises(bma.BmaError, match=words):
        loaded.attach(MODELS | models, data)


def test_data_that_no_file_can_hold_is_left_out(tmp_path):
    result = bma.compare({"line": MODELS["a/b é"]}, curve_data() | {"link": np.exp})
    records.write(result.to_record(), tmp_path / "result.nc")
    assert records.read(tmp_path / "result.nc")["data"] is None
