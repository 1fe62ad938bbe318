"""Which solvers each kind of problem gets, and how to add one."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmdp as jm
from jaxmdp._src.linear import dispatch
from jaxmdp._src.linear.accuracy import passes_in_entries, passes_in_norm
from jaxmdp._src.linear.group import Attempt
from jaxmdp._src.linear.plan import Plan, Traits, plan
from tests.oracle import assert_close

TABLE = {"is_dense": False, "has_entries": True}


@pytest.mark.parametrize(
    ("traits", "names"),
    [
        (Traits(16), "gth"),
        (Traits(30, chains=100), "gth"),
        (Traits(30), "dense_lu"),
        (Traits(30, chains=100, has_factors=True), "kept_inverse gth"),
        (Traits(30, has_factors=True), "kept_lu dense_lu"),
        (Traits(30, has_factors=True, near_one=True), "dense_lu blocked_gth"),
        (Traits(30, near_one=True), "dense_lu blocked_gth"),
        (Traits(10, is_direct=True), "dense_lu"),
        (Traits(200, is_warm=True), "richardson dense_lu"),
        (Traits(2000), "richardson dense_lu"),
        (Traits(300, has_exact_factors=True), "blocked_gth"),
        (Traits(5000, is_deterministic=True, **TABLE), "doubling"),
        (Traits(300, **TABLE), "richardson ordered_gth brief_bicgstab dense_lu"),
        (Traits(1000, **TABLE), "richardson ordered_gth sparse_lu_or_bicgstab dense_lu"),
        (Traits(5000, **TABLE), "richardson ordered_gth sparse_lu_or_bicgstab"),
        (Traits(5000, is_warm=True, **TABLE), "richardson sparse_lu_or_bicgstab"),
        (Traits(5000, near_one=True, **TABLE), "ordered_gth sparse_lu_or_bicgstab"),
        (Traits(5000, may_call_host=False, on_cpu=False, **TABLE), "richardson bicgstab"),
        (Traits(5000, is_dense=False), "richardson bicgstab"),
        (Traits(64, 4, chains=4096), "shared_richardson dense_lu"),
        (Traits(64, 4, chains=4096, shares_kernel=False), "dense_lu"),
        (Traits(300, rhs=300), "dense_lu"),
        (Traits(2000, rhs=4), "richardson dense_lu"),
        (Traits(1000, gammas=256), "arnoldi hessenberg power_series dense_lu"),
        (Traits(1000, gammas=256, on_cpu=False), "arnoldi power_series dense_lu"),
        (Traits(1000, gammas=256, rhs_follows_gamma=True), "arnoldi hessenberg dense_lu"),
        (Traits(5000, gammas=256, **TABLE), "power_series sparse_lu_or_bicgstab"),
    ],
)
def test_the_plan_for_each_kind_of_problem(traits, names):
    assert plan(traits).names == tuple(names.split())


def test_a_user_can_ask_for_the_plans_of_a_call():
    mdp, actions = jm.examples.garnet(150, 2, 3), np.zeros(150, int)
    assert jm.solver_plans(jm.values, mdp, 0.9, actions) == [("dense_lu",)]
    assert jm.solver_plans(jm.values, mdp, 0.9, actions, horizon=3) == []
    swept = jm.solver_plans(jm.sweep, mdp, np.linspace(0, 0.9, 50), actions)
    assert swept == [("arnoldi", "hessenberg", "power_series", "dense_lu")]


def twelve_terms(group, so_far):
    """A new solver. Its file would hold only this."""

    def solve(index):
        equation = group.equation(index)
        x = jax.lax.fori_loop(0, 11, lambda _, x: equation.rhs + equation.step(x), equation.rhs)
        residual, size = equation.plain_residual(x), equation.norm(x)
        in_norm = passes_in_norm(equation, equation.norm(residual), size)
        return Attempt(x, in_norm & passes_in_entries(equation, residual, x, size))

    return group.map(solve)


def test_a_new_solver_needs_one_line_in_the_plan(monkeypatch):
    monkeypatch.setattr(dispatch, "plan", lambda traits: Plan((twelve_terms,)))
    model = jm.MRP(np.roll(np.eye(11), 1, axis=1), np.ones(11))
    each = jax.vmap(jax.value_and_grad(lambda gamma: jm.values(model, gamma)[0]))
    assert jm.solver_plans(each, jnp.array([0.1, 0.9])) == [("twelve_terms",)]
    values, slopes = each(jnp.array([0.1, 0.9]))
    assert_close([values[0], slopes[0]], [1 / 0.9, 1 / 0.81])
    assert np.isnan(values[1])
