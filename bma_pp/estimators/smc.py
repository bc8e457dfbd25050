"""Sequential Monte Carlo to find the posterior, then bridge sampling to measure it.

Del Moral, Doucet and Jasra (2006), Sequential Monte Carlo samplers.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from bma_pp.arrays import Array
from bma_pp.errors import BmaError
from bma_pp.estimators import exact, pareto
from bma_pp.estimators.audit import check_converges, check_representable
from bma_pp.estimators.estimate import Estimate, Settings
from bma_pp.estimators.problem import Problem
from bma_pp.graph.spec import Spec
from bma_pp.graph.symmetry import Folded, folded
from bma_pp.sampling.density import Meter, Particles
from bma_pp.sampling.moves import Mover
from bma_pp.sampling.proposal import Proposal, uses_gradients
from bma_pp.sampling.refinement import SURPRISE, Refined, refine
from bma_pp.sampling.scouting import scout
from bma_pp.sampling.tempering import Tempered, temper

# The error aimed at, as a share of the tolerance, so that three tolerances is over four errors.
_AIM = 0.7
_SCOUTED_DIMENSIONS, _LAGGING_DIMENSIONS = 12, 60
# Beyond this the estimate is not normal, and its error is no guide to it.
_LARGEST_ERROR = 1.0


def population(meter: Meter) -> int:
    """Return the particles for each island: more in many dimensions, fewer for a dear density."""
    size = meter.density.size
    # A proposal that is fitted to gradients needs fewer points.
    most = 600 if uses_gradients(meter.density) else 1000
    return int(max(min(300 + 60 * size, most) / meter.weight**0.7, 120, min(3 * size, size + 400)))


def allowance(run: Tempered) -> float:
    """Return how far tempering may be from the truth when nothing has gone wrong."""
    return 0.5 + 6 * run.error


@dataclass(frozen=True, eq=False)
class Polished:
    """A bridge estimate, and the scouts' run if there was one."""

    refined: Refined
    scouts: Tempered | None


def _hints(meter: Meter, islands: Sequence[Particles], scouts: Tempered | None) -> Array | None:
    """Return the scouts, if some stand on mass that the islands have not found."""
    if scouts is None:
        return None
    proposal = Proposal.fitted(meter, islands[0].points, islands[1].points, 1.0, 12)
    found = meter.evaluate(Particles.joined(scouts.islands).points)
    usual = np.quantile(proposal.log_weights(islands[1]), 0.99)
    return found.points if np.mean(proposal.log_weights(found) > usual + 3) > 0.02 else None


def polish(
    problem: Problem,
    meter: Meter,
    movers: Sequence[Mover],
    islands: Sequence[Particles],
    settings: Settings,
) -> Polished:
    """Look for other modes, and bridge from posterior particles to the tolerance."""
    density, rng = meter.density, movers[0].rng
    check_converges(problem.spec, density, Particles.joined(islands).points)
    cheap = density.size <= _SCOUTED_DIMENSIONS and meter.weight <= 2
    scouts = scout(meter, rng, first=int(2000 / meter.weight**2)) if cheap else None
    hints, aim = _hints(meter, islands, scouts), _AIM * settings.tolerance
    refined = refine(meter, movers, islands, hints, aim, settings.draws, settings.report)
    return Polished(refined, scouts)


def doubt(polished: Polished, tempered: Tempered | None) -> str | None:
    """Return what the cross-checks disagree on, if anything."""
    refined, runs = polished.refined, [run for run in (tempered, polished.scouts) if run]
    value = refined.log_evidence
    if not refined.error <= _LARGEST_ERROR:
        return "no proposal came near enough to the posterior to measure it"
    if not refined.agreed:
        first, second = refined.replicates
        return f"bridge estimates are still moving, or differ ({first:.2f} and {second:.2f})"
    gaps = [(run.log_evidence - value) / (allowance(run) + 3 * refined.error) for run in runs]
    # Particles lag behind the temperature, the more so in many dimensions, which leaves it low.
    lag = 1 + refined.points.shape[1] / _LAGGING_DIMENSIONS
    if gaps and (max(gaps) > 1 or (tempered and max(gaps) < -lag)):
        other = runs[int(np.argmax(gaps))].log_evidence
        return f"tempering gives {other:.2f} and bridge sampling {value:.2f}"
    return None


def _confirmed(refined: Refined, earlier: Refined | None) -> bool:
    if earlier is None or not earlier.agreed:
        return False
    gap = abs(earlier.log_evidence - refined.log_evidence)
    return bool(gap < SURPRISE * np.hypot(earlier.error, refined.error) < np.inf)


def refusal(cause: str) -> BmaError:
    return BmaError(
        f"its evidence could not be measured reliably: {cause}. Raise budget=, or make the "
        "posterior simpler: tighter priors, fewer modes, or discrete variables summed out."
    )


def finished(
    problem: Problem, meter: Meter, refined: Refined, settings: Settings, rng: np.random.Generator
) -> tuple[dict[str, Array], dict[str, float | Array], str]:
    """Return the posterior draws, the diagnostics, and a sentence if the budget ran out."""
    check_representable(problem.target.spec, problem.target, refined.points)
    draws = problem.target.constrain(refined.points[: settings.draws])
    if isinstance(meter.density, Folded):
        if not meter.density.holds(refined.points):
            raise refusal("its components are exchangeable in some places but not in others")
        draws = meter.density.unfold(draws, rng)
    diagnostics: dict[str, float | Array] = {
        "replicates": refined.replicates,
        "pareto_k": pareto.pareto_k(refined.offers),
        "evaluations": meter.evaluations,
    }
    short = " The budget ran out before the tolerance was met." * (
        refined.error > settings.tolerance
    )
    return problem.completed(draws, rng), diagnostics, short


def solve(problem: Problem, settings: Settings, why: str) -> Estimate:
    """Estimate the integral. If the cross-checks disagree, try once more, harder, then refuse."""
    rng = np.random.default_rng(settings.seed)
    density = folded(problem.target, rng) or problem.target
    earlier = None
    for effort in (1, 3):
        meter = Meter(density, settings.budget)
        count = population(meter) * min(effort, 2)
        with np.errstate(all="ignore"):
            first = int(5 * count / meter.weight) if density.size <= _SCOUTED_DIMENSIONS else 0
            run = temper(meter, count, rng, effort, first, settings.report)
            polished = polish(problem, meter, run.movers, run.islands, settings)
        refined = polished.refined
        # Slow moves leave tempering low. Two bridges that agree from different runs settle that.
        lagged = run.log_evidence < refined.log_evidence and _confirmed(refined, earlier)
        cause = doubt(polished, None if lagged else run)
        if cause is None:
            draws, diagnostics, short = finished(problem, meter, refined, settings, rng)
            diagnostics |= {"beta": run.betas, "acceptance": run.acceptances}
            diagnostics["tempering"] = run.log_evidence
            reason = f"{problem.description}{why}{short}"
            return Estimate(refined.log_evidence, refined.error, "smc", reason, draws, diagnostics)
        earlier = refined
    raise refusal(str(cause))


def estimate(spec: Spec, settings: Settings) -> Estimate:
    """Run SMC on the model as it is written, with nothing integrated out."""
    if not spec.relevant().free:
        return exact.estimate(spec, settings)
    return solve(Problem.of(spec), settings, "SMC refined by bridge sampling, as asked.")
