"""The batched rule for random variables."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from pymc.distributions.custom import CustomDistRV
from pytensor.graph.basic import Apply
from pytensor.tensor.random.op import RandomVariable

from bma_pp.arrays import Array
from bma_pp.graph.rules import Flags, Rule, rule


@dataclass(frozen=True)
class Stream:
    """Stands for every random generator in a graph, and knows how many draws are wanted."""

    rng: np.random.Generator
    count: int


@rule.register(RandomVariable)
def _random_variable(op: Any, node: Apply, varies: Flags) -> Rule:
    if varies[1]:
        return None

    def one(rng: np.random.Generator, parameters: list[Array], shape: tuple[int, ...]) -> Array:
        try:
            return np.asarray(op.rng_fn(rng, *parameters, shape))
        except (ValueError, NotImplementedError):
            if op.ndim_supp:
                raise
            return np.full(shape, np.nan)

    def simulate(stream: Stream, size: Array | None, *inputs: Array) -> tuple[Stream, Array]:
        parameters = [np.moveaxis(x, -1, 0) for x in inputs]
        batch = 1 + op.batch_ndim(node)
        if size is None:
            shape = np.broadcast_shapes(*(x.shape[1:batch] for x in parameters))
        else:
            shape = tuple(size[:, 0])
        # A user's sampler need not broadcast, and one bad draw must not spoil the others.
        values = None
        if not isinstance(op, CustomDistRV):
            values = one(stream.rng, parameters, (stream.count, *shape))
        if values is None or np.isnan(values).all():
            each = ([x[i % len(x)] for x in parameters] for i in range(stream.count))
            values = np.stack([one(stream.rng, chosen, shape) for chosen in each])
        return stream, np.moveaxis(values, 0, -1)

    return simulate
