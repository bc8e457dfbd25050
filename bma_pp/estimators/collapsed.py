"""A model with its conjugate blocks integrated out."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bma_pp.arrays import Array, Draws
from bma_pp.blocks.block import Block, HeldOut, NotConjugateError, chunks
from bma_pp.blocks.counts import count_blocks
from bma_pp.blocks.gaussian import gaussian_blocks
from bma_pp.blocks.labels import label_blocks
from bma_pp.graph.families import Families
from bma_pp.graph.spec import Spec, once_per_spec

_CHECKS = 4
_ABSOLUTE, _RELATIVE = 1e-5, 1e-10


@dataclass(frozen=True, eq=False)
class Collapsed:
    """The blocks of `spec`, which holds only the variables that the evidence depends on."""

    spec: Spec
    blocks: Sequence[Block]

    @cached_property
    def rest(self) -> Spec:
        """The variables and likelihoods that no block takes."""
        taken = {name for block in self.blocks for name in (*block.free, *block.observed)}
        return self.spec.part(self.spec.free.keys() - taken, self.spec.observed.keys() - taken)

    @property
    def work(self) -> int:
        return sum(block.work for block in self.blocks)

    @property
    def description(self) -> str:
        """The variables that are integrated out, and how."""
        parts = [f"{listed(block.free)} ({block.description})" for block in self.blocks]
        return listed(parts)

    def _in_chunks[T](
        self, function: Callable[[Draws], T], draws: Draws, cells: int
    ) -> Iterator[T]:
        for given in chunks({name: draws[name] for name in self.rest.free}, cells):
            with np.errstate(all="ignore"):
                result = function(given)
            yield result

    def log_marginal(self, draws: Draws) -> Array:
        """Return the log of the blocks' integral for draws of the rest."""
        total = np.zeros(1)
        for block in self.blocks:

            def part(given: Draws, block: Block = block) -> Array:
                return np.broadcast_to(block.log_marginal(given), _length(given))

            total = total + np.concatenate(list(self._in_chunks(part, draws, block.cells)))
        return total

    def draw(
        self, draws: Draws, count: int, rng: np.random.Generator, inward: bool = False
    ) -> tuple[Draws, Array]:
        """Add the blocks' variables to `count` draws of the rest, with their log density."""
        whole, total = dict(draws), np.zeros(count)
        for block in self.blocks:

            def part(given: Draws, block: Block = block) -> tuple[Draws, Array]:
                return block.draw(given, _length(given) if given else count, rng, inward)

            values, densities = zip(*self._in_chunks(part, draws, block.cells), strict=True)
            whole |= {name: np.concatenate([x[name] for x in values]) for name in block.free}
            total += np.concatenate(densities)
        return whole, total

    def verified(self, draws: Draws, rng: np.random.Generator) -> bool:
        """Check against PyMC's own density that joint over posterior is the marginal."""
        given = {name: draws[name][:_CHECKS] for name in self.rest.free}
        points, posterior = self.draw(given, _CHECKS, rng, inward=True)
        joint = self.spec.log_joint(points)
        gap = joint - posterior - self.log_marginal(given) - self.rest.log_joint(given)
        return bool(
            np.all(abs(gap) <= _ABSOLUTE + _RELATIVE * abs(joint)) and np.isfinite(gap).all()
        )

    def held_out(self, draws: Draws) -> HeldOut:
        """Return each row's log density and mean, given the other rows and draws of the rest.

        Both are ``(draws, *rows)``. An observed variable with no closed form is left out.
        """
        results: HeldOut = {}
        for block in self.blocks:
            data = [np.asarray(self.spec.observed[name].values) for name in block.observed]
            cells = block.cells + sum(values.size for values in data)
            with suppress(NotConjugateError):
                parts = list(self._in_chunks(block.held_out, draws, cells // 4 + 1))
                for name in [name for name in parts[0] if all(name in part for part in parts)]:
                    density, mean = zip(*(part[name] for part in parts), strict=True)
                    results[name] = _joined(density, draws), _joined(mean, draws)
        return results


def _length(given: Draws) -> int:
    return max(map(len, given.values()), default=1)


def _joined(parts: Sequence[Array], draws: Draws) -> Array:
    """Join the chunks' results. A block that reads no draw gives one result a chunk."""
    joined = np.concatenate(parts)
    count = _length(draws)
    return (
        joined if len(joined) == count else np.broadcast_to(joined[0], (count, *joined.shape[1:]))
    )


def listed(names: Sequence[str], most: int = 6) -> str:
    shown = (
        list(names) if len(names) <= most else [*names[: most - 1], f"{len(names) - most + 1} more"]
    )
    return " and ".join(filter(None, [", ".join(shown[:-1]), *shown[-1:]]))


@once_per_spec
def collapse(spec: Spec) -> Collapsed | None:
    """Find the conjugate blocks of a model, or return None if it has none."""
    spec = spec.relevant()
    families = Families(spec)
    with np.errstate(all="ignore"):
        blocks: list[Block] = []
        for find in (label_blocks, gaussian_blocks, count_blocks):
            blocks += find(families)
            terms = [name for block in blocks for name in (*block.free, *block.observed)]
            families.withhold(set[str]().union(*(spec.dependencies[name] for name in terms)))
    return Collapsed(spec, blocks) if blocks else None
