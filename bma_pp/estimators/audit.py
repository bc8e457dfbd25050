"""The refusals that need some computation: undefined densities, and integrals that diverge."""

import numpy as np

from bma_pp.arrays import Array
from bma_pp.errors import BmaError
from bma_pp.graph.coordinates import coordinates_of
from bma_pp.graph.spec import Spec
from bma_pp.graph.start import start_of
from bma_pp.graph.validity import undefined
from bma_pp.sampling.density import Density

_DRAWS, _FEWEST_DRAWS, _CELLS = 1000, 50, 3_000_000
# Counting this share of the prior as zero or leaving it out differs by under the usual error.
_TOLERATED = 0.005
_DISTANCES = 2.0 ** np.arange(0, 41, 2)
_MOST_AXES = 100
_FAR_OUT = 28.0
_EDGED = ("log", "logodds", "interval", "simplex")


def check_defined(spec: Spec) -> None:
    """Refuse a model whose prior allows values at which one of its densities has no meaning."""
    cells = sum(int(np.prod(item.rows)) for item in spec.observed.values())
    count = int(np.clip(_CELLS // max(cells, 1), _FEWEST_DRAWS, _DRAWS))
    draws = coordinates_of(spec).constrain(start_of(spec).draw(count, np.random.default_rng(0)))
    priors = spec.log_prior(draws)
    allowed = np.ones(count, bool)
    for name in spec.penalties:
        allowed &= priors[name] > -np.inf
    for name in (*spec.free, *spec.observed):
        if spec.dependencies[name] - {name} and allowed.any():
            bad, cause = undefined(spec, name, draws)
            if (share := bad[allowed].mean()) > _TOLERATED and bad[allowed].sum() > 1:
                raise BmaError(
                    f"the {'prior' if name in spec.free else 'likelihood'} of {name!r} {cause}, "
                    f"for {share:.0%} of the prior draws. Give the variables that it depends on "
                    "priors that keep it valid, such as HalfNormal or pm.Truncated, or use a link."
                )
        if name in spec.free:
            allowed &= priors[name] > -np.inf


def divergence(spec: Spec) -> BmaError:
    """Return the refusal of a model whose evidence is infinite."""
    improper = [name for name, latent in spec.free.items() if latent.mass != "one"]
    return BmaError(
        "the integral diverges, so the evidence is infinite: nothing bounds the prior of "
        f"{', '.join(map(repr, improper or spec.free))}. Use a proper prior."
    )


def check_converges(spec: Spec, density: Density, points: Array) -> None:
    """Refuse if the density fails to fall along some ray from the best of the `points`.

    The rays are the axes, the direction of the point itself, in which separated data leave a
    likelihood flat, and the direction in which the points have spread most.
    """
    if all(latent.mass == "one" for latent in spec.free.values()):
        return
    heights = np.add(*density.evaluate(points))
    origin, spread = points[heights.argmax()], points.std(axis=0) + 1e-300
    axes = np.diag(np.ones(len(origin)))[np.argsort(-spread)[:_MOST_AXES]]
    longest = np.linalg.svd((points - points.mean(axis=0)) / spread, full_matrices=False)[2][0]
    for ray in np.vstack([axes, -axes, origin, longest * spread, -longest * spread]):
        ray = ray / max(np.linalg.norm(ray), 1e-300)
        width = float(np.subtract(*np.quantile(points @ ray, [0.75, 0.25]))) + 1e-300
        distances = _DISTANCES * max(1.0, width / 1e3)
        along = np.add(*density.evaluate(origin + distances[:, None] * ray))
        reached = np.flatnonzero(np.isfinite(along) & (distances >= 64))
        # The mass beyond a distance is about the density there times the distance.
        far = along[reached[-1:]] + np.log(distances[reached[-1:]] / width)
        # The points give a ridge's direction only roughly, so it is also tried nearer by.
        near = np.add(*density.evaluate(origin[None] + 20 * width * ray))
        if ray.any() and np.any(np.append(far, near) > np.median(heights) - 3):
            raise divergence(spec)


def check_representable(spec: Spec, density: Density, points: Array) -> None:
    """Refuse a posterior that is cut short where its values round to zero, one or infinity."""
    coordinates = coordinates_of(spec)
    for name, latent in spec.free.items():
        span, further = coordinates.spans[name], points.copy()
        bounded = getattr(latent.transform, "name", None) in _EDGED
        extreme = (abs(points[:, span]) > _FAR_OUT) & bounded
        if extreme.any(axis=1).mean() > _TOLERATED:
            further[:, span] *= np.where(extreme, 1.5, 1)
            further = further[extreme.any(axis=1)]
            lost = ~np.isfinite(np.add(*density.evaluate(further)))
            if lost.sum() > _TOLERATED * len(points):
                raise BmaError(
                    f"much of the posterior of {name!r} is nearer to the edge of its support than "
                    "floating point can tell. Give it a prior that is less piled up there."
                )
