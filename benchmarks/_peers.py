"""The reference case `pima_1`, written out for samplers that do not read PyMC models.

Each returns the seconds of its first run, compiling included, and the mean squared error of all.
"""

import numpy as np
import pandas as pd
from scipy.special import ndtri

from benchmarks._reference import SOURCE, reference_cases
from benchmarks.harness import timed

PRIOR_SD, PARTICLES = 10.0, 2000


def _problem():
    table = pd.read_csv(SOURCE.with_name("data") / "pima.csv")
    columns = table[["npreg", "glu", "bmi", "ped"]]
    design = np.column_stack([np.ones(len(table)), (columns - columns.mean()) / columns.std()])
    return design * (1 - 2 * table[["diabetes"]].to_numpy())


def _measured(solve, seeds):
    values, seconds = zip(*(timed(lambda s=seed: solve(s)) for seed in range(seeds)), strict=True)
    return seconds[0], np.mean((np.array(values) - reference_cases()["pima_1"].log_evidence) ** 2)


def dynesty(seeds):
    """Static nested sampling at its defaults."""
    from dynesty import NestedSampler

    signed = _problem()

    def solve(seed):
        sampler = NestedSampler(
            lambda beta: -np.logaddexp(0, signed @ beta).sum(),
            lambda unit: PRIOR_SD * ndtri(unit),
            signed.shape[1],
            rstate=np.random.default_rng(seed),
        )
        sampler.run_nested(print_progress=False)
        return sampler.results.logz[-1]

    return _measured(solve, seeds)


def blackjax(seeds):
    """Adaptive tempering with five HMC moves a stage, scaled by the particles' variance."""
    import jax
    import jax.numpy as jnp
    from blackjax import adaptive_tempered_smc, hmc
    from blackjax.smc import extend_params, resampling

    jax.config.update("jax_enable_x64", True)
    signed = _problem()

    def sampler(variance):
        moves = {"step_size": 0.3, "inverse_mass_matrix": variance, "num_integration_steps": 5}
        return adaptive_tempered_smc(
            lambda beta: -jnp.sum(beta**2) / (2 * PRIOR_SD**2),
            lambda beta: -jnp.logaddexp(0, signed @ beta).sum(),
            hmc.build_kernel(),
            hmc.init,
            extend_params(moves),
            resampling.systematic,
            0.5,
            num_mcmc_steps=5,
        )

    step = jax.jit(lambda key, state: sampler(state.particles.var(axis=0)).step(key, state))

    def solve(seed):
        first, *keys = jax.random.split(jax.random.key(seed), 200)
        draws = PRIOR_SD * jax.random.normal(first, (PARTICLES, signed.shape[1]))
        state, total = sampler(draws.var(axis=0)).init(draws), 0.0
        while state.tempering_param < 1:
            state, info = step(keys.pop(), state)
            total += float(info.log_likelihood_increment)
        return total

    return _measured(solve, seeds)
