"""Users' tables, read into pandas and checked column by column."""

import re
import sys
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from bma_pp.arrays import Array
from bma_pp.errors import BmaError

_NUMBER = re.compile(r"[(\-+−–$€£¥\s]*\d*[\d.,'’\s]*\d[.,]?([eE][-+]?\d+)?[)\-%$€£\s]*")
_DATE = re.compile(
    r"(\d{4}[-/]\d{1,2}|\d{1,4}[-/.]\d{1,2}[-/.]\d{1,4})([T\s].*)?"
    r"|(\d{1,2}[-\s])?(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?[-\s]+"
    r"(\d{1,2},?\s+)?\d{2,4}",
    re.IGNORECASE,
)
_IDENTIFIER = re.compile(r"(.*[\W_])?id|unnamed: \d+|index|row ?names?", re.IGNORECASE)
_HELD_AS_NUMBERS = {"integer", "floating", "mixed-integer-float", "decimal", "boolean", "empty"}
_HELD_AS_TIMES = {"datetime64", "datetime", "date", "time", "timedelta64", "timedelta", "period"}


def listed(names: Iterable[Any], most: int = 8) -> str:
    """Name the first few of some things."""
    names = list(names)
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return (
        ", ".join(repr(getattr(name, "item", lambda n=name: n)()) for name in names[:most]) + more
    )


def as_frame(data: Any, what: str = "data") -> pd.DataFrame:
    """Return a table as a pandas frame whose column names are distinct strings."""
    # Polars is not a dependency, and nothing can be one of its frames before it is imported.
    polars = sys.modules.get("polars")
    if polars is not None and isinstance(data, polars.DataFrame | polars.LazyFrame):
        data = {column.name: _from_polars(column, polars) for column in data.lazy().collect()}
    if isinstance(data, Mapping) or getattr(getattr(data, "dtype", None), "names", None):
        try:
            data = pd.DataFrame(data)
        except ValueError as error:
            raise BmaError(
                f"The {what} do not make a table ({error}). Give equal columns."
            ) from error
    if not isinstance(data, pd.DataFrame):
        raise BmaError(
            f"The {what} are a {type(data).__name__}. Give a pandas or Polars DataFrame, or a "
            "dict of columns. Arrays go in as regress(X, y)."
        )
    names = pd.Index([str(name).strip() for name in data.columns.tolist()], dtype=object)
    if names.has_duplicates:
        repeated = listed(names[names.duplicated()].unique())
        raise BmaError(f"The {what} have several columns called {repeated}. Rename them.")
    return data.set_axis(names, axis=1)


def _from_polars(column: Any, polars: Any) -> Any:
    if isinstance(column.dtype, polars.Enum):
        return pd.Categorical(column.to_numpy(), column.dtype.categories.to_list())
    if isinstance(column.dtype, polars.Categorical):
        return pd.Categorical(column.to_numpy())
    return column.to_numpy()


def from_matrix(matrix: Any, names: Iterable[str] | None = None) -> pd.DataFrame:
    """Return predictors that may have no names as a frame. They are then called x0, x1, …"""
    if hasattr(matrix, "columns") or isinstance(matrix, Mapping):
        return as_frame(matrix, "predictors")
    try:
        values = as_array(matrix.toarray() if hasattr(matrix, "toarray") else matrix)
    except ValueError as error:
        raise BmaError(f"The predictors do not make a matrix: {error}") from error
    values = values[:, None] if values.ndim == 1 else values
    if values.ndim != 2:
        raise BmaError(
            f"The predictors have shape {values.shape}. Call regress(formula, table), or "
            "regress(X, y) with one row of X for each value of y."
        )
    names = [f"x{j}" for j in range(values.shape[1])] if names is None else list(names)
    if len(names) != values.shape[1]:
        raise BmaError(
            f"The new rows have shape {values.shape}. Give {len(names)} columns, as in training."
        )
    return pd.DataFrame(values, columns=pd.Index(names, dtype=object), copy=False)


def as_array(values: Any) -> Array:
    """Return an array in which masked values are NaN."""
    masked = isinstance(values, np.ma.MaskedArray)
    return values.astype(float).filled(np.nan) if masked else np.asarray(values)


def filled_rows(frame: pd.DataFrame) -> Array:
    """Return which rows hold anything at all."""
    empty = np.arange(len(frame))
    for position in range(frame.shape[1]):
        column = frame.iloc[:, position]
        empty = empty[is_blank(column if len(empty) == len(frame) else column.iloc[empty])]
        if not len(empty):
            break
    filled = np.ones(len(frame), dtype=bool)
    filled[empty] = False
    return filled


def is_blank(column: pd.Series) -> Array:
    """Return which cells are missing, or are text with nothing in it."""
    blank = column.isna().to_numpy()
    if column.dtype.kind in "OU":
        spaces = [v for v in column.dropna().unique() if isinstance(v, str) and not v.strip()]
        return blank | column.isin(spaces).to_numpy()
    return blank


def holds_numbers(column: pd.Series) -> bool:
    """Whether a column's values are real numbers or truth values, whatever its dtype."""
    if isinstance(column.dtype, pd.CategoricalDtype):
        return False
    return column.dtype.kind in "biuf" or _kind(column) in _HELD_AS_NUMBERS


def holds_times(column: pd.Series) -> bool:
    """Whether a column's values are dates, times or durations."""
    return _kind(column) in _HELD_AS_TIMES


