"""A fitted model on the rows to be predicted, checked to be the model that was fitted.

Calling a factory on new rows alone is wrong when it standardises, factorises or lags its input.
So the model is built on the training rows followed by the new ones, and is accepted only if the
training rows keep their likelihood and no value that was filled in affects the new rows.
"""

from collections.abc import Hashable
from dataclasses import dataclass, field, replace

import numpy as np

from bma_pp.arrays import Array, Draws
from bma_pp.errors import BmaError
from bma_pp.fitting.builders import Builder, builder_for
from bma_pp.fitting.joining import Filling, NewRows
from bma_pp.fitting.observed import Labels
from bma_pp.fitting.prepared import Prepared
from bma_pp.fitting.response import response_column
from bma_pp.graph import correlated
from bma_pp.graph.growth import Growth
from bma_pp.graph.probing import observing, same_rows
from bma_pp.graph.restoring import has_negative_index, restore
from bma_pp.graph.rows import MISFITS, agree
from bma_pp.graph.spec import Spec

PROBES = 4
"""The posterior draws at which two builds are compared."""

# Inputs that were mapped back carry the rounding of the data's own precision.
_INFERRED_TOLERANCE = 1e-5


@dataclass(frozen=True)
class Part:
    """The rows of one observed variable that are predicted.

    Attributes
    ----------
    first
        The rows before them.
    values
        Their response on the original scale, with NaN where it is not known.
    """

    first: int
    labels: Labels
    values: Array


@dataclass(frozen=True)
class Scene:
    """A model on the rows to be predicted."""

    growth: Growth
    parts: dict[str, Part]
    notes: tuple[str, ...] = field(default=())

    @property
    def spec(self) -> Spec:
        return self.growth.new


def training_scene(prepared: Prepared) -> Scene:
    """The rows that the model was fitted to."""
    parts = {k: Part(0, x, x.values) for k, x in prepared.observed.items() if x.values is not None}
    return Scene(Growth(prepared.spec, prepared.spec), parts)


def new_scene(prepared: Prepared, rows: NewRows, probes: Draws) -> Scene:
    """New rows, or a refusal if the model cannot be trusted on them."""
    return _Extension(prepared, builder_for(prepared, rows), probes).scene()


@dataclass(frozen=True)
class _Build:
    """One build that passed its check, with the probes extended to it."""

    filling: Filling
    built: Spec
    growth: Growth
    probes: Draws
    inferred: bool


class _ChangedError(BmaError):
    """The training rows did not keep their likelihood."""


