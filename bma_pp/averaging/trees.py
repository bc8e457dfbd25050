"""Draws from a mixture of models, laid out as ArviZ expects."""

from collections.abc import Mapping, Sequence

import numpy as np
import xarray as xr

from bma_pp.arrays import Array

SAMPLE_DIMS = ("chain", "draw")


def mixture_tree(
    groups: Mapping[str, xr.Dataset],
    source: Array,
    models: Sequence[str],
    kind: str,
    notes: Sequence[str],
) -> xr.DataTree:
    """Assemble one chain of draws, recording the model of each in ``sample_stats``.

    ``source`` holds each draw's position in ``models``.
    """
    # A variable called "model" would collide with the dimension that ArviZ's plots reserve.
    stats = xr.Dataset(
        {
            "model_index": (SAMPLE_DIMS, source[None]),
            "model_name": (SAMPLE_DIMS, np.array(models, dtype=str)[source][None]),
        }
    )
    positions = {"chain": [0], "draw": np.arange(len(source))}
    tree = xr.DataTree.from_dict(
        {
            name: group.assign_coords(positions) if "draw" in group.dims else group
            for name, group in {**groups, "sample_stats": stats}.items()
        }
    )
    tree.attrs.update(inference_library="bma_pp", weights=kind, notes="\n".join(notes))
    return tree
