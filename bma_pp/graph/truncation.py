"""The batched rule for a truncated variable that PyMC simulates by rejection, in a loop."""

from typing import Any

import numpy as np
from pymc.distributions.truncated import TruncatedRV
from pytensor.graph.basic import Apply
from pytensor.graph.traversal import toposort
from pytensor.scan.op import Scan
from pytensor.tensor.random.op import RandomVariable

from bma_pp.arrays import Array
from bma_pp.graph.rules import Flags, Rule, rule
from bma_pp.graph.simulation import Stream

_ROUNDS, _OFFERS = 40, 2**20


def is_rejection(op: Any) -> bool:
    """Whether this rule replaces an operation's inner graph, whose loop runs draw by draw."""
    plain = isinstance(op, TruncatedRV) and isinstance(op.base_rv_op, RandomVariable)
    return plain and any(isinstance(node.op, Scan) for node in toposort(op.inner_outputs))


@rule.register(TruncatedRV)
def _rejection(op: Any, node: Apply, varies: Flags) -> Rule:
    def simulate(stream: Stream, size: Array, *inputs: Array) -> tuple[Array, Stream]:
        shape = (*size[:, 0], stream.count)
        *parameters, lower, upper = (np.broadcast_to(x, shape).ravel() for x in inputs)
        # A draw that is never accepted has almost no mass inside, and that lies at the near edge.
        values, left = np.where(np.isfinite(lower), lower, upper), np.arange(lower.size)
        for attempt in range(_ROUNDS):
            if not left.size:
                break
            tries = max(1, min(2**attempt, _OFFERS // left.size))
            offers = op.base_rv_op.rng_fn(
                stream.rng, *(x[left] for x in parameters), (tries, left.size)
            )
            inside = (offers >= lower[left]) & (offers <= upper[left])
            found = inside.any(axis=0)
            values[left[found]] = offers[inside.argmax(axis=0), np.arange(left.size)][found]
            left = left[~found]
        return values.reshape(shape).astype(node.outputs[0].dtype), stream

    return simulate
