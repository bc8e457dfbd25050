"""A chain that fits each proposed model afresh, for models that have no update formula."""

import math

import numpy as np
from scipy.special import expit

from bma_pp.arrays import Array
from bma_pp.subsets.chains import Position, Stretch, empty_sums
from bma_pp.subsets.compiled import DEAD
from bma_pp.subsets.problem import Problem
from bma_pp.subsets.running import checkpoint
from bma_pp.subsets.space import padded

_EAGERNESS = 0.95
_REMEMBERED = 2**18
_LOOKUP_SECONDS = 3e-6


class _Refitter:
    """A chain that remembers the log posterior of the models it has fitted."""

    def __init__(self, problem: Problem, held: Array, seed: int) -> None:
        self.problem, self.rng = problem, np.random.default_rng(seed)
        self.score, self.linear = problem.scorer(), problem.linearised([])
        self.known: dict[frozenset[int], float] = {}
        self.partners: dict[int, Array] = {}
        self.cost = 0.0
        self.held = frozenset(np.flatnonzero(held).tolist())
        self.now = self.weigh(self.held)

    def weigh(self, terms: frozenset[int]) -> float:
        self.cost += _LOOKUP_SECONDS
        if terms not in self.known:
            if len(self.known) == _REMEMBERED:
                self.known.clear()
            self.known[terms] = DEAD
            if self.problem.space.allows(terms):
                checkpoint()
                self.known[terms] = max(self.score(sorted(terms)), DEAD)
                self.cost += self.problem.fit_seconds(self.problem.space.width(terms))
        return self.known[terms]

    def flips(self) -> Array:
        """Propose to flip each term, and return its log odds given the others."""
        count = self.problem.space.terms
        odds = np.empty(count)
        bars = np.log(self.rng.random(count) / _EAGERNESS).tolist()
        for term, bar in zip(self.rng.permutation(count).tolist(), bars, strict=True):
            proposal = self.held ^ {term}
            gain = (other := self.weigh(proposal)) - self.now
            odds[term] = gain if term in proposal else -gain
            if bar < min(gain, 0):
                self.held, self.now = proposal, other
        return odds

    def swap(self) -> None:
        """Propose to exchange a term for another, most often one that is correlated with it."""
        old = sorted(self.held)[int(self.rng.random() * len(self.held))]
        forth = self._partners(old)
        new = min(int(forth.cumsum().searchsorted(self.rng.random())), len(forth) - 1)
        if new not in self.held:
            proposal = self.held ^ {old, new}
            bar = math.log(self.rng.random() * forth[new] / self._partners(new)[old])
            if bar < (other := self.weigh(proposal)) - self.now:
                self.held, self.now = proposal, other

    def _partners(self, term: int) -> Array:
        if term not in self.partners:
            starts = self.problem.space.starts
            cross = self.linear.cross_with_all(np.arange(starts[term], starts[term + 1]))
            closeness = np.maximum.reduceat((cross[:, :-1] ** 4).max(axis=0), starts[:-1])
            closeness += 0.2 / len(closeness)
            closeness[term] = 0
            if len(self.partners) * len(closeness) > 2**23:
                self.partners.clear()
            self.partners[term] = closeness / closeness.sum()
        return self.partners[term]


def refitted_stretch(
    problem: Problem, start: Position, seed: int, batches: int, scans: int, visits: int
) -> Stretch:
    """Run ``batches`` batches of ``scans`` scans, noting ``visits`` models in each."""
    space, chain = problem.space, _Refitter(problem, start.held, seed)
    sums, inclusion = empty_sums(space.terms, space.columns), np.zeros((batches, space.terms))
    seen = []
    for scan in range(batches * scans):
        checkpoint()
        odds = chain.flips()
        sides = expit([odds, -odds])
        sums.sides[:] += sides
        sums.odds[1:] = np.minimum(sums.odds[1], odds), np.maximum(sums.odds[2], odds)
        sums.sizes[len(chain.held)] += 1
        inclusion[scan // scans] += sides[0] / scans
        for _ in range((len(chain.held) + 1) // 2 if space.terms > 1 else 0):
            chain.swap()
        if (scan + 1) * visits // scans > scan * visits // scans:
            seen.append(list(chain.held))
    end = Position(np.isin(np.arange(space.terms), list(chain.held)), 0)
    return Stretch(end, inclusion, sums, padded(seen), chain.cost)
