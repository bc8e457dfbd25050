"""Checked arguments and columns, and their places in a model's graph."""

from collections.abc import Hashable, Iterable, Sequence
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm

from bma_pp.arrays import Array
from bma_pp.errors import BmaError

ROW = "row"
_TAKEN = frozenset(
    {"intercept", "coefficient", "slope", "sigma", "variance", "nu", "rate", "p", "alpha"}
    | {ROW, "predictor", "degree", "chain", "draw", "model"}
)


def positive(value: object, name: str) -> float:
    """The value of an argument that must be a positive number."""
    if not isinstance(value, Real) or not 0 < float(value) < np.inf:
        raise BmaError(f"`{name}` must be a positive number, not {value!r}.")
    return float(value)


def choice(value: str, name: str, options: Sequence[str]) -> str:
    """The option that `value` spells, whatever its letter case and separators."""
    key = str(value).strip().lower().replace("_", "-").replace(" ", "-")
    if key not in options:
        raise BmaError(f"`{name}` must be one of {', '.join(options)}, not {value!r}.")
    return key


def predictor_names(predictors: str | Iterable[str], response: str) -> tuple[str, ...]:
    """One name or several, as a tuple with no repeats and without the response."""
    names = (predictors,) if isinstance(predictors, str) else tuple(predictors)
    if not isinstance(response, Hashable):
        raise BmaError(f"y is {response!r}. Give the predictors first, and then one response.")
    if len({*names, response}) <= len(names):
        raise BmaError(
            f"The predictors {list(names)} repeat a column or include the response "
            f"{response!r}. Name each column once."
        )
    return names


def column(data: Any, name: str) -> Array:
    """A column of finite numbers, as floats."""
    if data is None:
        raise BmaError("This factory needs data: pass a table, as in compare(models, data).")
    if name not in data:
        known = ", ".join(map(repr, getattr(data, "columns", data)))
        raise BmaError(f"The data have no column {name!r}. Their columns are {known}.")
    raw = np.asarray(data[name])
    if raw.ndim != 1:
        raise BmaError(f"Column {name!r} has shape {raw.shape}. Give one number a row.")
    values = pd.Series(raw).convert_dtypes()
    if not pd.api.types.is_numeric_dtype(values):
        raise BmaError(
            f"Column {name!r} does not hold numbers. Convert it with pandas.to_numeric, or turn "
            "a factor into indicator columns with pandas.get_dummies."
        )
    numbers = values.to_numpy(dtype=float, na_value=np.nan)
    if bad := np.count_nonzero(~np.isfinite(numbers)):
        raise BmaError(
            f"Column {name!r} is missing or infinite in {bad} of {numbers.size} rows. "
            "Drop or fill those rows first, so that every model sees the same data."
        )
    return numbers


def spread(values: Array, name: str) -> float:
    """The standard deviation of a column that must vary."""
    if values.size == 0 or np.ptp(values) == 0:
        raise BmaError(f"Column {name!r} does not vary, so it has no scale. Leave it out.")
    return float(values.std())


def variable_name(name: str) -> str:
    """A column's name, changed only where PyMC or the model's own variables rule it out."""
    safe = str(name).replace("/", "_").replace(":", "_")
    return f"{safe}_" if safe in _TAKEN else safe


def row_labels(data: Any, size: int) -> Any:
    """A pandas index where it tells the rows apart, and positions otherwise."""
    labelled = isinstance(data, pd.DataFrame) and data.index.is_unique and data.index.nlevels == 1
    return data.index if labelled else range(size)


def held(values: Array, name: str) -> Any:
    """A raw column as ``pm.Data`` in the current model, where prediction can replace it."""
    return pm.Data(variable_name(name), values, dims=ROW)


def linear_effect(data: Any, predictors: Sequence[str], prior_sd: Any) -> Any:
    """The summed effect of standardised predictors, each with a normal prior.

    Adds ``coefficient`` (per standard deviation) and ``slope`` (per unit) to the current model.
    """
    columns = {name: column(data, name) for name in predictors}
    spreads = np.array([spread(values, name) for name, values in columns.items()])
    centres = np.array([values.mean() for values in columns.values()])
    design = pm.math.stack([held(values, name) for name, values in columns.items()], axis=1)
    pm.modelcontext(None).add_coord("predictor", [str(name) for name in predictors])
    coefficient = pm.Normal("coefficient", 0, prior_sd, dims="predictor")
    pm.Deterministic("slope", coefficient / spreads, dims="predictor")
    return ((design - centres) / spreads) @ coefficient
