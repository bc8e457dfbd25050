"""How each PyTensor operation runs on many draws at once.

Every array here has one more axis than its variable: the draws, which come last and have length
one for a constant. That leaves axis numbers and indices as the graph wrote them, and gives NumPy
a long inner loop however small the model's own axes are.

A rule takes a node and which of its inputs vary between draws. It returns a function of the
inputs, or None to have the node run draw by draw.
"""

from collections.abc import Callable, Sequence
from functools import singledispatch
from typing import Any

import numpy as np
from pymc.logprob.utils import CheckParameterValue
from pytensor.compile.ops import ViewOp
from pytensor.graph.basic import Apply
from pytensor.raise_op import CheckAndRaise
from pytensor.scalar.basic import ScalarOp
from pytensor.tensor import basic, subtensor
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise
from pytensor.tensor.extra_ops import CumOp
from pytensor.tensor.linalg import Cholesky, MatrixInverse, SolveTriangular
from pytensor.tensor.math import Dot
from pytensor.tensor.shape import Reshape, SpecifyShape

from bma_pp.arrays import Array
from bma_pp.graph.elementwise import elementwise, working_dtype

type Rule = Callable[..., Any] | None
type Flags = Sequence[bool]


@singledispatch
def rule(op: Any, node: Apply, varies: Flags) -> Rule:
    """Return the batched form of `node`, or None if it has none."""
    return None


def widen(*arrays: Array) -> list[Array]:
    """Broadcast arrays to a common number of draws."""
    count = max(array.shape[-1] for array in arrays)
    return [np.broadcast_to(array, (*array.shape[:-1], count)) for array in arrays]


@rule.register(Elemwise)
@rule.register(ScalarOp)
def _elemwise(op: Any, node: Apply, varies: Flags) -> Rule:
    return elementwise(getattr(op, "scalar_op", op), node.outputs[0])


@rule.register(ViewOp)
@rule.register(SpecifyShape)
@rule.register(basic.ScalarFromTensor)
@rule.register(basic.TensorFromScalar)
def _same(op: Any, node: Apply, varies: Flags) -> Rule:
    return lambda x, *_: x


@rule.register(CheckAndRaise)
def _check(op: Any, node: Apply, varies: Flags) -> Rule:
    """A draw that fails a check gets zero density, or NaN, and the others go on."""
    if not isinstance(op, CheckParameterValue) and not any(varies[1:]):
        return None if not varies[0] else _same(op, node, varies)
    failed = -np.inf if isinstance(op, CheckParameterValue) else np.nan

    def check(value: Array, *conditions: Array) -> Array:
        for condition in conditions:
            if not condition.all() and value.dtype.kind == "f":
                value = np.where(condition, value, failed)
        return value

    return check


@rule.register(DimShuffle)
def _dimshuffle(op: Any, node: Apply, varies: Flags) -> Rule:
    order = (*op.drop, *op.shuffle, op.input_ndim)
    index = (0,) * len(op.drop) + tuple(None if a == "x" else slice(None) for a in op.new_order)
    return lambda x: x.transpose(order)[index]


@rule.register(CAReduce)
def _reduce(op: Any, node: Apply, varies: Flags) -> Rule:
    if not isinstance(op.ufunc, np.ufunc) or op.ufunc.types == ["OO->O"]:
        return None
    axes = tuple(range(node.inputs[0].type.ndim)) if op.axis is None else tuple(op.axis)
    dtype = working_dtype(node.outputs[0])
    start = {"initial": op.initial_value(dtype.name)} if getattr(op, "initial", False) else {}
    return lambda x: op.ufunc.reduce(x, axis=axes, dtype=dtype, **start)


@rule.register(CumOp)
def _accumulate(op: Any, node: Apply, varies: Flags) -> Rule:
    function = np.cumsum if op.mode == "add" else np.cumprod
    return lambda x: function(x, axis=op.axis)


@rule.register(Reshape)
def _reshape(op: Any, node: Apply, varies: Flags) -> Rule:
    return None if varies[1] else lambda x, shape: x.reshape(*shape[:, 0], x.shape[-1])


@rule.register(basic.Alloc)
def _alloc(op: Any, node: Apply, varies: Flags) -> Rule:
    if any(varies[1:]):
        return None
    return lambda x, *shape: np.broadcast_to(x, (*(n.item() for n in shape), x.shape[-1]))


@rule.register(basic.MakeVector)
def _make_vector(op: Any, node: Apply, varies: Flags) -> Rule:
    dtype = working_dtype(node.outputs[0])
    return (lambda *items: np.array(widen(*items), dtype)) if node.inputs else None


@rule.register(basic.Join)
def _join(op: Any, node: Apply, varies: Flags) -> Rule:
    return lambda *parts: np.concatenate(widen(*parts), axis=op.axis)


@rule.register(basic.Split)
def _split(op: Any, node: Apply, varies: Flags) -> Rule:
    if varies[1] or op.len_splits == 1:
        return None
    return lambda x, sizes: np.split(x, np.cumsum(sizes[:-1, 0]), axis=op.axis)


