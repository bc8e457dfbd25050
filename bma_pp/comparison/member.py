"""One fitted model of a comparison, and the test that a factory is the one it was fitted from."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from bma_pp.arrays import Array
from bma_pp.comparison.observations import Responses
from bma_pp.comparison.source import Source
from bma_pp.errors import BmaError
from bma_pp.fitting.evidence import Evidence
from bma_pp.fitting.fit import Fit, fit_model
from bma_pp.fitting.observed import Labels
from bma_pp.fitting.prepared import Prepared

_WITNESS_DRAWS = 16


@dataclass(frozen=True, eq=False)
class Member:
    """A fit with what identifies it.

    Attributes
    ----------
    fingerprint
        A digest of the model and its data.
    key
        A digest of those with the settings, the seed and the libraries' versions.
    witness
        The model's log densities at a few of the stored draws.
    source
        Gives the model. A loaded member has none.
    """

    fit: Fit
    fingerprint: str
    key: str
    witness: Array
    responses: Responses
    source: Source | None = None

    @property
    def evidence(self) -> Evidence:
        """The fit with its model. It is made afresh each time unless there is room to keep it."""
        if self.source is not None and self.source.resident:
            return self._evidence
        return Evidence(self.fit, self.source)

    @cached_property
    def _evidence(self) -> Evidence:
        return Evidence(self.fit, self.source)

    @cached_property
    def variables(self) -> dict[str, Labels]:
        """The labels of each free variable and Deterministic."""
        return self.evidence.variables

    def to_record(self) -> dict[str, Any]:
        """Return all but the source, as plain data."""
        plain = {
            name: getattr(self, name) for name in ("fingerprint", "key", "witness", "responses")
        }
        return plain | {"fit": self.fit.to_record()}

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> Self:
        """Rebuild what `to_record` described."""
        return cls(**{**record, "fit": Fit.from_record(record["fit"])})

    def attached(self, source: Source) -> Self:
        """Return this member with its model again, or refuse a model that is not the same."""
        # A fingerprint also changes with PyMC's version and with the last bit of a computed
        # column, so one that differs sends us to the numbers.
        if source.fingerprint != self.fingerprint and (part := self._difference(source())):
            raise BmaError(
                f"Model {source.name!r} is not the one that was fitted: its {part} differ. Give "
                "the same factories and data, or run compare() again."
            )
        return replace(self, source=source)

    def _difference(self, prepared: Prepared) -> str | None:
        fit = self.fit
        if list(prepared.observed) != list(fit.observed) or not all(
            _close(item.values, fit.observed[name].values)
            for name, item in prepared.observed.items()
        ):
            return "observations"
        if fit.draws is not None:
            shapes = {name: latent.shape for name, latent in prepared.spec.free.items()}
            if shapes != {name: values.shape[1:] for name, values in fit.draws.items()}:
                return "variables"
            return None if _close(witness(prepared, fit), self.witness) else "priors or likelihood"
        try:
            again = fit_model(prepared, replace(fit.options, method="exact"), fit.seed)
        except BmaError:
            return "priors or likelihood"
        same = _close(again.log_evidence, fit.log_evidence) and _close(
            again.loo and again.loo.flat, fit.loo and fit.loo.flat
        )
        return None if same else "priors or likelihood"


def witness(prepared: Prepared, fit: Fit) -> Array:
    """Evaluate the log prior and log likelihood at the first draws. An exact fit needs none."""
    if fit.draws is None:
        return np.empty(0)
    draws = {name: values[:_WITNESS_DRAWS] for name, values in fit.draws.items()}
    terms = [
        *prepared.spec.log_prior(draws).values(),
        *prepared.spec.log_likelihood(draws).values(),
    ]
    totals = sum(term.reshape(len(term), -1).sum(axis=1) for term in terms)
    return np.append(totals, prepared.log_jacobian)


def _close(first: Any, second: Any) -> bool:
    if first is None or second is None:
        return first is second
    same_shape = np.shape(first) == np.shape(second)
    return same_shape and np.allclose(first, second, rtol=1e-10, atol=1e-10, equal_nan=True)
