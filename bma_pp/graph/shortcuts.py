"""Identities that halve the work in a density of binary outcomes."""

import pytensor.tensor as pt
from pytensor.graph.basic import Constant, Variable

from bma_pp.graph.nodes import scalar_name

# Comparisons that hold for any sigmoid, by the bound that they compare it with.
_CERTAIN = {"GE": 0, "LE": 1}


def _switched(condition: Variable, yes: Variable, no: Variable) -> Variable:
    """Choose before applying a function that both branches share."""
    name = scalar_name(yes)
    if name in ("Neg", "Softplus", "Log") and name == scalar_name(no):
        return yes.owner.op(_switched(condition, yes.owner.inputs[0], no.owner.inputs[0]))
    return pt.switch(condition, yes, no)


def shortcut(output: Variable, inputs: list[Variable]) -> Variable | None:
    """Return a cheaper equivalent of `output` on these inputs, if there is one."""
    name = scalar_name(output)
    if name == "Switch" and scalar_name(inputs[1]) == scalar_name(inputs[2]) != "":
        return _switched(*inputs)
    if name in _CERTAIN and scalar_name(inputs[0]) == "Sigmoid":
        bound = inputs[1]
        if isinstance(bound, Constant) and bound.data.size == 1 and bound.data == _CERTAIN[name]:
            return pt.ones(tuple(inputs[0].owner.inputs[0].shape), "bool")
    return None
