"""Each solver alone, with no other behind it: what it certifies is right, and it can refuse."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from scipy.sparse.linalg import splu

import jaxmdp as jm
from jaxmdp._src.linear import Discount, System, dispatch, superlu
from jaxmdp._src.linear.group import Group, Options, Task
from jaxmdp._src.linear.plan import Plan
from jaxmdp._src.linear.solvers.arnoldi import arnoldi, hessenberg
from jaxmdp._src.linear.solvers.bicgstab import bicgstab, brief_bicgstab
from jaxmdp._src.linear.solvers.doubling import doubling
from jaxmdp._src.linear.solvers.gth import gth
from jaxmdp._src.linear.solvers.kept import kept_inverse, kept_lu
from jaxmdp._src.linear.solvers.lu import blocked_gth, dense_lu
from jaxmdp._src.linear.solvers.ordered import ordered_gth
from jaxmdp._src.linear.solvers.richardson import richardson, shared_richardson
from jaxmdp._src.linear.solvers.series import power_series
from jaxmdp._src.linear.solvers.sparse_lu import sparse_lu_or_bicgstab
from jaxmdp._src.support.batch import Batch
from tests.forms import hard_chain
from tests.oracle import assert_entrywise

SWEEP = 1 - np.geomspace(0.02, 1e-4, 40)


def attempt(solver, matrix, rhs, gammas, *, transpose=False):
    """The solver's attempt at one chain for each of `gammas`."""
    kernel, gammas = jm.MRP(matrix, np.zeros(len(rhs))).kernel, np.asarray(gammas)

    @jax.jit
    def run(kernel, rhs, discount):
        system = System(kernel, jnp.zeros(len(rhs), jnp.int32), None)
        task = jax.tree.map(lambda leaf: leaf[None], Task(rhs, jnp.zeros(()), system))
        task = task._replace(system=System(task.system.kernel, task.system.policy, discount))
        group = Group(Batch.of(task, 1), Options(transpose)).sharing_chain()
        return solver(group, group.no_attempt())

    return run(kernel, np.asarray(rhs, float), Discount.of(gammas))


def exact(matrix, rhs, gamma, transpose=False):
    """Without pivoting, an LU of this matrix is accurate in every entry."""
    system = scipy.sparse.csc_array(scipy.sparse.eye_array(len(rhs)) - gamma * matrix)
    return splu(system, "NATURAL", diag_pivot_thresh=0).solve(rhs, "T" if transpose else "N")


def mesh(side):
    line = scipy.sparse.csr_array(hard_chain("walk", side))
    return scipy.sparse.csr_array(scipy.sparse.kronsum(line, line) / 2)


def spread(size):
    return np.random.default_rng(0).uniform(0.5, 1, size)


def corner(size):
    """Far from it, a low γ leaves values of 1e-30 and less."""
    return np.eye(size)[0]


CASES = {
    gth: (hard_chain("walk", 12), corner, [0.01, 0.9999]),
    doubling: (scipy.sparse.csr_array(hard_chain("cycle", 300)), corner, [0.3, 0.9999]),
    richardson: (scipy.sparse.csr_array(hard_chain("mixing", 600)), corner, [0.999]),
    shared_richardson: (hard_chain("mixing", 600), spread, [0.5, 0.999]),
    dense_lu: (hard_chain("walk", 60), corner, [0.1, 0.9999]),
    blocked_gth: (hard_chain("walk", 60), corner, [0.1, 0.9999]),
    arnoldi: (mesh(12).toarray(), spread, SWEEP),
    hessenberg: (hard_chain("cycle", 150), spread, SWEEP),
    power_series: (mesh(20), corner, [0.1, 0.5, 0.8]),
    bicgstab: (mesh(20), corner, [0.1, 0.9999]),
    brief_bicgstab: (mesh(20), spread, [0.9]),
    ordered_gth: (mesh(9), corner, [0.01, 0.99999]),
    sparse_lu_or_bicgstab: (mesh(40), corner, [0.99999]),
}