def _kind(column: pd.Series) -> str:
    if column.dtype.kind == "O":
        column = column[~is_blank(column)]
    return pd.api.types.infer_dtype(column) if len(column) else "empty"


def numbers(column: pd.Series) -> Array:
    """Return a column as floats, with NaN where it is missing."""
    if isinstance(column.dtype, pd.CategoricalDtype):
        column = column.astype(object)
    if not holds_numbers(column):
        held = column[~is_blank(column)]
        odd = held[pd.to_numeric(held.astype(str), errors="coerce").isna()]
        raise BmaError(
            f"Column {column.name!r} must hold numbers, but holds values of another type, such "
            f"as {listed([*odd.head(1), *held.head(1)][:1])}. Convert it with pandas.to_numeric."
        )
    if column.dtype.kind in "OU":
        column = column.astype(object).mask(is_blank(column))
    return column.to_numpy(dtype=float, na_value=np.nan)


def factor(column: pd.Series) -> pd.Series:
    """Return a column as a categorical, without the spaces around its text or unused levels."""
    coded = column.astype("category").cat
    levels = [
        level.strip() or None if isinstance(level, str) else level for level in coded.categories
    ]
    if levels != list(coded.categories):
        cells = np.array([*levels, None], dtype=object)[coded.codes]
        declared = isinstance(column.dtype, pd.CategoricalDtype)
        order = pd.Index(levels).dropna().unique() if declared else None
        coded = pd.Series(pd.Categorical(cells, order), column.index, name=column.name).cat
    return coded.remove_unused_categories()


def refuse_false_factor(column: pd.Series) -> None:
    """Refuse a column of text that is unlikely to be meant as a factor."""
    name, counts = column.name, factor(column).value_counts(sort=False)
    levels = [str(level) for level in counts.index]
    as_factor = f"If it is a factor, write C({quoted(str(name))}) or make it categorical."
    dates = [level for level in levels if _DATE.fullmatch(level)]
    if holds_times(column) or 2 * len(dates) > len(levels):
        raise BmaError(
            f"Column {name!r} holds dates or times. Turn it into a number, such as days since "
            f"the start, or leave it out with `- {quoted(str(name))}`. {as_factor}"
        )
    numeric = np.array([bool(_NUMBER.fullmatch(level)) for level in levels])
    if 2 * counts[numeric].sum() > counts.sum() or 2 * numeric.sum() > len(levels):
        examples = [level for level, number in zip(levels, numeric, strict=True) if not number]
        raise BmaError(
            f"Column {name!r} holds numbers as text, such as {listed([levels[numeric.argmax()]])}"
            f"{f', beside {listed(examples, 3)}' if examples else ''}. Convert it with "
            f"pandas.to_numeric, or read the file with decimal= or na_values=. {as_factor}"
        )
    folded = pd.Index(levels).str.normalize("NFKC").str.casefold()
    folded = folded.str.replace(r"[\s\x00-\x1f]+|\.$", "", regex=True)
    if folded.has_duplicates:
        alike = listed(np.array(levels)[folded.duplicated(keep=False)])
        raise BmaError(
            f"Column {name!r} has levels that differ only in letter case, spacing, a final stop or "
            f"Unicode form: {alike}. Spell them one way. If they do differ, write "
            f"C({quoted(str(name))}) or make the column categorical."
        )


def refuse_identifier(column: pd.Series) -> None:
    """Refuse a column that ``.`` has brought in, if it does no more than name the rows."""
    name, present = str(column.name), column.dropna()
    if holds_numbers(column):
        suspect = present.is_unique and len(present) > 2 and (numbers(present) % 1 == 0).all()
    else:
        suspect = present.nunique() > max(len(present) / 2, min(len(present) - 1, 10))
    if suspect:
        raise BmaError(
            f"Column {name!r} looks like an identifier: it has {present.nunique():,} different "
            f"values in {len(column):,} rows. Leave it out with `. - {quoted(name)}`, or name it "
            "in the formula if it is a predictor."
        )


def named_like_identifier(name: str) -> bool:
    """Whether a name is one that row numbers and keys usually have."""
    return bool(_IDENTIFIER.fullmatch(name))


def quoted(name: str) -> str:
    """Return a column's name as a formula must spell it."""
    return name if name.isidentifier() else f"`{name}`"


def by_row(given: Any, frame: pd.DataFrame, what: str) -> Array:
    """Return an argument that is a column's name, one number, or a value for each row."""
    if isinstance(given, str):
        if given not in frame.columns:
            raise BmaError(f"{what} names the column {given!r}, which the data do not have.")
        return numbers(frame[given])
    values = aligned(given, frame, what) if np.ndim(given) else np.full(len(frame), given)
    return numbers(pd.Series(values, name=what))


def aligned(given: Any, frame: pd.DataFrame, what: str) -> Any:
    """Return one value for each row: by label where a Series has the frame's, else by position."""
    if np.shape(given) not in ((len(frame),), (len(frame), 1)):
        raise BmaError(
            f"{what} has shape {np.shape(given)}. Give one value for each of the "
            f"{len(frame):,} rows."
        )
    if isinstance(given, pd.DataFrame):
        given = given.iloc[:, 0]
    if not isinstance(given, pd.Series):
        return as_array(given).reshape(-1)
    shuffled = not given.index.equals(frame.index) and given.index.is_unique
    if shuffled and frame.index.is_unique and given.index.isin(frame.index).all():
        given = given.loc[frame.index]
    return given.array
