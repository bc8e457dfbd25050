"""Mixing the models' forecasts of the same rows."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from bma_pp.averaging.mixture import Mixture
from bma_pp.averaging.outcome import Outcome
from bma_pp.averaging.prediction import Prediction
from bma_pp.averaging.predictive import Predictive
from bma_pp.comparison.weighted import Weighted
from bma_pp.errors import BmaError
from bma_pp.fitting.forecast import Forecast
from bma_pp.fitting.joining import NewRows


class Forecasts:
    """Each model's forecast of some rows, made when a mixture first needs it."""

    def __init__(self, new_data: Any, expected: bool) -> None:
        self.rows = None if new_data is None else NewRows(new_data)
        self.expected = expected
        self._made: dict[str, dict[str, Forecast]] = {}

    def of(self, weighted: Weighted, model: str) -> dict[str, Forecast]:
        """Return one model's forecasts, under the comparison's names for the responses."""
        if model not in self._made:
            own = weighted.models[model].forecast(self.rows, self.expected)
            names = weighted.responses[model]
            made = {key: own[variable] for key, variable in names.items() if variable in own}
            if not made or len(made) < len(own):
                raise BmaError(
                    f"Model {model!r} holds observations in a Potential, which cannot be "
                    "predicted. Write its likelihood with observed=, or leave it out by subset()."
                )
            self._made[model] = made
        return self._made[model]

    def notes(self) -> Iterator[str]:
        """Yield the caveats of the forecasts made so far."""
        for made in self._made.values():
            for forecast in made.values():
                yield from forecast.notes


def predict(weighted: Weighted, forecasts: Forecasts, seed: int) -> Prediction:
    """Return the mixture of the forecasts, labelled as the heaviest model labels its own."""
    names = list(weighted.models)
    heaviest = names[int(np.argmax(weighted.weights))]
    templates = forecasts.of(weighted, heaviest)
    sizes = {response: forecast.predictive.size for response, forecast in templates.items()}

    def outcome(response: str) -> Outcome:
        def component(index: int) -> Predictive:
            own = forecasts.of(weighted, names[index])
            if {key: forecast.predictive.size for key, forecast in own.items()} != sizes:
                raise BmaError(
                    f"Models {heaviest!r} and {names[index]!r} do not predict the same values, so "
                    "they cannot be mixed. Make every factory keep every row that it is given."
                )
            return own[response].predictive

        return templates[response].outcome(Mixture(component, weighted.weights), response)

    outcomes = [outcome(response) for response in templates]
    return Prediction(
        outcomes,
        models=names,
        seed=seed,
        new_rows=forecasts.rows is not None,
        expected=forecasts.expected,
        kind=weighted.kind,
        notes=list(dict.fromkeys([*weighted.notes, *forecasts.notes()])),
    )
