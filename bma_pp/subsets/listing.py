"""Enumeration by fitting each subset afresh, for models that have no update formula."""

import numpy as np
from scipy.special import logsumexp

from bma_pp.arrays import Array
from bma_pp.subsets.members import Members
from bma_pp.subsets.problem import Problem
from bma_pp.subsets.running import checkpoint
from bma_pp.subsets.shards import Kept, Shard, Sums, total
from bma_pp.subsets.space import Space, tidy


def list_shards(problem: Problem, shards: list[Shard], seed: int) -> Sums:
    """Sum over some shards of the terms in their own order."""
    rng = np.random.default_rng(seed)
    found: list[Sums] = []
    for shard in shards:
        held = _subsets(problem.space, shard)
        models = tidy(np.where(held, np.arange(held.shape[1]), -1))
        for chunk in problem.chunks(models):
            checkpoint()
            found = [total([*found, _sums(problem, held[chunk, :-1], models[chunk], rng)])]
    return found[0]


def _subsets(space: Space, shard: Shard) -> Array:
    """Return which terms each subset holds, with a spare last column.

    They come depth first, so that the latest smaller subset is each one's parent.
    """
    prefix, left = shard
    held = np.zeros((1, space.terms + 1), dtype=bool)
    held[0, list(prefix)] = True
    for term in range(space.terms - left, space.terms):
        room = held[:, :-1] @ space.widths + space.widths[term] <= space.max_columns - space.fixed
        room &= held.sum(axis=1) < space.max_terms
        grown = held[room & held[:, list(space.parents[term])].all(axis=1)]
        grown[:, term] = True
        held = np.concatenate([held, grown])
    return held[np.lexsort(tidy(np.where(held, np.arange(held.shape[1]), -1)).T[::-1])]


def _sums(problem: Problem, held: Array, models: Array, rng: np.random.Generator) -> Sums:
    log_evidence, members = problem.fit_each(models)
    log_weights = log_evidence + problem.log_prior(models)
    log_total = float(np.logaddexp.reduce(log_weights))
    weights = np.exp(log_weights - log_total) if np.isfinite(log_total) else np.zeros(len(models))
    sides = np.where(np.stack([held, ~held]), log_weights[:, None], -np.inf)
    log_in, log_out = logsumexp(sides, axis=1)
    shares = weights[members.model] * members.weight
    mean, square, within = weighted_sums(members, shares, problem.space.columns + 1)
    return Sums(
        log_total=log_total,
        log_in=log_in,
        log_out=log_out,
        sizes=np.bincount(held.sum(axis=1), weights, problem.space.terms + 1),
        mean=mean,
        square=square,
        within=within,
        noise=float(shares @ members.noise),
        count=int(np.isfinite(log_weights).sum()),
        leaders=Kept(models, log_weights, log_weights),
        sample=Kept(models, log_weights + rng.standard_exponential(len(models)), log_weights),
    )


def weighted_sums(members: Members, weights: Array, size: int) -> tuple[Array, Array, Array]:
    """Sum the members' means, their outer products and their covariances over all columns."""
    columns, weighted = members.columns, weights[:, None] * members.mean
    cells = (columns[:, :, None] * size + columns[:, None, :]).ravel()
    square, within = (
        np.bincount(cells, values.ravel(), size**2).reshape(size, size)
        for values in (
            weighted[:, :, None] * members.mean[:, None, :],
            weights[:, None, None] * members.covariance,
        )
    )
    return np.bincount(columns.ravel(), weighted.ravel(), size), square, within
