"""Rows and columns of users' data, whichever container holds them.

A factory must get back the kind of object that it was written for, so columns are worked on as
NumPy arrays and then put back into a container like the original.
"""

import sys
from collections import Counter
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from bma_pp.arrays import Array
from bma_pp.errors import BmaError

type Columns = dict[Hashable, Array]


def is_table(data: Any) -> bool:
    """Whether the data is in a container whose rows can be told."""
    known = isinstance(data, pd.DataFrame | pd.Series | Mapping | tuple | list | np.ndarray)
    return known or _is_polars(data, "DataFrame") or _is_polars(data, "Series")


def index_of(data: Any, rows: int) -> pd.Index:
    """The labels that pandas gives the rows, or else their positions."""
    parts = [data] if isinstance(data, pd.DataFrame) else []
    parts = parts or (list(entries_of(data).values()) if is_table(data) else [])
    labelled = (part for part in parts if isinstance(part, pd.DataFrame | pd.Series))
    return next((part.index for part in labelled if len(part) == rows), pd.RangeIndex(rows))


def entries_of(data: Any) -> dict[Hashable, Any]:
    """The named parts of the data as they are held; those of a tuple are named by position."""
    if isinstance(data, pd.DataFrame | Mapping):
        return dict(data.items())
    if _is_polars(data, "DataFrame"):
        return dict(data.to_dict())
    if isinstance(data, tuple):
        return dict(enumerate(data))
    if isinstance(data, np.ndarray | pd.Series | list) or _is_polars(data, "Series"):
        return {0: data}
    raise BmaError(
        f"Cannot tell the rows of a {type(data).__name__}. Pass the data as a pandas or Polars "
        "DataFrame, or as a dict of arrays."
    )


def row_count(data: Any) -> int:
    """The number of rows: the commonest length among the parts, the longest if they tie."""
    lengths = Counter(map(length_of, entries_of(data).values()))
    lengths.pop(None, None)
    if not lengths:
        raise BmaError("The data holds no arrays, so it has no rows.")
    return max((count, length or 0) for length, count in lengths.items())[1]


def length_of(entry: Any) -> int | None:
    """The length of an array-like, and ``None`` for anything else."""
    if isinstance(entry, list | tuple | range):
        return len(entry)
    return entry.shape[0] if getattr(entry, "shape", ()) else None


def columns_of(data: Any, rows: int | None = None) -> Columns:
    """The parts of the data that have one entry a row, as arrays."""
    rows = row_count(data) if rows is None else rows
    entries = entries_of(data).items()
    return {key: as_array(entry) for key, entry in entries if length_of(entry) == rows}


def as_array(entry: Any) -> Array:
    """A column as a NumPy array, in which missing numbers are NaN."""
    if isinstance(entry, np.ma.MaskedArray):
        return np.ma.filled(entry.astype(float), np.nan)
    ragged = isinstance(entry, list | tuple) and len({length_of(x) for x in entry}) > 1
    values = np.fromiter(entry, object) if ragged else np.asarray(entry)
    if values.dtype == object and values.ndim == 1:
        kind = pd.api.types.infer_dtype(values)
        if kind in ("integer", "floating", "mixed-integer-float", "boolean", "empty"):
            return np.where(pd.isna(values), np.nan, values).astype(float)
    return values


def take_rows(data: Any, rows: Array) -> Any:
    """The given rows, by position, in a container like the original."""
    if isinstance(data, pd.DataFrame | pd.Series):
        return data.iloc[rows]
    if _is_polars(data, "DataFrame") or _is_polars(data, "Series"):
        return data[rows]
    if isinstance(data, np.ndarray):
        return data[rows]
    if isinstance(data, list):
        return [data[row] for row in rows]
    count = row_count(data)
    parts = {
        key: take_rows(_indexable(entry), rows) if length_of(entry) == count else entry
        for key, entry in entries_of(data).items()
    }
    return tuple(parts.values()) if isinstance(data, tuple) else parts


def with_columns(data: Any, columns: Columns, index: pd.Index) -> Any:
    """Data like the original with its columns replaced; `index` labels the rows for pandas."""
    parts = {
        key: _like(entry, columns[key], index) if key in columns else entry
        for key, entry in entries_of(data).items()
    }
    if isinstance(data, pd.DataFrame):
        return pd.DataFrame(parts, index=index)
    if _is_polars(data, "DataFrame"):
        return type(data)(parts)
    if isinstance(data, Mapping):
        return parts
    return tuple(parts.values()) if isinstance(data, tuple) else parts[0]


def _like(template: Any, values: Array, index: pd.Index) -> Any:
    if isinstance(template, pd.DataFrame):
        return pd.DataFrame(values, index=index, columns=template.columns).infer_objects()
    if isinstance(getattr(template, "dtype", None), pd.CategoricalDtype):
        known = template.dtype.categories
        # New levels go last, so that the codes of the known ones stay as they were.
        levels = known.append(pd.Index(values).dropna().unique().difference(known))
        values = pd.Categorical(values, levels, template.dtype.ordered)
    if isinstance(template, pd.Series):
        return pd.Series(values, index=index, name=template.name)
    if isinstance(template, pd.Index):
        return pd.Index(values, name=template.name)
    if _is_polars(template, "Series"):
        dtype = None if template.dtype.is_numeric() else template.dtype
        cells = values.tolist() if values.dtype == object else values
        return type(template)(template.name, cells, dtype=dtype, nan_to_null=True)
    return values.tolist() if isinstance(template, list) else values


def _indexable(entry: Any) -> Any:
    kept = isinstance(entry, pd.DataFrame | pd.Series | list)
    return entry if kept or type(entry).__module__.startswith("polars") else np.asarray(entry)


def _is_polars(data: Any, kind: str) -> bool:
    # Polars is not a dependency, and nothing can be one of its objects before it is imported.
    return "polars" in sys.modules and isinstance(data, getattr(sys.modules["polars"], kind))
