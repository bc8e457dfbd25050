"""Graphs evaluated on many draws at once, against PyTensor's own values for each draw."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.sparse
import pytensor.tensor as pt
import pytest
from pytensor.conditional.op import ifelse
from scipy import sparse

from bma_pp.graph.derivatives import stabilised
from bma_pp.graph.program import Program

V = pt.vector("v", shape=(4,))
M = pt.outer(V, V) + np.eye(4)
C = np.array([-1.0, 0.2, 0.5, 2.0])
SPARSE = pytensor.sparse.as_sparse_variable(sparse.csr_matrix(np.eye(5, 4, -1)))
STACK = pt.stack([M, 2 * M])
BATCHED = {
    "arithmetic": lambda: pt.switch(V > 0, pt.softplus(V), V**3) / pt.clip(V, 0.5, 1),
    "reductions": lambda: M.max(axis=0) + pt.cumsum(V) + M.prod(axis=1) + pt.logsumexp(V),
    "index": lambda: M[[0, 0, 3], 1:][::-1],
    "varying index": lambda: pt.as_tensor(C)[(V > 0).astype(int)],
    "repeated update": lambda: pt.inc_subtensor(V[np.array([0, 0, 2])], V[1:]),
    "softmax": lambda: pt.special.softmax(M, axis=0),
    "diagonal": lambda: pt.diag(V) @ M + pt.diag(M),
    "sort": lambda: pt.sort(M, axis=-1) + pt.argsort(V),
    "repeat": lambda: pt.repeat(M, [1, 2, 0, 3], axis=1),
    "search": lambda: pt.searchsorted(C, V),
    "ifelse": lambda: ifelse(V[0] > 0, V, -V),
    "median": lambda: pt.median(V),
    "sparse": lambda: pytensor.sparse.dot(SPARSE, V) + pytensor.sparse.structured_dot(SPARSE, M).T,
    "full convolution": lambda: pt.signal.convolve1d(C[:3], V),
    "valid convolution": lambda: pt.signal.convolve1d(np.arange(9.0), V, mode="valid"),
    "determinant": lambda: pt.linalg.det(STACK),
    "inverse": lambda: pt.linalg.inv(STACK),
    "triangular": lambda: pt.linalg.solve_triangular(M, M, lower=False, unit_diagonal=True),
    "factored": lambda: pt.linalg.cho_solve((pt.linalg.cholesky(M), True), V),
    "upper factor": lambda: pt.linalg.cho_solve((pt.linalg.cholesky(M, lower=False), False), M),
    "multivariate t": lambda: pm.logp(pm.MvStudentT.dist(4, mu=V, scale=M), np.stack([C, -C])),
    "scan": lambda: pytensor.scan(
        lambda x, last: last / 2 + x, [V], [pt.zeros(())], return_updates=False
    ),
}
ONE_BY_ONE = {
    "solve": lambda: pt.linalg.solve(M, V),
    "eigenvalues": lambda: pt.linalg.eigh(M)[0],
    "interpolation": lambda: pt.interp(V, C, C**2),
    "ragged": lambda: V[V > 0].sum(),
}


@pytest.mark.parametrize("link", [pt.sigmoid, pm.math.invprobit])
def test_shortcuts_change_no_density(link):
    density = pm.logp(pm.Bernoulli.dist(link(30 * V / (1 + 9 * abs(V)))), np.array([0, 1, 1, 0]))
    draws = {"v": np.random.default_rng(0).normal(size=(7, 4))}
    plain, short = (Program(x, {V: "v"}, {}) for x in ([density], stabilised([density], [V])))
    np.testing.assert_allclose(short(draws)[0], plain(draws)[0], rtol=1e-9)


@pytest.mark.parametrize("name", [*BATCHED, *ONE_BY_ONE])
def test_values_equal_pytensors(name):
    output, draws = (
        (BATCHED | ONE_BY_ONE)[name](),
        {"v": np.random.default_rng(0).normal(size=(7, 4))},
    )
    program = Program([output], {V: "v"}, {})
    single = pytensor.function([V], output, mode=pytensor.compile.Mode("py", "fast_compile"))
    np.testing.assert_allclose(program(draws)[0], [single(v) for v in draws["v"]], atol=1e-10)
    assert (program.tape(draws).serial == 0) == (name in BATCHED)
