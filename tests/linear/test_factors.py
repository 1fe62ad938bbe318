"""Dense factorisations: without subtraction, inverted whole, and handed on to derivatives."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxmdp as jm
from jaxmdp._src.linear.factors import Factors
from tests import oracle
from tests.forms import hard_chain
from tests.oracle import assert_close


def walk_against_the_exit(size):
    """The exit is left of state 0, and the drift is 3 to 1 to the right. Also the exact visits."""
    states = np.arange(size + 1)
    matrix = 0.75 * np.eye(size + 1)[np.minimum(states + 1, size)]
    matrix += 0.25 * np.eye(size + 1)[np.maximum(states - 1, 0)]
    # The chain is reversible, so visits are a weight, 3^t, times a resistance to the exit.
    start, there = np.minimum.outer(states, states), states[None]
    visits = 2.0 * 3.0**there * (1 - 3.0**-start)
    return matrix, visits


@pytest.mark.parametrize("size", [20, 70])
def test_every_entry_is_right_for_a_chain_that_lives_for_ages(size):
    matrix, visits = walk_against_the_exit(size)
    rewards = np.arange(size + 1.0)
    model = jm.MRP(matrix, rewards, terminal=[0], initial=1)
    np.testing.assert_allclose(jm.successor_matrix(model, 1), visits, rtol=1e-13)
    np.testing.assert_allclose(jm.values(model, 1), visits @ rewards, rtol=1e-13)
    np.testing.assert_allclose(jm.state_occupancy(model, 1, normalize=False), visits[1], rtol=1e-13)


def test_the_best_policy_may_live_for_ages():
    matrix, visits = walk_against_the_exit(29)
    leave = np.tile(np.eye(30)[0], (30, 1))
    rewards = 1.0 * (np.arange(30) > 0)
    mdp = jm.MDP(np.stack([leave, matrix], axis=1), rewards, terminal=[0])
    assert_close(jm.solve(mdp, 1).values, visits @ rewards)


@pytest.mark.parametrize("size", [2, 40])
@pytest.mark.parametrize("sparse", [False, True])
def test_rewards_that_cancel_for_too_long_are_refused(size, sparse):
    ahead, signs = np.roll(np.arange(size), -1), (-1.0) ** np.arange(size)
    cycle = jm.Sparse(ahead[:, None], np.ones((size, 1))) if sparse else np.eye(size)[ahead]
    gammas = 1 - np.array([1e-6, 1e-13])
    each = jax.vmap(jm.values, (None, 0))
    fair, lost = each(jm.MRP(cycle, signs), gammas)
    assert_close(fair, signs / (1 + gammas[0]))
    assert np.isnan(lost).all()
    assert_close(each(jm.MRP(cycle, signs + 0.5), gammas)[1], np.full(size, 0.5 / (1 - gammas[1])))


def test_ties_for_the_pivot_swap_no_rows():
    """All that leaves a state goes to the next, and by rounding that may exceed 1 − P(s | s)."""
    stay = np.random.default_rng(0).random(200)
    assert Factors.of(np.diag(1 - stay) - np.diag(np.nextafter(1 - stay[:-1], 2), 1)).is_set
    assert not Factors.of(np.array([[0.5, -1], [0, 1]])).is_set


def slow_mdp(size):
    transitions = np.stack([hard_chain("walk", size), hard_chain("cycle", size)], axis=1)
    return transitions, np.random.default_rng(0).random((size, 2))


def exact_gradient(transitions, rewards, gamma, policy):
    visits = oracle.successor(transitions, gamma, policy).mean(axis=0)
    later = transitions @ oracle.values(transitions, rewards, gamma, policy)
    return visits[:, None] * (rewards + gamma * later)


@pytest.mark.parametrize(("size", "count"), [(40, 3), (260, 3), (260, 32)])
@pytest.mark.thorough
def test_a_batch_of_gradients_with_room_for_its_factors_or_without(size, count, either_float):
    transitions, rewards = slow_mdp(size)
    policies = np.random.default_rng(1).dirichlet(np.ones(2), (count, size))
    gammas = np.resize(np.float32([0.999, 1 - 2.0**-20, 0.1]), count)
    gradient = jax.vmap(jax.grad(jm.expected_return, 2), (None, 0, 0))
    found = gradient(jm.MDP(transitions, rewards), gammas, policies)
    for member, gamma, policy in zip(found[:3], gammas.tolist(), policies, strict=False):
        assert_close(member, exact_gradient(transitions, rewards, gamma, policy), 10 * either_float)


def test_a_second_derivative_from_handed_factors():
    matrix, rewards = hard_chain("walk", 260), np.random.default_rng(0).random(260)
    visits = np.linalg.inv(np.eye(260) - 0.99 * matrix)
    curvature = jax.hessian(jm.expected_return, 1)(jm.MRP(matrix, rewards), 0.99)
    assert_close(curvature, 2 * (visits @ matrix @ visits @ matrix @ visits @ rewards).mean(), 1e-8)


@pytest.mark.parametrize("sparse", [False, True])
def test_reverse_mode_keeps_no_kernel_for_each_step(sparse):
    mdp, steps = jm.examples.garnet(50, 2, 30, sparse=sparse), 1000
    policy = jnp.full((50, 2), 0.5)

    def total(gamma, mdp):
        def step(values, _):
            return jm.optimal_backup(mdp, gamma, jm.backup(mdp, gamma, values, policy)), None

        unrolled = lax.scan(step, jnp.zeros(50), length=steps)[0]
        best = jm.solve(mdp, gamma, horizon=steps).values[0]
        return (unrolled + best + jm.values(mdp, gamma, policy, horizon=steps)).sum()

    kept = jax.eval_shape(lambda mdp: jax.vjp(lambda gamma: total(gamma, mdp), 0.9)[1], mdp)
    assert sum(leaf.size for leaf in jax.tree.leaves(kept)) < steps * 50 * 2 * 30
