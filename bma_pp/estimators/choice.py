"""The one way into the estimators: audit the model, run a method, and normalise the prior."""

from collections.abc import Callable
from dataclasses import replace
from math import hypot, sqrt

from bma_pp.errors import BmaError
from bma_pp.estimators import automatic, bic, bridge, exact, importance, laplace, quadrature, smc
from bma_pp.estimators.audit import check_defined
from bma_pp.estimators.estimate import Estimate, Settings
from bma_pp.estimators.prior_mass import log_prior_mass, unnormalised
from bma_pp.graph.spec import Spec

METHODS: dict[str, Callable[[Spec, Settings], Estimate]] = {
    "auto": automatic.estimate,
    "exact": exact.estimate,
    "quadrature": quadrature.estimate,
    "smc": smc.estimate,
    "bridge": bridge.estimate,
    "importance": importance.estimate,
    "laplace": laplace.estimate,
    "bic": bic.estimate,
}


def estimate(spec: Spec, method: str, settings: Settings) -> Estimate:
    """Return a model's evidence by the named method."""
    if method not in METHODS:
        raise BmaError(f"method={method!r} is not known. Use one of {', '.join(METHODS)}.")
    if exact.solve(spec) is None and spec.relevant().free:
        check_defined(spec.relevant())
    if method == "bic" or unnormalised(spec) is None:
        return METHODS[method](spec, settings)
    settings = replace(settings, tolerance=settings.tolerance / sqrt(2))
    mass, error = log_prior_mass(spec, settings)
    result = METHODS[method](spec, settings)
    shifted = {
        k: result.diagnostics[k] - mass for k in {"replicates", "tempering"} & {*result.diagnostics}
    }
    return replace(
        result,
        log_evidence=result.log_evidence - mass,
        error=hypot(result.error, error),
        reason=f"{result.reason} The prior was renormalised: its log mass is {mass:.3f}.",
        diagnostics={**result.diagnostics, **shifted, "log_prior_mass": mass},
    )