@pytest.mark.parametrize("solver", CASES, ids=lambda solver: solver.__name__)
@pytest.mark.parametrize("transpose", [False, True])
def test_a_solver_certifies_what_it_is_for(solver, transpose):
    matrix, make_rhs, gammas = CASES[solver]
    rhs = make_rhs(matrix.shape[0])
    found = attempt(solver, matrix, rhs, gammas, transpose=transpose)
    assert found.certified.all()
    for gamma, solution in zip(gammas, found.solutions, strict=True):
        assert_entrywise(solution, exact(scipy.sparse.csr_array(matrix), rhs, gamma, transpose))


@pytest.mark.parametrize(
    ("solver", "matrix", "gammas"),
    [
        (richardson, mesh(20), [0.9999]),
        (arnoldi, hard_chain("walk", 150), np.linspace(0.1, 0.5, 40)),
        (ordered_gth, mesh(90), [0.9]),
        (power_series, mesh(20), [1 - 1e-7]),
        (dense_lu, hard_chain("walk", 60), [1 - 1e-13]),
    ],
)
def test_a_solver_certifies_nothing_beyond_its_reach(solver, matrix, gammas):
    assert not attempt(solver, matrix, corner(matrix.shape[0]), gammas).certified.any()


def factored(matrix):
    entries = scipy.sparse.coo_array(matrix)
    size = matrix.shape[0]
    arguments = entries.row, entries.col, entries.data, 0.99, 0.01, np.ones(size)
    return superlu.solve(superlu.NO_TICKET, spread(size), False, *arguments)


def test_the_sparse_lu_takes_meshes_and_ordered_chains_in_any_numbering_but_no_expander():
    size, random = 6400, np.random.default_rng(0)
    states, order = np.arange(size), random.permutation(size)

    def random_chain(highest):
        entries = np.repeat(states, 4), (random.random((size, 4)) * highest).astype(int).ravel()
        return scipy.sparse.csr_array((np.full(4 * size, 0.25), entries), (size, size))

    for matrix in (mesh(80), random_chain(states[:, None])):
        matrix = matrix[order][:, order]
        solution, ticket = factored(matrix)
        assert ticket != superlu.DECLINED
        assert_entrywise(solution - 0.99 * matrix @ solution, spread(size), tolerance=1e-11)
    assert factored(random_chain(size))[1] == superlu.DECLINED


def test_states_that_linger_for_vastly_different_times_are_no_obstacle():
    size, random = 3000, np.random.default_rng(0)
    leaves = scipy.sparse.diags_array(10 ** random.uniform(-6, 0, size))
    moves = leaves @ scipy.sparse.csr_array(hard_chain("mixing", size))
    matrix, gamma = scipy.sparse.eye_array(size) - leaves + moves, 1 - 2.0**-30
    values = spread(size)
    rhs = (1 - gamma) * values + gamma * (leaves @ values - moves @ values)
    found = attempt(bicgstab, scipy.sparse.csr_array(matrix), rhs, [gamma])
    assert found.certified.all()
    assert_entrywise(found.solutions[0], values)


@pytest.mark.parametrize(("solver", "size"), [(kept_inverse, 12), (kept_lu, 60)])
def test_a_derivative_needs_only_what_its_solve_left(solver, size, monkeypatch):
    plan = dispatch.plan
    monkeypatch.setattr(dispatch, "plan", lambda t: Plan((solver,)) if t.has_factors else plan(t))
    matrix, rhs = hard_chain("walk", size + 1), spread(size + 1)
    slope = jax.grad(lambda rewards: jm.values(jm.MRP(matrix, rewards), 0.3)[0])
    assert (solver.__name__,) in jm.solver_plans(slope, rhs)
    assert_entrywise(slope(rhs), exact(scipy.sparse.csr_array(matrix), corner(size + 1), 0.3, True))
