"""Identities that halve the work in a density of binary outcomes."""

from collections.abc import Sequence

import pytensor.tensor as pt
from pytensor.graph.basic import Constant, Variable
from pytensor.graph.traversal import toposort

from bma_pp.graph.nodes import scalar_name

# Comparisons that hold for any sigmoid, by the bound that they compare it with.
_CERTAIN = {"GE": 0, "LE": 1}


def _switched(condition: Variable, yes: Variable, no: Variable) -> Variable:
    """Choose before applying a function that both branches share."""
    name = scalar_name(yes)
    if name in ("Neg", "Softplus", "Log") and name == scalar_name(no):
        return yes.owner.op(_switched(condition, yes.owner.inputs[0], no.owner.inputs[0]))
    return pt.switch(condition, yes, no)


def _shorter(output: Variable, inputs: list[Variable]) -> Variable | None:
    name = scalar_name(output)
    if name == "Switch" and scalar_name(inputs[1]) == scalar_name(inputs[2]) != "":
        return _switched(*inputs)
    if name in _CERTAIN and scalar_name(inputs[0]) == "Sigmoid":
        bound = inputs[1]
        if isinstance(bound, Constant) and bound.data.size == 1 and bound.data == _CERTAIN[name]:
            return pt.ones(tuple(inputs[0].owner.inputs[0].shape), "bool")
    return None


def shortened(outputs: Sequence[Variable], stops: Sequence[Variable]) -> list[Variable]:
    """Copy graphs as far back as `stops`, with the identities applied."""
    copies: dict[Variable, Variable] = {}
    for node in toposort(outputs, stops):
        inputs = [copies.get(variable, variable) for variable in node.inputs]
        shorter = _shorter(node.outputs[0], inputs)
        if shorter is not None and shorter.type.dtype == node.outputs[0].type.dtype:
            copies[node.outputs[0]] = shorter
        elif any(variable in copies for variable in node.inputs):
            fresh = node.clone_with_new_inputs(inputs, strict=False)
            copies.update(zip(node.outputs, fresh.outputs, strict=True))
    return [copies.get(variable, variable) for variable in outputs]
