"""One chain's progress: where it is, and what it saw in a stretch of scans."""

from dataclasses import dataclass

import numpy as np

from bma_pp.arrays import Array
from bma_pp.subsets.compiled import DEAD
from bma_pp.subsets.gaussian import Gaussian
from bma_pp.subsets.moves import Chain, Sums, Terms, run_scans
from bma_pp.subsets.running import checkpoint
from bma_pp.subsets.space import packed, stacked, tidy
from bma_pp.subsets.swept import allocate

# Terms scored in one call of the kernel, which bounds the wait after an interrupt.
_TERMS_A_CALL = 2**20
_SPARE_COLUMNS = 16


@dataclass(frozen=True)
class Position:
    """The terms that a chain holds, and its place among the ridge penalties."""

    held: Array
    penalty: int


@dataclass(frozen=True)
class Stretch:
    """Consecutive batches of scans.

    Attributes
    ----------
    inclusion
        The batch means ``(batches, terms)`` of the conditional inclusion probabilities.
    sums
        Totals over all the scans. Their ``slab`` is zero where the chain does not track it.
    visits
        Models at even intervals.
    cost
        The work done, in nominal seconds. It is counted, not timed, so that a seed fixes it.
    """

    end: Position
    inclusion: Array
    sums: Sums
    visits: Array
    cost: float


def empty_sums(terms: int, columns: int) -> Sums:
    """Return the sums of no scan."""
    odds = np.repeat([[0], [-DEAD], [DEAD]], terms, axis=1)
    return Sums(
        np.zeros((2, terms)), odds, np.zeros((3, columns)), np.zeros(terms + 1), np.zeros(2)
    )


class Walker:
    """A Gaussian chain with its working memory, which grows with the model."""

    def __init__(self, problem: Gaussian, start: Position, seed: int) -> None:
        space = problem.space
        self.problem = problem
        self.terms = Terms(
            space.starts,
            space.owner,
            np.append(space.widths == 1, 0.0)[space.owner],
            *packed(space.parents),
            *packed(space.children),
            log_size=np.append(space.log_size, np.full(space.terms + 1 - space.max_terms, DEAD)),
            log_odds=space.log_odds,
            max_columns=space.max_columns,
            det_power=-0.5 if problem.ridge else float(space.diluted),
            unit=problem.unit,
            penalties=problem.penalties,
        )
        self.chain = Chain(
            held=start.held.copy(),
            penalty=np.array([start.penalty]),
            random=np.random.default_rng(seed).integers(1, 2**63, 1),
            order=np.arange(space.terms),
            work=np.zeros(space.columns),
        )
        self._make_room(0)

    @property
    def position(self) -> Position:
        return Position(self.chain.held.copy(), int(self.chain.penalty[0]))

    def scan(self, scans: int, visits: int = 0, moving: bool = True) -> tuple[Sums, Array]:
        """Run scans, and return their sums and some of the models visited."""
        space, chain = self.problem.space, self.chain
        while True:
            saved = [values.copy() for values in chain]
            sums, room = empty_sums(space.terms, space.columns), len(self.state.slotted)
            seen = np.full((visits, max(room, 1)), -1, dtype=np.int32)
            run_scans(self.terms, self.rule, self.state, chain, sums, scans, seen, moving)
            if not sums.work[1]:
                return sums, seen
            for values, before in zip(chain, saved, strict=True):
                values[:] = before
            self._make_room(room)

    def _make_room(self, outgrown: int) -> None:
        space = self.problem.space
        held = space.fixed + space.widths @ self.chain.held + space.widths.max(initial=0)
        room = int(min(max(held + _SPARE_COLUMNS, 2 * outgrown), space.max_columns))
        self.state, self.rule = allocate(self.problem, room), self.problem.rule(room)


def add_to(total: Sums, part: Sums) -> None:
    """Add the sums of more scans."""
    for name in ("sides", "slab", "sizes", "work"):
        getattr(total, name)[:] += getattr(part, name)
    np.minimum(total.odds[1], part.odds[1], out=total.odds[1])
    np.maximum(total.odds[2], part.odds[2], out=total.odds[2])


def gaussian_stretch(
    problem: Gaussian, start: Position, seed: int, batches: int, scans: int, visits: int
) -> Stretch:
    """Run ``batches`` batches of ``scans`` scans, noting ``visits`` models in each."""
    space, walker = problem.space, Walker(problem, start, seed)
    total, inclusion = empty_sums(space.terms, space.columns), np.zeros((batches, space.terms))
    step, seen, size = scans, [], space.fixed + space.widths @ start.held + 1
    while step > 1 and step * space.columns * (1 + size**2 / 200) > _TERMS_A_CALL:
        step //= 2
    for batch in range(batches):
        for done in range(0, scans, step):
            checkpoint()
            sums, models = walker.scan(
                step, (done + step) * visits // scans - done * visits // scans
            )
            add_to(total, sums)
            inclusion[batch] += sums.sides[0] / scans
            seen.append(models)
    return Stretch(walker.position, inclusion, total, tidy(stacked(seen)), _cost(problem, total))


def _cost(problem: Gaussian, sums: Sums) -> float:
    space, scans = problem.space, sums.sizes.sum()
    size = space.fixed + sums.sizes @ np.arange(len(sums.sizes)) / scans * space.widths.mean()
    move = space.columns * (size + 4 + (0 if problem.data is None else problem.rows / 2))
    groups = space.widths[space.widths > 1].astype(float)
    depth = size + (0 if problem.data is None else problem.rows / 4)
    scan = (
        space.columns * (100 + 2 * size + size**2 / 64) + 8 * (groups**2 * (groups + depth)).sum()
    )
    scan += (len(problem.penalties) > 1) * size**3 / 2
    return float(sums.work[0] * move + scans * scan) * 3e-10