@rule.register(basic.ExtractDiag)
def _diagonal(op: Any, node: Apply, varies: Flags) -> Rule:
    return lambda x: x.diagonal(op.offset, op.axis1, op.axis2).swapaxes(-1, -2)


def _fixed_index(op: Any, indices: Sequence[Array]) -> tuple[Any, ...]:
    plain = [index[..., 0][()] for index in indices]
    return tuple(subtensor.unflatten_index_variables(plain, op.idx_list))


@rule.register(subtensor.Subtensor)
@rule.register(subtensor.AdvancedSubtensor)
def _index(op: Any, node: Apply, varies: Flags) -> Rule:
    if not any(varies[1:]):
        return lambda x, *indices: x[_fixed_index(op, indices)]
    leading = all(isinstance(entry, int) for entry in op.idx_list)
    if not leading or any(index.type.dtype == "bool" for index in node.inputs[1:]):
        return None

    def gather(x: Array, *indices: Array) -> Array:
        # A proposal may put a discrete index outside its support, where the prior is zero.
        inside = [np.clip(i, -n, n - 1) for i, n in zip(indices, x.shape, strict=False)]
        picked = np.moveaxis(x, -1, len(inside))[(*inside, np.arange(x.shape[-1]))]
        return np.moveaxis(picked, max(index.ndim for index in inside) - 1, -1)

    return gather


@rule.register(subtensor.IncSubtensor)
@rule.register(subtensor.AdvancedIncSubtensor)
def _update(op: Any, node: Apply, varies: Flags) -> Rule:
    if any(varies[2:]):
        return None
    repeats = isinstance(op, subtensor.AdvancedIncSubtensor) and not op.ignore_duplicates

    def update(x: Array, change: Array, *indices: Array) -> Array:
        result, index = widen(x, change)[0].copy(), _fixed_index(op, indices)
        if op.set_instead_of_inc:
            result[index] = change
        elif repeats:
            # bincount is many times quicker than np.add.at on whole rows.
            cells = np.arange(result.size).reshape(result.shape)[index]
            added = np.bincount(
                cells.ravel(), np.broadcast_to(change, cells.shape).ravel(), result.size
            )
            result += added.reshape(result.shape).astype(result.dtype, copy=False)
        else:
            result[index] += change
        return result

    return update


def _stacked(function: Callable[..., Array]) -> Callable[..., Array]:
    """Adapt a function of stacks of matrices, which wants the draws first."""
    return lambda *arrays: np.moveaxis(function(*(np.moveaxis(a, -1, 0) for a in arrays)), 0, -1)


@rule.register(Dot)
def _dot(op: Any, node: Apply, varies: Flags) -> Rule:
    def dot(left: Array, right: Array) -> Array:
        if left.ndim == 3 and left.shape[-1] == 1:
            flat = left[..., 0] @ right.reshape(len(right), right.shape[1] * right.shape[2])
            return flat.reshape(len(left), *right.shape[1:])
        if right.ndim == 3 and right.shape[-1] == 1:
            return right[..., 0].T @ left
        return _stacked(lambda a, b: np.ascontiguousarray(a) @ np.ascontiguousarray(b))(left, right)

    return dot


def _or_nan(function: Callable[[Array], Array]) -> Callable[..., Array]:
    """Adapt a factorisation so that one bad matrix gives NaN and does not stop the others."""

    def attempt(matrices: Array) -> Array:
        try:
            return function(matrices)
        except np.linalg.LinAlgError:
            if matrices.ndim == 2:
                return np.full(matrices.shape, np.nan)
            return np.stack([attempt(matrix) for matrix in matrices])

    return _stacked(attempt)


@rule.register(Cholesky)
def _cholesky(op: Any, node: Apply, varies: Flags) -> Rule:
    return _or_nan(lambda matrices: np.linalg.cholesky(matrices, upper=not op.lower))


@rule.register(MatrixInverse)
def _inverse(op: Any, node: Apply, varies: Flags) -> Rule:
    return _or_nan(np.linalg.inv)


@rule.register(SolveTriangular)
def _solve_triangular(op: Any, node: Apply, varies: Flags) -> Rule:
    def solve(matrix: Array, right: Array) -> Array:
        right = right[..., None] if op.b_ndim == 1 else right
        size = matrix.shape[-1]
        stack = np.broadcast_shapes(matrix.shape[:-2], right.shape[:-2])
        result = np.empty(stack + right.shape[-2:])
        for i in range(size) if op.lower else reversed(range(size)):
            done = slice(0, i) if op.lower else slice(i + 1, size)
            row = (
                right[..., i, :] - (matrix[..., i : i + 1, done] @ result[..., done, :])[..., 0, :]
            )
            result[..., i, :] = row if op.unit_diagonal else row / matrix[..., i, i, None]
        return result[..., 0] if op.b_ndim == 1 else result

    return _stacked(solve)


@rule.register(Blockwise)
def _blockwise(op: Any, node: Apply, varies: Flags) -> Rule:
    stacks = isinstance(op.core_op, Dot | Cholesky | MatrixInverse | SolveTriangular)
    return rule(op.core_op, node, varies) if stacks or not op.batch_ndim(node) else None
