"""A graph recorded as a list of NumPy calls that each serve many draws.

A comparison evaluates many graphs briefly, so compiling would cost more than it saves. Recording
runs the graph once on an example draw. That folds the constants and the shapes, drops what the
outputs do not need, and takes about a millisecond. Arrays have their draws last (see `rules`).
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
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
class _Slot:
    """A value on the tape: a constant, or what a varying value was for the example draw."""

    value: Any
    varies: bool = False
    ragged: bool = False


@dataclass
class _Step:
    function: Callable[..., Any]
    inputs: list[_Slot]
    outputs: list[_Slot]
    spent: list[_Slot] = field(default_factory=list)


def _constant(value: Any) -> _Slot:
    if isinstance(value, np.ndarray | np.generic | int | float):
        array = np.asarray(value)
        value = (array.astype(float, copy=False) if array.dtype.kind == "f" else array)[..., None]
    return _Slot(value)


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


class Tape:
    """The recorded form of `outputs` as a function of the keys of `examples`.

    Parameters
    ----------
    outputs
        The variables to compute.
    examples
        A value for each input, with draws last.
    known
        Values for variables that are to be constants, without an axis of draws.

    Attributes
    ----------
    width, work
        The elements for one draw in the largest array, and in all arrays together.
    random
        Whether the outputs need a random generator.
    ragged
        Whether shapes differ between draws, so that draws must be run singly.
    """

    def __init__(
        self,
        outputs: Sequence[Variable],
        examples: Mapping[Variable, Any],
        known: Mapping[Variable, Any],
    ) -> None:
        self._steps: list[_Step] = []
        self._seen: dict[tuple[Any, ...], list[_Slot]] = {}
        self._stream = _Slot(Stream(np.random.default_rng(0), 1), varies=True)
        self._inputs = [_Slot(value, varies=True) for value in examples.values()]
        slots = {variable: _constant(value) for variable, value in known.items()}
        slots.update(zip(examples, self._inputs, strict=True))
        with np.errstate(all="ignore"):
            self._outputs = self._record(outputs, slots)
        self._prune()

    def run(self, inputs: Sequence[Any], stream: Stream | None = None) -> list[Any]:
        """Compute the outputs. One that is the same for every draw has one draw."""
        values = self._constants | dict(zip(self._inputs, inputs, strict=True))
        values[self._stream] = stream
        with np.errstate(all="ignore"):
            for step in self._steps:
                result = step.function(*[values[slot] for slot in step.inputs])
                if len(step.outputs) == 1:
                    values[step.outputs[0]] = result
                else:
                    values.update(zip(step.outputs, result, strict=True))
                for slot in step.spent:
                    del values[slot]
        return [values[slot] for slot in self._outputs]

    def _record(self, outputs: Sequence[Variable], slots: dict[Variable, _Slot]) -> list[_Slot]:
        def find(variable: Variable) -> _Slot:
            if isinstance(variable.type, RandomType):
                return self._stream
            if variable not in slots:
                fixed = isinstance(variable, Constant)
                slots[variable] = _constant(variable.data if fixed else variable.get_value())
            return slots[variable]

        for node in toposort(outputs, list(slots)):
            results = self._apply(node, [find(variable) for variable in node.inputs])
            for variable, slot in zip(node.outputs, results, strict=True):
                slots.setdefault(variable, slot)
        return [find(variable) for variable in outputs]

    def _apply(self, node: Apply, inputs: list[_Slot]) -> list[_Slot]:
        op = node.op
        if isinstance(op, OpFromGraph):
            return self._record(op.inner_outputs, dict(zip(op.inner_inputs, inputs, strict=True)))
        if isinstance(op, Shape | Shape_i) and not inputs[0].ragged:
            value = inputs[0].value
            shape = np.array(value.shape[:-1] if isinstance(value, np.ndarray) else value.shape, int)
            return [_constant(shape if isinstance(op, Shape) else shape[op.i])]
        key = (id(node) if self._stream in inputs else op, *inputs)
        if key not in self._seen or self._stream in inputs:
            self._seen[key] = self._emit(node, inputs)
        return self._seen[key]

    def _emit(self, node: Apply, inputs: list[_Slot]) -> list[_Slot]:
        varies = [slot.varies for slot in inputs]
        if isinstance(node.op, Scan):
            function = scan_rule(node, varies, Tape)
        else:
            function = rule(node.op, node, varies)
        ragged = any(slot.ragged for slot in inputs)
        if function is None:
            function = _draw_by_draw(node)
            ragged |= any(varies) and isinstance(node.op, _RESHAPING)
        result = function(*(slot.value for slot in inputs))
        values = result if len(node.outputs) > 1 else [result]
        outputs = [_Slot(value, any(varies), ragged) for value in values]
        if any(varies):
            self._steps.append(_Step(function, inputs, outputs))
        return outputs

    def _prune(self) -> None:
        """Drop unused steps, note when each array can be freed, and forget the example."""
        needed, steps = set(self._outputs), []
        for step in reversed(self._steps):
            if needed.intersection(step.outputs):
                step.spent = list(set(step.inputs) - needed)
                needed.update(step.inputs)
                steps.append(step)
        self._steps = steps[::-1]
        self._constants = {slot: slot.value for slot in needed if not slot.varies}
        self._seen.clear()
        varying = [slot for slot in needed if slot.varies]
        sizes = [slot.value.size for slot in varying if isinstance(slot.value, np.ndarray)]
        self.width, self.work = max([1, *sizes]), sum(sizes)
        self.random = self._stream in needed
        self.ragged = any(slot.ragged for slot in varying)
        for slot in (*self._inputs, *(slot for step in steps for slot in step.outputs)):
            slot.value = None
