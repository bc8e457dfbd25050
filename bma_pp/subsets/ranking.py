"""The most probable models that a search found, each scored afresh."""

from dataclasses import dataclass

import numpy as np
from scipy.special import logsumexp

from bma_pp.arrays import Array
from bma_pp.subsets.problem import KEPT_LEADERS, Posterior, Problem

_SECONDS = 1.0


@dataclass(frozen=True)
class Ranking:
    """Models from the most probable down, with log evidences and log prior weights."""

    models: Array
    probability: Array
    log_evidence: Array
    log_prior: Array


def rank(problem: Problem, posterior: Posterior) -> Ranking:
    """Rank the leading models."""
    models, visits = posterior.leaders, posterior.visits
    if visits is not None:
        size = problem.space.fixed + (models >= 0).sum(axis=1).mean()
        affordable = max(KEPT_LEADERS, int(_SECONDS / problem.fit_seconds(size)))
        busiest = np.argsort(-visits.sum(axis=0), kind="stable")[:affordable]
        models, visits = models[busiest], visits[:, busiest]
    log_evidence, log_prior = problem.log_evidence(models), problem.log_prior(models)
    log_weights = log_evidence + log_prior
    log_total = posterior.log_total
    if visits is not None:
        log_total = _recaptured(log_weights, visits)
    order = np.argsort(-log_weights, kind="stable")[:KEPT_LEADERS]
    probability = np.minimum(np.exp(log_weights[order] - log_total), 1)
    return Ranking(models[order], probability, log_evidence[order], log_prior[order])


def _recaptured(log_weights: Array, visits: Array) -> float:
    """Estimate the log of the total weight from how long chains stay where other chains went.

    See George and McCulloch (1997), "Approaches for Bayesian variable selection", section 4.5.
    """
    marked = visits > 0
    share = (visits[::-1] * marked).sum()
    known = logsumexp(log_weights, b=marked.sum(axis=0))
    return max(known - np.log(share), logsumexp(log_weights)) if share else np.nan
