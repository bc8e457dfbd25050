"""Running a graph on one example draw, and noting the NumPy calls that serve many.

That folds the constants and the shapes, and merges repeated work. Arrays have their draws last
(see `rules`).
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pytensor
from pytensor.compile.builders import OpFromGraph
from pytensor.compile.mode import Mode
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.traversal import toposort
from pytensor.scan.op import Scan
from pytensor.tensor import basic, subtensor
from pytensor.tensor.random.type import RandomType
from pytensor.tensor.shape import Reshape, Shape, Shape_i

from bma_pp.graph.loops import scan_rule
from bma_pp.graph.rules import rule
from bma_pp.graph.simulation import Stream
from bma_pp.graph.truncation import is_rejection

# With a varying index or length, these give arrays whose shape differs between draws.
_RESHAPING = (
    subtensor.Subtensor,
    subtensor.AdvancedSubtensor,
    basic.Alloc,
    basic.ARange,
    basic.Nonzero,
    Reshape,
)


@dataclass(eq=False)
class Slot:
    """A value on the tape: a constant, or what a varying value was for the example draw."""

    value: Any
    varies: bool = False
    ragged: bool = False


@dataclass
class Step:
    function: Callable[..., Any]
    inputs: list[Slot]
    outputs: list[Slot]
    batched: bool


def constant(value: Any) -> Slot:
    if isinstance(value, np.ndarray | np.generic | int | float):
        array = np.asarray(value)
        value = (array.astype(float, copy=False) if array.dtype.kind == "f" else array)[..., None]
    return Slot(value)


def _single_draw(node: Apply) -> Callable[[list[Any]], list[Any]]:
    if isinstance(node.op, Scan):
        inputs = [variable.type() for variable in node.inputs]
        outputs = node.op(*inputs, return_list=True)
        compiled = pytensor.function(inputs, outputs, Mode("py", None), on_unused_input="ignore")
        return lambda values: list(compiled(*values))

    def perform(values: list[Any]) -> list[Any]:
        storage: list[list[Any]] = [[None] for _ in node.outputs]
        node.op.perform(node, values, storage)
        return [cell[0] for cell in storage]

    return perform


def _draw_by_draw(node: Apply) -> Callable[..., Any]:
    """Run any operation through its own Python implementation, once for each draw."""
    single = _single_draw(node)

    def pick(value: Any, draw: int) -> Any:
        if isinstance(value, Stream):
            return value.rng.spawn(1)[0]
        return value[..., draw % value.shape[-1]] if isinstance(value, np.ndarray) else value

    def gather(column: Sequence[Any]) -> Any:
        numeric = isinstance(column[0], np.ndarray | np.generic | int | float)
        return np.stack(column, axis=-1) if numeric else column[0]

    def loop(*values: Any) -> Any:
        counts = [x.shape[-1] for x in values if isinstance(x, np.ndarray)]
        counts += [x.count for x in values if isinstance(x, Stream)]
        rows = [single([pick(x, i) for x in values]) for i in range(max(counts, default=1))]
        results = [gather(column) for column in zip(*rows, strict=True)]
        return results if len(results) > 1 else results[0]

    return loop


class Recorder:
    """The value of every variable met so far, and the steps that compute those that vary.

    `tape` makes a tape of the body of a loop, and takes the arguments of `Tape`.
    """

    def __init__(
        self,
        examples: Mapping[Variable, Any],
        known: Mapping[Variable, Any],
        tape: Callable[..., Any],
    ) -> None:
        self.steps: list[Step] = []
        self.stream = Slot(Stream(np.random.default_rng(0), 1), varies=True)
        self.slots = {variable: constant(value) for variable, value in known.items()}
        self.slots.update({variable: Slot(x, varies=True) for variable, x in examples.items()})
        self._seen: dict[tuple[Any, ...], list[Slot]] = {}
        self._tape = tape

    def record(self, outputs: Sequence[Variable]) -> list[Slot]:
        """Run whatever part of `outputs` has not been run, and return their slots."""
        with np.errstate(all="ignore"):
            return self._record(outputs, self.slots)

    def _record(self, outputs: Sequence[Variable], slots: dict[Variable, Slot]) -> list[Slot]:
        def find(variable: Variable) -> Slot:
            if isinstance(variable.type, RandomType):
                return self.stream
            if variable not in slots:
                fixed = isinstance(variable, Constant)
                slots[variable] = constant(variable.data if fixed else variable.get_value())
            return slots[variable]

        for node in toposort(outputs, slots):
            results = self._apply(node, [find(variable) for variable in node.inputs])
            for variable, slot in zip(node.outputs, results, strict=True):
                slots.setdefault(variable, slot)
        return [find(variable) for variable in outputs]

    def _apply(self, node: Apply, inputs: list[Slot]) -> list[Slot]:
        op = node.op
        if isinstance(op, OpFromGraph) and not is_rejection(op):
            return self._record(op.inner_outputs, dict(zip(op.inner_inputs, inputs, strict=True)))
        if isinstance(op, Shape | Shape_i) and not inputs[0].ragged:
            value = inputs[0].value
            shape = np.array(
                value.shape[:-1] if isinstance(value, np.ndarray) else value.shape, int
            )
            return [constant(shape if isinstance(op, Shape) else shape[op.i])]
        key = (id(node) if self.stream in inputs else op, *inputs)
        if key not in self._seen or self.stream in inputs:
            self._seen[key] = self._emit(node, inputs)
        return self._seen[key]

    def _emit(self, node: Apply, inputs: list[Slot]) -> list[Slot]:
        varies = [slot.varies for slot in inputs]
        if isinstance(node.op, Scan):
            function = scan_rule(node, varies, self._tape)
        else:
            function = rule(node.op, node, varies)
        ragged = any(slot.ragged for slot in inputs)
        batched = function is not None
        if function is None:
            function = _draw_by_draw(node)
            ragged |= any(varies) and isinstance(node.op, _RESHAPING)
        result = function(*(slot.value for slot in inputs))
        values = result if len(node.outputs) > 1 else [result]
        outputs = [Slot(value, any(varies), ragged) for value in values]
        if any(varies):
            self.steps.append(Step(function, inputs, outputs, batched))
        return outputs
