"""Nested data as JSON, with the contents of its arrays kept apart in a few long arrays.

JSON's own values stand for themselves. Any other value becomes ``{tag: parts}``, and only the
tags in this file can be rebuilt, so reading a record never runs code that a file chooses.
"""

import datetime as dt
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from decimal import Decimal
from typing import Any

import numpy as np
import pandas as pd

from bma_pp.arrays import Array
from bma_pp.errors import BmaError

_BYTES = "uint8"
_NETCDF_TYPES = frozenset({"float64", "float32", "int64", "int32", "uint64"})


class Encoder:
    """Turns values into JSON's types, and gathers their arrays by type."""

    def __init__(self) -> None:
        self._pieces: dict[str, list[Array]] = defaultdict(list)
        self._sizes: Counter[str] = Counter()

    def pools(self) -> dict[str, Array]:
        """The arrays met so far, end to end."""
        return {name: np.concatenate(pieces) for name, pieces in self._pieces.items()}

    def encode(self, value: Any) -> Any:
        if isinstance(value, np.number | np.bool_) and not isinstance(value, np.timedelta64):
            value = value.item()
        if value is None or isinstance(value, str | float):
            return value
        if isinstance(value, int):
            # Python refuses to parse very long decimal integers, such as a count of subsets.
            return value if value.bit_length() < 64 else {"int": [hex(value)]}
        if isinstance(value, list):
            return [self.encode(item) for item in value]
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            return {"array": self._pack(value)}
        tag, *parts = _split(value)
        return {tag: self.encode(parts)}

    def _pack(self, array: Array) -> list[Any]:
        pool = array.dtype.name if array.dtype.name in _NETCDF_TYPES else _BYTES
        flat = array.astype(array.dtype.newbyteorder("="), copy=False).ravel()
        piece, start = flat.view(pool), self._sizes[pool]
        self._pieces[pool].append(piece)
        self._sizes[pool] += piece.size
        return [pool, start, start + piece.size, flat.dtype.str, array.shape]


def decode(value: Any, pools: Mapping[str, Array]) -> Any:
    """The value that `Encoder.encode` was given."""
    if isinstance(value, list):
        return [decode(item, pools) for item in value]
    if not isinstance(value, dict):
        return value
    ((tag, parts),) = value.items()
    if tag == "array":
        pool, start, stop, dtype, shape = parts
        return np.require(pools[pool][start:stop].view(dtype), requirements="A").reshape(shape)
    return _BUILDERS[tag](*decode(parts, pools))


def _split(value: Any) -> tuple[Any, ...]:
    """A tag, followed by the arguments of its builder."""
    match value:
        case Mapping():
            return "dict", list(value), list(value.values())
        case tuple():
            return "tuple", list(value)
        case set() | frozenset():
            return type(value).__name__, sorted(value, key=repr)
        case range():
            return "range", value.start, value.stop, value.step
        case bytes():
            return "bytes", np.frombuffer(value, np.uint8)
        case np.ndarray():
            return "objects", value.ravel().tolist(), value.shape
        case np.datetime64() | np.timedelta64():
            return "scalar", np.asarray(value)
        case pd.DataFrame():
            return "frame", [_values(c) for _, c in value.items()], value.index, value.columns
        case pd.Series():
            return "series", _values(value), value.index, value.name
        case pd.RangeIndex():
            return "range_index", value.start, value.stop, value.step, value.name
        case pd.MultiIndex():
            return "multi_index", list(value.levels), list(value.codes), list(value.names)
        case pd.Index():
            return "index", _values(value), value.name
        case pd.Categorical():
            return "categorical", value.codes, value.categories, value.ordered
        case pd.arrays.DatetimeArray():
            return "zoned", value.tz_convert(None).to_numpy(), str(value.tz)
        case pd.arrays.IntegerArray() | pd.arrays.FloatingArray() | pd.arrays.BooleanArray():
            return "nullable", value.to_numpy(value.dtype.numpy_dtype, na_value=0), value.isna()
        case pd.api.extensions.ExtensionArray():
            return "extension", list(value), str(value.dtype)
    return _split_scalar(value)


def _split_scalar(value: Any) -> tuple[Any, ...]:
    if value is pd.NA or value is pd.NaT:
        return ("na",) if value is pd.NA else ("nat",)
    match value:
        case pd.Timestamp():
            return "timestamp", value.to_datetime64(), value.tz and str(value.tz)
        case dt.timedelta():
            return "timedelta", pd.Timedelta(value).to_timedelta64()
        case dt.datetime():
            return "datetime", value.isoformat()
        case dt.date():
            return "date", value.isoformat()
        case dt.time():
            return "time", value.isoformat()
        case pd.Period():
            return "period", value.ordinal, value.freqstr
        case pd.Interval():
            return "interval", value.left, value.right, value.closed
        case Decimal():
            return "decimal", str(value)
    raise BmaError(
        f"Cannot save {value!r:.60}, which is a {type(value).__name__}. Use text, numbers or "
        "dates for names, labels and data."
    )


def _values(column: pd.Series | pd.Index) -> Any:
    return column.to_numpy() if isinstance(column.dtype, np.dtype) else column.array


def _objects(items: list[Any], shape: tuple[int, ...]) -> Array:
    return np.fromiter(items, object, math.prod(shape)).reshape(shape)


def _frame(columns: list[Any], index: pd.Index, names: pd.Index) -> pd.DataFrame:
    series = {at: pd.Series(values, dtype=values.dtype) for at, values in enumerate(columns)}
    return pd.DataFrame(series, index=range(len(index))).set_axis(index).set_axis(names, axis=1)


def _timestamp(moment: np.datetime64, zone: str | None) -> pd.Timestamp:
    return pd.Timestamp(moment, tz="UTC").tz_convert(zone)


_BUILDERS: dict[str, Callable[..., Any]] = {
    "int": lambda digits: int(digits, 16),
    "dict": lambda keys, values: dict(zip(keys, values, strict=True)),
    "tuple": tuple,
    "set": set,
    "frozenset": frozenset,
    "range": range,
    "bytes": np.ndarray.tobytes,
    "objects": _objects,
    "scalar": lambda array: array[()],
    "frame": _frame,
    "series": lambda values, index, name: pd.Series(values, index, values.dtype, name),
    "range_index": lambda start, stop, step, name: pd.RangeIndex(start, stop, step, name=name),
    "multi_index": lambda levels, codes, names: pd.MultiIndex(levels, codes, names=names),
    "index": lambda values, name: pd.Index(values, values.dtype, name=name, tupleize_cols=False),
    "categorical": pd.Categorical.from_codes,
    "zoned": lambda utc, zone: pd.DatetimeIndex(utc, tz="UTC").tz_convert(zone).array,
    "nullable": lambda values, missing: pd.Series(pd.array(values)).mask(missing).array,
    "extension": pd.array,
    "na": lambda: pd.NA,
    "nat": lambda: pd.NaT,
    "timestamp": _timestamp,
    "timedelta": pd.Timedelta,
    "datetime": dt.datetime.fromisoformat,
    "date": dt.date.fromisoformat,
    "time": dt.time.fromisoformat,
    "period": lambda ordinal, freq: pd.Period(ordinal=ordinal, freq=freq),
    "interval": pd.Interval,
    "decimal": Decimal,
}
