"""Joint draws from the mixture of the models' posteriors, as a tree for ArviZ."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from math import prod

import numpy as np
import pandas as pd
import xarray as xr

from bma_pp.arrays import Array, Draws
from bma_pp.averaging.options import draw_count
from bma_pp.averaging.trees import SAMPLE_DIMS
from bma_pp.comparison.alignment import Alignment, align
from bma_pp.comparison.weighted import Weighted
from bma_pp.errors import BmaError

type Samples = Mapping[str, Mapping[str, Draws]]


def posterior_tree(
    weighted: Weighted, draws: int, var_names: Sequence[str] | None, rng: np.random.Generator
) -> xr.DataTree:
    """Draw a model and then its parameters, with their log likelihood and a replicate."""
    heaviest = weighted.models[weighted.heaviest]
    responses = {key: heaviest.fit.observed[own] for key, own in heaviest.responses.items()}
    size = 2 * sum(prod(item.shape) for item in responses.values())
    source, counts = weighted.allot(draw_count(draws, size), rng)
    if var_names is None:
        alignments = _shared(weighted, counts)
    else:
        wanted = [var_names] if isinstance(var_names, str) else var_names
        alignments = [align(name, weighted.holders(name, weighted.models)) for name in wanted]
    samples = {
        name: weighted.models[name].evidence.sample(count, rng) for name, count in counts.items()
    }
    groups = {"posterior": _posterior(alignments, source, samples)}
    if not alignments:
        # ArviZ needs a posterior, and the model is the one unknown that all draws have.
        positions = pd.Index(weighted.models).get_indexer(pd.Index(source))
        groups["posterior"] = xr.Dataset({"model_index": (SAMPLE_DIMS, positions[None])})
    for group in ("posterior_predictive", "log_likelihood"):
        arrays = {}
        for key, labels in responses.items():
            parts = {
                name: sample[group].get(weighted.models[name].responses.get(key, ""))
                for name, sample in samples.items()
            }
            if (values := _interleave(source, parts)) is not None:
                whole = values[0].size == prod(labels.shape)
                own = labels if whole else labels.first(values.ndim - 1)
                arrays[key] = own.array(values[None], SAMPLE_DIMS)
        groups[group] = xr.Dataset(arrays)
    known = {
        key: item.array(item.values) for key, item in responses.items() if item.values is not None
    }
    groups["observed_data"] = xr.Dataset(known)
    return weighted.tree({name: group for name, group in groups.items() if group}, source)


def _shared(weighted: Weighted, drawn: Iterable[str]) -> list[Alignment]:
    """The variables that all of these models have, with cells that can be matched."""
    names = set(drawn)
    own = {name: model.variables for name, model in weighted.models.items() if name in names}
    alignments = []
    for variable in next(iter(own.values())):
        if all(variable in found for found in own.values()):
            with suppress(BmaError):
                alignments.append(align(variable, weighted.holders(variable, own)))
    return alignments


def _posterior(alignments: Sequence[Alignment], source: Array, samples: Samples) -> xr.Dataset:
    arrays = {}
    axes: dict[object, pd.Index] = {}
    for alignment in alignments:
        name = alignment.name
        own = {
            model: sample["posterior"][name]
            for model, sample in samples.items()
            if model in alignment.cells
        }
        array = alignment.labelled(alignment.gather(source, own)[None], SAMPLE_DIMS)
        for axis in alignment.axes:
            # One dimension cannot have two sets of labels.
            if not axes.setdefault(axis.name, axis).equals(axis):
                array = array.rename({axis.name: f"{name}_{axis.name}"})
        arrays[name] = array
    return xr.Dataset(arrays)


def _interleave(source: Array, parts: Mapping[str, Array | None]) -> Array | None:
    """Put each model's draws in its rows, unless one lacks them or splits them otherwise."""
    present = {name: part for name, part in parts.items() if part is not None}
    if len(present) < len(parts) or len({part[0].size for part in present.values()}) > 1:
        return None
    shape = next(iter(present.values())).shape[1:]
    values = np.empty((len(source), *shape), np.result_type(*{x.dtype for x in present.values()}))
    for name, part in present.items():
        values[source == name] = part.reshape(-1, *shape)
    return values
