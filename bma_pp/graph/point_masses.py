"""Which observations a likelihood scores by a mass rather than a density."""

import numpy as np
from pymc.distributions.censored import CensoredRV
from pymc.distributions.mixture import _HurdleRV

from bma_pp.graph.spec import Spec


def count_masses(spec: Spec, name: str) -> int:
    """Count the cells of an observed variable that sit on a point of positive probability.

    These are all the cells of a discrete variable, the zeros of a hurdle, and censored values.
    """
    observation = spec.observed[name]
    if observation.rv is None or observation.values is None:
        return 0
    node, values = observation.rv.owner, observation.values
    censored = isinstance(node.op, CensoredRV)
    if observation.discrete or (censored and not node.inputs[0].dtype.startswith("float")):
        return values.size
    if isinstance(node.op, _HurdleRV):
        return int(np.count_nonzero(values == 0))
    on_bound = np.zeros(values.shape, bool)
    if censored:
        for bound in spec.constants(*(x for x in node.inputs[1:3] if not spec.reads(x))):
            on_bound |= values == bound
    return int(np.count_nonzero(on_bound))
