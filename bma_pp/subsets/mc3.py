"""Markov chain Monte Carlo model composition, run until inclusion probabilities are precise.

See Madigan and York (1995), "Bayesian graphical models for discrete data".
"""

from collections.abc import Callable

import numpy as np

from bma_pp.arrays import Array
from bma_pp.execution.seeds import derive_seed, generator
from bma_pp.subsets.chains import Position, Stretch, add_to, empty_sums, gaussian_stretch
from bma_pp.subsets.compiled import ALIVE
from bma_pp.subsets.convergence import GOOD_R_HAT, r_hats, standard_errors
from bma_pp.subsets.enumeration import walkable
from bma_pp.subsets.gaussian import Gaussian
from bma_pp.subsets.members import thin
from bma_pp.subsets.problem import (
    KEPT_SAMPLE,
    Posterior,
    Problem,
    Settings,
    sampled_slabs,
    slab_moments,
)
from bma_pp.subsets.refitting import refitted_stretch
from bma_pp.subsets.space import distinct, padded, stacked

FINE, COARSE = 0.002, 0.01
"""The default tolerances: where a scan is cheap, and where it is not."""

# Nominal seconds of work at the default tolerance. A finer tolerance is allowed more.
_BUDGET = 60.0
_CHEAP_TERMS = 200
_BATCHES = 16
_START_TERMS = 12


def search(problem: Problem, settings: Settings) -> Posterior:
    """Run chains from scattered starts, in rounds, until the largest error meets the tolerance."""
    quick = walkable(problem) and problem.space.terms <= _CHEAP_TERMS
    default = FINE if quick else COARSE
    tolerance = settings.tolerance or default
    budget = _BUDGET * np.clip((default / tolerance) ** 2, 1, 100)
    chains = _Chains(problem, settings, 32 if quick else 4)
    chains.warm_up(budget)
    chains.extend(_BATCHES)
    shown = 0.0
    while True:
        error, r_hat = standard_errors(chains.batches).max(), r_hats(chains.batches).max()
        growth = max((error / tolerance) ** 2, 2 * (r_hat > GOOD_R_HAT))
        if growth <= 1 or chains.cost >= budget:
            break
        reached = max(100 / growth, 100 * chains.cost / budget, shown)
        settings.run.advance(reached - shown)
        settings.run.stage(f"largest error {error:.2g}")
        shown = reached
        chains.grow(min(growth * 1.05, 8, 1.05 * budget / chains.cost))
    note = (
        f"The chains stopped at their limit of work, with a largest standard error of {error:.2g} "
        f"(asked: {tolerance:g}) and a largest R-hat of {r_hat:.3f}. Set a smaller tolerance= to "
        "let them run longer, or narrow the search with max_size= or a sparser model_prior=."
    )
    return chains.posterior(() if growth <= 1 else (note,))


class _Chains:
    """Several chains, summarised in batches of equal length that double as they grow."""

    def __init__(self, problem: Problem, settings: Settings, scans: int) -> None:
        space = problem.space
        self.problem, self.settings, self.scans = problem, settings, scans
        self.stretch: Callable[..., Stretch] = (
            gaussian_stretch if walkable(problem) else refitted_stretch
        )
        self.positions = [_start(problem, settings.seed, chain) for chain in range(settings.chains)]
        self.batches = np.zeros((settings.chains, 0, space.terms))
        self.sums = empty_sums(space.terms, space.columns)
        self.visits: list[tuple[int, Array, float]] = []
        self.cost, self.rounds = 0.0, 0

    def warm_up(self, budget: float) -> None:
        """Discard some scans, and shorten the batches if the first round would be too dear."""
        self._run(1, 2, 0)
        while self.scans > 1 and self.cost / 2 * self.scans * _BATCHES > budget:
            self.scans //= 2
        self._run(4, self.scans, 0)

    def extend(self, batches: int) -> None:
        visits = min(self.scans, max(1, KEPT_SAMPLE // (_BATCHES * len(self.positions))))
        stretches = self._run(batches, self.scans, visits)
        self.batches = np.hstack([self.batches, np.stack([s.inclusion for s in stretches])])
        for chain, stretch in enumerate(stretches):
            add_to(self.sums, stretch.sums)
            self.visits.append((chain % 2, stretch.visits, self.scans / visits))

    def grow(self, factor: float) -> None:
        """Lengthen the chains by about a factor, joining batches so that there are never many."""
        while self.batches.shape[1] * factor > 3 * _BATCHES and self.batches.shape[1] % 2 == 0:
            self.batches = (self.batches[:, ::2] + self.batches[:, 1::2]) / 2
            self.scans *= 2
        length = self.batches.shape[1]
        self.extend(4 * int(length * factor / 4 + 1) - length)

    def _run(self, batches: int, scans: int, visits: int) -> list[Stretch]:
        self.rounds += 1
        seeds = [
            derive_seed(self.settings.seed, self.rounds, c) for c in range(len(self.positions))
        ]
        parts = [
            (self.problem, position, seed, batches, scans, visits)
            for position, seed in zip(self.positions, seeds, strict=True)
        ]
        stretches = self.settings.run(self.stretch, parts)
        self.positions = [stretch.end for stretch in stretches]
        self.cost += sum(stretch.cost for stretch in stretches)
        return stretches

    def posterior(self, notes: tuple[str, ...]) -> Posterior:
        space, sums = self.problem.space, self.sums
        scans = sums.sizes.sum()
        leaders, where = distinct(stacked([models for _, models, _ in self.visits]))
        halves = np.concatenate([np.full(len(m), half) for half, m, _ in self.visits])
        shares = np.concatenate([np.full(len(m), share) for _, m, share in self.visits])
        visits = np.array([np.bincount(where, shares * (halves == half)) for half in range(2)])
        chosen, weights = thin(visits.sum(axis=0), KEPT_SAMPLE)
        if walkable(self.problem):
            slabs = slab_moments(np.append(sums.sides[0], scans)[space.owner], sums.slab)
        else:
            slabs = sampled_slabs(self.problem, leaders[chosen], weights)
        return Posterior(
            log_odds(sums.sides, sums.odds),
            sums.sizes / scans,
            *slabs,
            models=leaders[chosen],
            weights=weights,
            leaders=leaders,
            evaluated=int(scans) * space.terms,
            batches=self.batches,
            visits=visits / visits.sum(axis=1, keepdims=True),
            scans=self.scans,
            notes=notes,
        )


def log_odds(sides: Array, seen: Array) -> Array:
    """Return log odds from summed probabilities, or the least extreme seen where one is zero."""
    with np.errstate(divide="ignore"):
        odds = np.log(sides[0]) - np.log(sides[1])
    odds = np.where(sides[1] == 0, seen[1], np.where(sides[0] == 0, seen[2], odds))
    return np.where(-np.abs(odds) > ALIVE, odds, np.copysign(np.inf, odds))


def _start(problem: Problem, seed: int, chain: int) -> Position:
    """Start the first chain from no term, and the others from random allowed models."""
    space, rng = problem.space, generator(seed, "start", chain)
    terms: list[int] = []
    for term in np.sort(rng.permutation(space.terms)[: min(_START_TERMS, (space.terms + 1) // 2)]):
        if chain and space.allows([*terms, term]):
            terms.append(term)
    while terms and not np.isfinite(problem.log_posterior(padded([terms]))[0]):
        terms.pop()
    penalties = len(problem.penalties) if isinstance(problem, Gaussian) else 1
    return Position(np.isin(np.arange(space.terms), terms), penalties // 2)
