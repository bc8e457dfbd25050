"""Small real data sets for examples. Each is openly licensed; `describe` gives its credit."""

from dataclasses import dataclass
from importlib.resources import files

import pandas as pd

from bma_pp.errors import BmaError

__all__ = ["describe", "load", "names"]

_PUBLIC = "Public domain; taken from statsmodels."


@dataclass(frozen=True)
class _Entry:
    content: str
    source: str
    licence: str = _PUBLIC
    index: str | None = None


_CATALOGUE = {
    "engel": _Entry(
        "Yearly income and food spending (foodexp) of 235 Belgian households, in francs.",
        "Koenker and Bassett (1982), Econometrica 50, 43-61.",
    ),
    "growth": _Entry(
        "Economic growth (y) of 72 countries, with 41 candidate predictors.",
        "Fernandez, Ley and Steel (2001), Journal of Applied Econometrics 16, 563-576.",
        "BSD 3-clause; taken from the R package BMS by Martin Feldkircher, Stefan Zeugner and "
        "Paul Hofmarcher. The terms are in growth.LICENSE, beside the data.",
        index="country",
    ),
    "grunfeld": _Entry(
        "Investment, market value and capital of 11 US firms, 1935 to 1954, in 1947 dollars.",
        "Grunfeld's thesis, as recreated by Kleiber and Zeileis (2008), The Grunfeld Data at 50.",
    ),
    "longley": _Entry(
        "US employment (totemp), 1947 to 1962, with six nearly collinear predictors.",
        "Longley (1967), Journal of the American Statistical Association 62, 819-841.",
    ),
    "nile": _Entry(
        "Yearly discharge of the Nile at Aswan, 1871 to 1970, in 1e8 cubic metres.",
        "Cobb (1978), Biometrika 65, 243-251.",
    ),
    "stackloss": _Entry(
        "Ammonia lost by a chemical plant in 21 runs, with three operating conditions.",
        "Brownlee (1965), Statistical Theory and Methodology in Science and Engineering.",
    ),
    "statecrime": _Entry(
        "Violent crime and murder rates of the US states in 2009, with five social measures.",
        "Statistical Abstract of the United States and American Community Survey.",
        index="state",
    ),
    "strikes": _Entry(
        "Duration in days of 62 US strikes, with unanticipated industrial production (iprod).",
        "Kennan (1985), Journal of Econometrics 28, 5-28; Bureau of Labor Statistics.",
    ),
    "visits": _Entry(
        "Visits to a doctor (mdvis), with insurance and health: every 40th row of the source.",
        "RAND Health Insurance Experiment, as in Cameron and Trivedi (2005), Microeconometrics.",
    ),
}


def names() -> tuple[str, ...]:
    """The names that `load` accepts."""
    return tuple(_CATALOGUE)


def load(name: str) -> pd.DataFrame:
    """Read one of the bundled data sets.

    Parameters
    ----------
    name
        One of `names`.

    Returns
    -------
    pandas.DataFrame
        A fresh copy, with one row an observation.

    Examples
    --------
    >>> import bma_pp as bma
    >>> bma.datasets.load("stackloss").shape
    (21, 4)
    """
    key = _key(name)
    with (files(__name__) / f"{key}.csv").open("rb") as file:
        return pd.read_csv(file, index_col=_CATALOGUE[key].index)


def describe(name: str) -> str:
    """What a data set holds, who to cite for it, and its licence."""
    entry = _CATALOGUE[_key(name)]
    return f"{entry.content}\nSource: {entry.source}\nLicence: {entry.licence}"


def _key(name: str) -> str:
    key = str(name).strip().lower()
    if key not in _CATALOGUE:
        raise BmaError(f"There is no data set {name!r}. Choose from: {', '.join(names())}.")
    return key