@dataclass(frozen=True)
class _Extension:
    prepared: Prepared
    builder: Builder
    probes: Draws

    def scene(self) -> Scene:
        build, unknown = self._trusted()
        if build.inferred and not self._confirms(build, replace(build.filling, doubled=True)):
            raise self._changed()
        spec = build.growth.new
        if has_negative_index(spec) and not has_negative_index(self.prepared.spec):
            raise BmaError(
                "a new row has a negative index, which is how pandas codes a level that it does "
                "not know. Predict only levels seen in training, or list the others as well."
            )
        parts = {name: self._part(name, build, unknown) for name in self._lengthened(spec)}
        return Scene(build.growth, parts, self._notes(build.growth))

    def _trusted(self) -> tuple[_Build, dict[str, Array]]:
        """A build whose new rows owe nothing to fillers, and which of its values are fillers."""
        holes = frozenset(self.builder.joined.holes)
        if holes and self.builder.rereads:
            # One build is enough if the incomplete columns can be shuffled with no effect.
            try:
                return self._build(Filling(shuffled=True)), {}
            except BmaError:
                pass
        low = self._build(Filling())
        if not holes:
            return low, {}
        high = self._matching(low, Filling(holes))
        if high is None:
            raise self._lacking(
                [k for k in holes if not self._confirms(low, Filling(frozenset([k])))]
            )
        observed = low.built.observed.items()
        return low, {
            name: np.asarray(x.values != high.built.observed[name].values) for name, x in observed
        }

    def _build(self, filling: Filling) -> _Build:
        old, built = self.prepared.spec, self.builder.spec(filling)
        if built.observed.keys() != old.observed.keys():
            raise self._changed()
        self._lengthened(built, copies=2 if filling.doubled else 1)
        growth, inferred = Growth(old, built), False
        probes = self._passing(growth)
        if probes is None:
            restored = restore(old, built)
            growth, inferred = Growth(old, restored.spec, restored.codes), restored.inferred
            probes = self._passing(growth)
        if probes is None:
            raise self._changed()
        # What the factory made of the training responses may have changed; their fit has not.
        values = {name: x.values for name, x in old.observed.items() if x.values is not None}
        return _Build(
            filling, built, replace(growth, new=observing(growth.new, values)), probes, inferred
        )

    def _passing(self, growth: Growth) -> Draws | None:
        try:
            probes = growth.extend(self.probes, PROBES, np.random.default_rng(0))
            same = same_rows(growth.old, self.probes, growth.new, probes)
            return probes if same and growth.keeps_priors(self.probes, probes) else None
        except MISFITS as error:
            cause = str(error).partition("\n")[0].strip()
            raise BmaError(
                f"its arrays do not fit the new rows ({cause}). {self.builder.remedy}"
            ) from error

    def _matching(self, build: _Build, filling: Filling) -> _Build | None:
        """Another build, if it says the same about the new rows."""
        try:
            other = self._build(filling)
        except _ChangedError:
            return None
        first, second = build.growth.new, other.growth.new
        onward = Growth(first, second)
        probes = onward.extend(build.probes, PROBES, np.random.default_rng(0))
        tolerance = _INFERRED_TOLERANCE if build.inferred else 1e-9
        return other if same_rows(first, build.probes, second, probes, tolerance) else None

    def _confirms(self, build: _Build, filling: Filling) -> bool:
        return self._matching(build, filling) is not None

    def _lengthened(self, spec: Spec, copies: int = 1) -> list[str]:
        """The observed variables that hold the new rows."""
        added, gains = self.builder.joined.added * copies, {}
        for name, item in self.prepared.spec.observed.items():
            before, after = (
                np.asarray(item.values).shape,
                np.asarray(spec.observed[name].values).shape,
            )
            if before[1:] != after[1:] or after < before:
                raise BmaError(
                    f"with the new rows {name!r} goes from shape {before} to {after}. To be "
                    "predicted it must have one row for each row of the data, on its first axis."
                )
            if after > before:
                gains[name] = after[0] - before[0]
                if not item.rows and not correlated.is_correlated(spec, name):
                    raise BmaError(
                        f"{name!r} has one density for the whole series, so new rows cannot be "
                        "told from the old. Write it row by row, with lags as predictors."
                    )
        if set(gains.values()) != {added} and sum(gains.values()) != added:
            raise BmaError(
                f"{added} new rows were given, but its observations grew by {gains or 0}. The "
                "factory must keep every row of the data that it is given, and not aggregate them."
            )
        return list(gains)

    def _part(self, name: str, build: _Build, unknown: dict[str, Array]) -> Part:
        joined, item = self.builder.joined, self.prepared.observed[name]
        first, made = item.shape[0], np.asarray(build.built.observed[name].values)
        shape = (len(made) - first, *item.shape[1:])
        coords = {dim: x for dim, x in item.coords.items() if dim != item.dims[0]}
        key = None
        if shape[0] == joined.added:
            coords[item.dims[0]] = joined.labels.to_numpy()
            key = response_column(joined.training, name, np.asarray(item.values))
        if key is not None:
            self._check_order(joined.column(key, build.filling)[-shape[0] :], made[first:])
        if key in joined.new:
            values = np.array(joined.new[key], float)
        else:
            values = self._values_from_model(name, made, unknown.get(name))
        return Part(first, Labels(shape, item.dims, coords), values)

    def _values_from_model(self, name: str, made: Array, unknown: Array | None) -> Array:
        fitted = np.asarray(self.prepared.spec.observed[name].values)
        values = made.astype(float)
        if not agree(made[: len(fitted)], fitted):
            values[:] = np.nan
        elif unknown is not None:
            values[unknown] = np.nan
        transform = self.prepared.transforms.get(name)
        return (
            values[len(fitted) :] if transform is None else transform.inverse(values[len(fitted) :])
        )

    def _check_order(self, given: Array, made: Array) -> None:
        given, made = (x.reshape(len(x), -1)[:, 0].astype(float) for x in (given, made))
        steps = np.diff(made[np.argsort(given, kind="stable")])
        if (steps > 0).any() and (steps < 0).any():
            raise BmaError(
                "its factory reorders the rows, so predictions could not be matched to them. "
                "Sort the data before passing it, not in the factory."
            )

    def _notes(self, growth: Growth) -> tuple[str, ...]:
        if not growth.grown:
            return ()
        names = ", ".join(growth.grown)
        return (
            f"Entries of {names} that were not fitted, as for new levels, come from the prior.",
        )

    def _changed(self) -> BmaError:
        return _ChangedError(
            "adding the new rows changes how it treats the training rows, as ranks, quantiles, "
            "knots or sorting do, so a prediction would not be from this fit. "
            f"{self.builder.remedy}"
        )

    def _lacking(self, keys: list[Hashable]) -> BmaError:
        joined = self.builder.joined
        causes = [
            f"{key!r} is missing in {joined.holes[key].sum()} of the new rows"
            if key in joined.new
            else f"the new data has no {key!r}"
            for key in sorted(keys or joined.holes, key=str)
        ]
        return BmaError(
            f"{' and '.join(causes)}, and the prediction depends on it. Supply those values; with "
            "a lagged response, predict one step at a time."
        )
