"""Keeping densities that subtract huge log-gamma values from turning into rounding noise.

With a concentration of e^30 such a density is wrong by several nats, and a sampler would seek out
the values that happen to round upwards. Long before that the distribution has reached its limit,
a multinomial or a normal, so the parameter is held at a value where both errors are negligible.
"""

from collections.abc import Collection

import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from bma_pp.graph.nodes import reached
from bma_pp.graph.supports import family, parameters

_CEILING = 1e9


def _held(rv: Variable) -> dict[int, Variable]:
    """Return the parameters to replace, by their place."""
    match family(rv):
        case "StudentT" | "MvStudentT":
            return {0: pt.minimum(parameters(rv)[0], _CEILING)}
        case "DirichletMultinomial":
            a = parameters(rv)[1]
            return {1: a * pt.minimum(1.0, _CEILING / a.sum(axis=-1, keepdims=True))}
        case "BetaBinomial":
            _, a, b = parameters(rv)
            shrink = pt.minimum(1.0, _CEILING / (a + b))
            return {1: a * shrink, 2: b * shrink}
    return {}


def steadied(rv: Variable, variables: Collection[Variable]) -> Variable:
    """Return a copy of `rv` with any free concentration held down, or `rv` if it has none."""
    held = {i: x for i, x in _held(rv).items() if reached([x], variables)}
    if not held:
        return rv
    given = parameters(rv)
    inputs = list(rv.owner.inputs)
    for i, value in held.items():
        place = next(j for j, x in enumerate(inputs) if x is given[i] and x is rv.owner.inputs[j])
        inputs[place] = value.astype(given[i].dtype)
    return rv.owner.clone_with_new_inputs(inputs, strict=False).outputs[rv.index]
