"""One predicted response: a mixture over flat cells, with the labels that name them."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from bma_pp.arrays import Array
from bma_pp.averaging.mixture import Mixture, Moments
from bma_pp.errors import BmaError


@dataclass(frozen=True)
class Outcome:
    """A response variable's averaged predictive.

    Attributes
    ----------
    name, shape, dims, coords
        The variable as ArviZ should see it. ``coords`` holds labels by dimension.
    observed
        The response of these rows, where it is known.
    moments
        Exact moments, from a caller whose mixture only approximates them.
    """

    name: str
    mixture: Mixture
    shape: tuple[int, ...]
    dims: tuple[str | None, ...] | None = None
    coords: Mapping[str, Any] = field(default_factory=dict)
    observed: Array | None = None
    moments: Moments | None = None

    def index(self, size: int) -> pd.Index:
        """Label ``size`` results: the cells, or the rows of a multivariate response."""
        axes = [
            pd.Index(self.coords.get(dim, range(length)), name=dim, tupleize_cols=False)
            for dim, length in zip(self._dims(), self.shape, strict=True)
        ]
        while axes and np.prod([len(axis) for axis in axes]) > size:
            axes.pop()
        if len(axes) > 1:
            return pd.MultiIndex.from_product(axes)
        return axes[0] if axes else pd.RangeIndex(1)

    def values(self, given: Any) -> Array:
        """Flatten the values to be scored: those given, or else the known response."""
        if given is None and self.observed is None:
            raise BmaError(
                f"The new rows hold no value of {self.name!r} to score. Pass the values to this "
                "method, or include the response in the rows given to predict()."
            )
        try:
            values = np.asarray(self.observed if given is None else given, dtype=float)
            if values.shape == (self.mixture.size,):
                return values
            return np.broadcast_to(values, self.shape).reshape(-1)
        except (TypeError, ValueError) as error:
            raise BmaError(
                f"The values of {self.name!r} must be numbers of shape {self.shape}: {error}"
            ) from error

    def labelled(self, values: Array, leading: tuple[str, ...] = ()) -> xr.DataArray:
        """Shape flat cells, after any ``leading`` dimensions, as the user's variable."""
        dims = self._dims()
        coords: dict[Hashable, Array] = {
            dim: np.asarray(self.coords.get(dim, np.arange(length)))
            for dim, length in zip(dims, self.shape, strict=True)
        }
        shaped = values.reshape(values.shape[: len(leading)] + self.shape)
        return xr.DataArray(shaped, dims=(*leading, *dims), coords=coords)

    def _dims(self) -> tuple[str, ...]:
        given = self.dims or (None,) * len(self.shape)
        return tuple(dim or f"{self.name}_dim_{axis}" for axis, dim in enumerate(given))
