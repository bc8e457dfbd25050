"""Expanding a model's graph into polynomials, by its structure alone.

Every rule is an identity. An operation with no rule, or whose rule does not apply, becomes an
atom, so an expansion is never wrong: at worst it hides structure that was there.
"""

from collections.abc import Callable, Collection, Hashable, Sequence
from functools import reduce, singledispatchmethod
from math import prod
from operator import mul
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pymc.logprob.transforms import LogTransform
from pytensor.compile.ops import ViewOp
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.traversal import toposort
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor import basic, subtensor
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.extra_ops import CumOp
from pytensor.tensor.linalg import Cholesky, MatrixInverse
from pytensor.tensor.math import Dot, Sum
from pytensor.tensor.shape import Reshape, SpecifyShape

from bma_pp.arrays import Array
from bma_pp.graph.polynomial import Factor, Polynomial, Product
from bma_pp.graph.recorder import Recorder, Slot
from bma_pp.graph.rules import rule
from bma_pp.graph.spec import Spec
from bma_pp.graph.tape import Tape

_MOST_PRODUCTS = 5000
_MOST_CROSS_PRODUCTS = 64
_POWERS = {"Reciprocal": -1.0, "Sqr": 2.0, "Sqrt": 0.5}

type Expanded = Polynomial | None


def _scalar_name(variable: Any) -> str:
    return type(getattr(getattr(variable.owner, "op", None), "scalar_op", None)).__name__


