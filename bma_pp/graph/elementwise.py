"""NumPy functions for PyTensor's scalar operations."""

from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np
from scipy import special

from bma_pp.arrays import Array


def working_dtype(variable: Any) -> np.dtype[Any]:
    """Return the dtype to compute in. PyTensor would take the log of an int8 in float32."""
    dtype = np.dtype(variable.type.dtype)
    return np.dtype(float) if dtype.kind == "f" else dtype


def _switch(condition: Array, yes: Array, no: Array) -> Array:
    # Most switches in a density guard a support, and go one way for every element.
    chosen = np.count_nonzero(condition)
    if 0 < chosen < condition.size:
        return np.where(condition, yes, no)
    return _spread(yes if chosen else no, condition, yes, no)


def _spread(value: Array, *others: Array) -> Array:
    shape = np.broadcast(value, *others).shape
    return value if value.shape == shape else np.broadcast_to(value, shape)


def _softplus(x: Array) -> Array:
    return np.log1p(np.exp(-np.abs(x))) + np.maximum(x, 0.0)


def _log1mexp(x: Array) -> Array:
    return np.where(x < -np.log(2), np.log1p(-np.exp(x)), np.log(-np.expm1(x)))


def _power(base: Array, exponent: Array) -> Array:
    # NumPy has quick paths for common powers, but only when the exponent is a scalar.
    return base ** (exponent.item() if exponent.size == 1 else exponent)


def _chain(function: np.ufunc) -> Callable[..., Array]:
    return lambda *terms: reduce(function, sorted(terms, key=np.size))


_FUNCTIONS: dict[str, Callable[..., Array]] = {
    "Add": _chain(np.add),
    "Mul": _chain(np.multiply),
    "Switch": _switch,
    "Second": lambda template, value: _spread(value, template),
    "Identity": lambda x: x,
    "Cast": lambda x: x,
    "Clip": lambda x, low, high: np.maximum(np.minimum(x, high), low),
    "Pow": _power,
    "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "Softplus": _softplus,
    "Log1mexp": _log1mexp,
    "TriGamma": lambda x: special.polygamma(1, x),
}


def elementwise(scalar_op: Any, output: Any) -> Callable[..., Array] | None:
    """Return a broadcasting function for a scalar operation, or None if there is none."""
    kind = type(scalar_op).__name__
    function = _FUNCTIONS.get(kind)
    if function is None:
        if getattr(scalar_op, "nfunc_spec", None) is None:
            return None
        module, _, name = scalar_op.nfunc_spec[0].rpartition(".")
        function = getattr(special if module else np, name)
    dtype = working_dtype(output)
    # Operands take the result's dtype first, or booleans would add as "or".
    untouched = 1 if kind in ("Switch", "Second") else 0

    def apply(*operands: Array) -> Array:
        if dtype.kind != "b":
            rest = (x.astype(dtype, copy=False) for x in operands[untouched:])
            operands = (*operands[:untouched], *rest)
        return np.asarray(function(*operands), dtype)

    return apply
