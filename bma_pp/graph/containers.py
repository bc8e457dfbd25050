"""Adding rows to a built model through its ``pm.Data`` containers."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from bma_pp.arrays import Array
from bma_pp.graph import reading
from bma_pp.graph.nodes import reached
from bma_pp.graph.rows import Known, fixed_parts, resized
from bma_pp.graph.spec import Spec


def containers(spec: Spec) -> dict[str, Array]:
    """The values of the model's ``pm.Data``, by name."""
    return {x.name: spec.known[x] for x in spec.model.data_vars if x in spec.known}


def with_rows(spec: Spec, longer: Mapping[str, Array], old: int, new: int) -> Spec:
    """Return the model with `longer` containers and observations: `new` rows in place of `old`."""
    model = spec.model
    known: Known = {**spec.known, **{model[name]: values for name, values in longer.items()}}
    for name in longer:
        dim = next(iter(model.named_vars_to_dims.get(name, ())), None)
        if dim in model.dim_lengths:
            known[model.dim_lengths[dim]] = np.array(new)
    observed = dict(spec.observed)
    for name in spec.observed.keys() & longer.keys():
        item = spec.observed[name]
        known[item.rv] = longer[name].astype(model[name].dtype)
        rows = (new, *item.rows[1:]) if item.rows else ()
        observed[name] = replace(item, values=known[item.rv], rows=rows)
    known |= resized(_shapes(spec), old, new)
    free = reading.latents(model, {x.rv: x.density for x in spec.free.values()}, known)
    return replace(spec, free=free, observed=observed, known=known)


def container_of(spec: Spec, name: str) -> str | None:
    """The name of the container that holds a variable's observations, if one does."""
    item = spec.observed[name]
    passed = reached([spec.model.rvs_to_values[item.rv]], set(spec.model.data_vars))
    return next(
        (x.name for x in passed if np.array_equal(spec.known[x], spec.known[item.rv])), None
    )


def _shapes(spec: Spec) -> Known:
    """The lengths that the likelihood was built with."""
    items = [item for item in spec.observed.values() if item.rv is not None]
    roots = [x for item in items for x in (item.density, item.rv)]
    stops = [*spec.names, *(x for x in spec.known if x not in spec.stops)]
    shapes = fixed_parts(roots, spec.names, stops)[1]
    return dict(zip(shapes, spec.constants(*shapes), strict=True))