class Expander:
    """Gives the polynomial of any variable of a model.

    Attributes
    ----------
    wanted
        The atoms that may turn out conjugate. A sum is kept apart for their sake; one that holds
        none of them is cheaper as a single atom.
    exponentials
        For each variable whose exponential is wanted, the atom that stands for it.
    """

    def __init__(self, spec: Spec) -> None:
        free = spec.free.values()
        examples = {item.rv: np.ones((*item.shape, 1), item.rv.dtype) for item in free}
        self._recorder = Recorder(examples, spec.known, Tape)
        self._done = {item.rv: Polynomial.of(item.rv, item.shape) for item in free}
        self._positive = {item.rv for item in free if isinstance(item.transform, LogTransform)}
        self.wanted: set[Hashable] = set()
        self.exponentials: dict[Hashable, Variable] = {}

    def __call__(self, variable: Variable) -> Polynomial:
        if variable not in self._done and self.varies(variable):
            fixed = [other for other, slot in self._recorder.slots.items() if not slot.varies]
            for node in toposort([variable], [*self._done, *fixed]):
                for output in node.outputs:
                    if self._recorder.slots[output].varies:
                        self._done[output] = self._expand(output)
        return self._done.get(variable) or Polynomial.constant(self.fixed(variable))

    def fixed(self, variable: Variable) -> Any:
        """Return the value of a variable that depends on no free variable, or else None."""
        slot = self._slot(variable)
        return None if slot.varies else slot.value[..., 0]

    def varies(self, variable: Variable) -> bool:
        return self._slot(variable).varies

    def shape(self, variable: Variable) -> tuple[int, ...]:
        return self._slot(variable).value.shape[:-1]

    def atom(self, variable: Variable) -> Polynomial:
        return Polynomial.of(variable, self.shape(variable))

    def product(self, variable: Variable) -> Polynomial:
        """Return a variable as one product, hiding it in an atom if it is a sum."""
        expanded = self(variable)
        return expanded if expanded.single else self.atom(variable)

    def reciprocal(self, variable: Variable) -> Polynomial:
        """Return one over a variable. PyMC stores a rate as its reciprocal, which is undone."""
        node = variable.owner
        if _scalar_name(variable) == "Reciprocal":
            return self(node.inputs[0])
        if node and isinstance(node.op, DimShuffle) and (function := self.on_arrays(node, 1)):
            return self.reciprocal(node.inputs[0]).viewed(function)
        return _raised(self.product(variable), -1.0)

    def restate(self, rv: Variable, coordinates: Variable, value: Variable) -> None:
        """Treat `rv` as `value`, a function of the atom `coordinates`."""
        self._done[coordinates] = self.atom(coordinates)
        self._done[rv] = self(value)

    def _slot(self, variable: Variable) -> Slot:
        return self._recorder.slots.get(variable) or self._recorder.record([variable])[0]

    def _holds_wanted(self, *variables: Variable) -> bool:
        return any(not self.wanted.isdisjoint(self(variable).atoms) for variable in variables)

    def _is_positive(self, product: Product) -> bool:
        return all(
            factor.atom in self._positive or _scalar_name(factor.atom) in ("Exp", "Sqrt", "Abs")
            for factor in product.factors
        )

    def _expand(self, variable: Variable) -> Polynomial:
        slot, node = self._recorder.slots[variable], variable.owner
        if not isinstance(slot.value, np.ndarray):
            return Polynomial.of(variable, ())
        # Integer arithmetic rounds, and booleans add as "or".
        plain = variable.type.dtype.startswith("float") and not slot.ragged and slot.value.size
        moved = isinstance(node.op, DimShuffle)
        with np.errstate(all="ignore"):
            expanded = self._rule(node.op, node) if plain or moved else None
        return expanded.broadcast(self.shape(variable)) if expanded else self.atom(variable)

    def on_arrays(self, node: Apply, data: int) -> Callable[..., Array] | None:
        """Return `node` as a function of its first `data` inputs, if the others are fixed."""
        rest = [self._slot(variable) for variable in node.inputs[data:]]
        if any(slot.varies for slot in rest):
            return None
        function = rule(node.op, node, [True] * data + [False] * len(rest))
        if function is None:
            return None
        fixed = [slot.value for slot in rest]
        return lambda *arrays: function(*(x[..., None] for x in arrays), *fixed)[..., 0]

    @singledispatchmethod
    def _rule(self, op: Any, node: Apply) -> Expanded:
        return None

    @_rule.register(Blockwise)
    def _blockwise(self, op: Any, node: Apply) -> Expanded:
        stacks = isinstance(op.core_op, Dot | Cholesky | MatrixInverse)
        return self._rule(op.core_op, node) if stacks else None

    @_rule.register(ViewOp)
    @_rule.register(SpecifyShape)
    @_rule.register(CheckAndRaise)
    @_rule.register(basic.Alloc)
    def _same(self, op: Any, node: Apply) -> Expanded:
        fixed = all(self.fixed(variable) is not None for variable in node.inputs[1:])
        return self(node.inputs[0]) if fixed else None

    @_rule.register(DimShuffle)
    def _dimshuffle(self, op: Any, node: Apply) -> Expanded:
        function = self.on_arrays(node, 1)
        return self(node.inputs[0]).viewed(function) if function else None

    @_rule.register(Reshape)
    @_rule.register(subtensor.Subtensor)
    @_rule.register(subtensor.AdvancedSubtensor)
    def _index(self, op: Any, node: Apply) -> Expanded:
        source = self(node.inputs[0])
        if function := self.on_arrays(node, 1):
            return source.rearranged(function)
        if tuple(getattr(op, "idx_list", ())) != (0,) or not self._holds_wanted(node.inputs[0]):
            return None
        index, length = node.inputs[1], source.shape[0]
        if index.dtype == "bool" or length > _MOST_CROSS_PRODUCTS:
            return None
        # An index that is itself unknown chooses among the rows.
        place = pt.shape_padright(index % length, len(source.shape) - 1)
        rows = [row.viewed(lambda x: x[0]) for row in source.slices(0)]
        return Polynomial.total([row * self.atom(pt.eq(place, i)) for i, row in enumerate(rows)])

    @_rule.register(basic.Join)
    @_rule.register(basic.MakeVector)
    def _join(self, op: Any, node: Apply) -> Expanded:
        return self._assemble(node, node.inputs)

    @_rule.register(subtensor.IncSubtensor)
    @_rule.register(subtensor.AdvancedIncSubtensor)
    def _update(self, op: Any, node: Apply) -> Expanded:
        return self._assemble(node, node.inputs[:2])

    def _assemble(self, node: Apply, sources: Sequence[Variable]) -> Expanded:
        """Expand an operation that lays out its inputs, by following each one's cells through."""
        function = self.on_arrays(node, len(sources))
        if function is None:
            return None
        blanks = [np.zeros(self.shape(source)) for source in sources]
        parts = []
        for i, source in enumerate(sources):
            labels = np.arange(1.0, blanks[i].size + 1).reshape(blanks[i].shape)
            present, cells = (
                function(*blanks[:i], probe, *blanks[i + 1 :]) for probe in (blanks[i] + 1, labels)
            )
            if present.max() > 1:
                return None
            if present.any():
                parts.append(_gathered(self(source), cells) * Polynomial.constant(present))
        return Polynomial.total(parts)

    @_rule.register(Sum)
    def _sum(self, op: Any, node: Apply) -> Expanded:
        source = self(node.inputs[0])
        axes = tuple(range(len(source.shape))) if op.axis is None else tuple(op.axis)
        count = len(source.products) * prod(source.shape[axis] for axis in axes)
        if not 0 < count <= _MOST_PRODUCTS or not self._holds_wanted(node.inputs[0]):
            return None
        return source.summed(axes).viewed(lambda x: x.squeeze(axes))

    @_rule.register(CumOp)
    def _cumulate(self, op: Any, node: Apply) -> Expanded:
        source = self(node.inputs[0])
        length = source.shape[op.axis]
        few = length * len(source.products) <= _MOST_PRODUCTS
        if op.mode != "add" or not few or not self._holds_wanted(node.inputs[0]):
            return None
        place = np.arange(length).reshape(-1, *[1] * (len(source.shape) - op.axis - 1))
        parts = enumerate(source.slices(op.axis))
        return Polynomial.total([part * Polynomial.constant(place >= i) for i, part in parts])

    @_rule.register(Dot)
    def _dot(self, op: Any, node: Apply) -> Expanded:
        left, right = self._operands(node.inputs)
        count = left.shape[-1] * len(left.products) * len(right.products)
        scaled = all(side.single and side.single.uniform for side in (left, right))
        vector = 1 in (left.shape[-2], right.shape[-1])
        worthwhile = (vector or self._holds_wanted(*node.inputs)) and 0 < count <= _MOST_PRODUCTS
        return left @ right if scaled or worthwhile else None

    @_rule.register(Cholesky)
    @_rule.register(MatrixInverse)
    def _factorise(self, op: Any, node: Apply) -> Expanded:
        source = self(node.inputs[0])
        product, function = source.single, self.on_arrays(node, 1)
        if not (product and function and product.uniform and self._is_positive(product)):
            return None
        matrix = function(np.broadcast_to(product.coefficient, source.shape))
        power = 0.5 if isinstance(op, Cholesky) else -1.0
        return Polynomial(source.shape, (product.raised(power, matrix),))

    @_rule.register(Elemwise)
    def _elemwise(self, op: Any, node: Apply) -> Expanded:
        first, last = node.inputs[0], node.inputs[-1]
        match kind := type(op.scalar_op).__name__:
            case "Identity" | "Cast" | "Second":
                return self(last)
            case "Add":
                return Polynomial.total([self(variable) for variable in node.inputs])
            case "Sub":
                return self(first) - self(last)
            case "Neg":
                return self(first) * Polynomial.constant(-1)
            case "Mul":
                return reduce(mul, self._operands(node.inputs))
            case "TrueDiv":
                return self(first) * _raised(self.product(last), -1.0)
            case "Reciprocal" | "Sqr" | "Sqrt":
                return self._power(self(first), _POWERS[kind])
            case "Pow" if (power := self.fixed(last)) is not None and power.size == 1:
                return self._power(self(first), float(power.item()))
            case "Abs" | "Sign":
                return self._unsigned(self(first), kind)
            case "Exp":
                return self._exponential(self(first))
            case "Switch" if self._holds_wanted(*node.inputs[1:]):
                yes, no = self(pt.neq(first, 0)), self(pt.eq(first, 0))
                return yes * self(node.inputs[1]) + no * self(last)
        return None

    def _operands(self, variables: Sequence[Variable]) -> list[Polynomial]:
        """Expand the operands of a product, keeping only as many sums as can be multiplied out."""
        expanded = [self(variable) for variable in variables]
        ranks = [(self._holds_wanted(v), len(self(v).products)) for v in variables]
        main, *others = sorted(range(len(variables)), key=ranks.__getitem__, reverse=True)
        count = ranks[main][1]
        for i in others:
            count *= ranks[i][1]
            if not ranks[i][0] or count > _MOST_CROSS_PRODUCTS:
                expanded[i] = self.product(variables[i])
        return expanded

    def _power(self, base: Polynomial, power: float) -> Expanded:
        product = base.single
        if not product or not (power.is_integer() or self._is_positive(product)) or not power:
            return None
        return _raised(base, power)

    def _unsigned(self, base: Polynomial, kind: str) -> Expanded:
        product = base.single
        if not product or not self._is_positive(product):
            return None
        if kind == "Sign":
            return Polynomial.constant(np.sign(product.coefficient))
        return Polynomial(
            base.shape, (Product(np.asarray(abs(product.coefficient)), product.factors),)
        )

    def _exponential(self, exponent: Polynomial) -> Expanded:
        result = Product(np.ones(()))
        for product in exponent.products:
            match product.factors:
                case ():
                    result *= Product(np.asarray(np.exp(product.coefficient)))
                case (Factor(atom, cells, 1.0),) if _is_scalar(product, atom, self.exponentials):
                    factor = Factor(self.exponentials[atom], cells, product.coefficient.item())
                    result *= Product(np.ones(()), (factor,))
                case _:
                    return None
        return Polynomial(exponent.shape, (result,))


def _raised(base: Polynomial, power: float) -> Polynomial:
    (product,) = base.products
    with np.errstate(all="ignore"):
        coefficient = np.asarray(product.coefficient**power)
    return Polynomial(base.shape, (product.raised(power, coefficient),))


def _is_scalar(product: Product, atom: Hashable, allowed: Collection[Hashable]) -> bool:
    return atom in allowed and product.coefficient.size == 1


def _gathered(source: Polynomial, labels: Array) -> Polynomial:
    """Take the cells that `labels` count from one. Label zero takes any."""
    cells = np.maximum(labels.astype(int) - 1, 0)
    return source.rearranged(lambda x: x.reshape(-1)[cells])
