"""Priors for `regress`: on a subset's coefficients, and on the subsets themselves."""

from bma_pp.priors.coefficients import (
    BIC,
    EmpiricalBayes,
    G,
    HyperG,
    HyperGN,
    Ridge,
    UnitInformation,
    ZellnerSiow,
)
from bma_pp.priors.models import BetaBinomial, Binomial, Dilution, Uniform

__all__ = [
    "BIC",
    "BetaBinomial",
    "Binomial",
    "Dilution",
    "EmpiricalBayes",
    "G",
    "HyperG",
    "HyperGN",
    "Ridge",
    "Uniform",
    "UnitInformation",
    "ZellnerSiow",
]
