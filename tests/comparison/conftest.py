import pytest

import bma_pp as bma
from bma_pp.comparison import running
from tests.comparison.studies import curve_data, polynomials


@pytest.fixture(scope="session")
def curves():
    return bma.compare(polynomials(1, 2, 3, 4, 5, 6), curve_data(), seed=1, cores=1)


@pytest.fixture
def fitted(monkeypatch):
    """The names of the models that this process goes on to fit, in order."""
    names, fit_model = [], running.fit_model

    def recording(prepared, *arguments):
        names.append(prepared.name)
        return fit_model(prepared, *arguments)

    monkeypatch.setattr(running, "fit_model", recording)
    return names
