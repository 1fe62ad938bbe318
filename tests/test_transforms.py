"""jit, vmap and derivatives, in any order."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree
from jax.test_util import check_grads

import jaxmdp as jm
from tests import oracle
from tests.oracle import assert_close

P, R, POLICY = oracle.random_mdp(0, 4, 2, 4)
WEIGHTS = np.random.default_rng(0).normal(size=(4, 2))


def flat_derivatives(function, *arguments):
    """The gradient and the Hessian in all the arguments at once."""
    flat, rebuild = ravel_pytree(arguments)
    gradient = jax.grad(lambda flat: function(*rebuild(flat)))
    return jax.jit(lambda flat: (gradient(flat), jax.jacfwd(gradient)(flat)))(flat)


def plain_successor(transitions, gamma, policy):
    return jnp.linalg.inv(
        jnp.eye(len(policy)) - gamma * jnp.einsum("sa,sat->st", policy, transitions)
    )


def plain_values(transitions, rewards, gamma, policy):
    return plain_successor(transitions, gamma, policy) @ (policy * rewards).sum(axis=1)


def plain_action_values(transitions, rewards, gamma, policy):
    return rewards + gamma * transitions @ plain_values(transitions, rewards, gamma, policy)


PLAIN = {
    jm.action_values: plain_action_values,
    jm.advantages: lambda *given: plain_action_values(*given) - plain_values(*given)[:, None],
    jm.occupancy: lambda p, r, g, policy: (
        (1 - g) * plain_successor(p, g, policy).mean(axis=0)[:, None] * policy
    ),
}


@pytest.mark.parametrize("function", PLAIN)
def test_derivatives_to_second_order_are_those_of_free_entries(function, either_float):
    def ours(transitions, rewards, gamma, policy):
        return (function(jm.MDP(transitions, rewards), gamma, policy) * WEIGHTS).sum()

    actual = flat_derivatives(ours, P, R, 0.8, POLICY)
    expected = flat_derivatives(
        lambda *given: (PLAIN[function](*given) * WEIGHTS).sum(), P, R, 0.8, POLICY
    )
    for ours, theirs in zip(actual, expected, strict=True):
        assert_close(ours, theirs, 50 * either_float)


@pytest.mark.parametrize("horizon", [None, 5])
@pytest.mark.parametrize("is_soft", [False, True])
@pytest.mark.thorough
def test_control_derivatives_match_a_long_unrolled_iteration(is_soft, horizon):
    def ours(transitions, rewards, gamma, temperature):
        temperature = temperature if is_soft else None
        best = jm.solve(
            jm.MDP(transitions, rewards), gamma, temperature=temperature, horizon=horizon
        )
        table = best.action_values + best.log_policy if is_soft else best.action_values
        return ((table if horizon is None else table[0]) * WEIGHTS).sum()

    def unrolled(transitions, rewards, gamma, temperature):
        def back_up(table, _):
            soft = temperature * jax.nn.logsumexp(table / temperature, axis=1)
            return rewards + gamma * transitions @ (soft if is_soft else table.max(axis=1)), None

        table = jax.lax.scan(back_up, rewards, length=(horizon or 200) - 1)[0]
        return ((table + is_soft * jax.nn.log_softmax(table / temperature)) * WEIGHTS).sum()

    for actual, expected in zip(
        *(flat_derivatives(f, P, R, 0.8, 0.5) for f in (ours, unrolled)), strict=True
    ):
        assert_close(actual, expected, 1e-8)


@pytest.mark.thorough
def test_derivatives_match_finite_differences_in_every_mode():
    mask = np.array([[True, False], [True, True], [True, True], [True, True]])

    @jax.jit
    def function(gamma, logits, temperature):
        mdp = jm.MDP(P, R * [[1], [1], [1], [0]], action_mask=mask, terminal=[3])
        soft = jm.solve(mdp, gamma, temperature=temperature)
        return (
            jm.values(mdp, gamma, jm.softmax_policy(mdp, logits)) + soft.values + soft.policy[:, 0]
        )

    check_grads(function, (0.8, WEIGHTS, 0.7), order=2, eps=1e-5)


@pytest.mark.parametrize(("num_states", "orders"), [(4, 6), (20, 3)])
@pytest.mark.thorough
def test_vmaps_nest_in_any_order(num_states, orders):
    problems = [oracle.random_mdp(seed, num_states, 2) for seed in range(3)]
    axes = {
        "transitions": np.stack([p[0] for p in problems[:2]]),
        "rewards": np.stack([p[1] for p in problems]),
        "gamma": np.linspace(0.1, 0.99, 40),
        "policy": np.stack([p[2] for p in problems[:2]]),
    }
    names = list(axes)
    expected = [oracle.values(*member) for member in itertools.product(*axes.values())]
    expected = np.reshape(expected, (*map(len, axes.values()), num_states))
    for order in list(itertools.permutations(range(4)))[:: 24 // orders + 1]:

        def function(transitions, rewards, gamma, policy):
            return jm.values(jm.MDP(transitions, rewards), gamma, policy)

        for axis in reversed(order):
            function = jax.vmap(function, [0 if name == names[axis] else None for name in names])
        assert_close(jax.jit(function)(*axes.values()), expected.transpose(*order, 4))


def test_grad_of_vmap_sums_over_a_shared_input():
    gammas = np.array([0.3, 0.9])

    def total(values, rewards):
        return jax.vmap(lambda gamma: values(rewards, gamma))(gammas).sum()

    ours = jax.grad(total, 1)(lambda r, g: jm.values(jm.MDP(P, r), g, POLICY), R)
    assert_close(ours, jax.grad(total, 1)(lambda r, g: plain_values(P, r, g, POLICY), R))


@pytest.mark.parametrize("num_states", [4, 150])
@pytest.mark.thorough
def test_stacked_models_solve_together(num_states, either_float):
    problems = [oracle.random_mdp(seed, num_states, 2)[:2] for seed in range(3)]
    stack = jax.tree.map(lambda *leaves: jnp.stack(leaves), *(jm.MDP(*p) for p in problems))
    gammas = np.array([0.5, 0.984375, 2])
    solution = jax.vmap(jm.solve)(stack, gammas)
    for i in range(2):
        assert_close(
            solution.values[i], oracle.optimal_values(*problems[i], gammas[i]), either_float
        )
    assert solution.converged.tolist() == [True, True, False]
    assert np.isnan(solution.values[2]).all()
    assert (solution.actions[2] == -1).all()
    with pytest.raises(ValueError, match="vmap"):
        jm.solve(stack, 0.5)


def test_a_whole_model_has_a_gradient():
    gradient = jax.grad(jm.expected_return)(jm.MDP(P, R), 0.8, POLICY)
    assert_close(gradient.rewards, oracle.successor(P, 0.8, POLICY).mean(axis=0)[:, None] * POLICY)


def test_float32_policy_gradients_and_advantages_near_one(float32):
    transitions, rewards, policy = oracle.random_mdp(3, 40, 3)
    mdp, gamma = jm.MDP(transitions, rewards), 0.9999
    visits, values = (
        oracle.successor(transitions, gamma, policy),
        oracle.values(transitions, rewards, gamma, policy),
    )
    table = rewards + gamma * transitions @ values
    assert_close(jm.advantages(mdp, gamma, policy), table - values[:, None], 1e-6)
    gradient = jax.grad(lambda p: jm.expected_return(mdp, gamma, p))(jnp.asarray(policy))
    assert_close(gradient, visits.mean(axis=0)[:, None] * table, 2e-6)


def test_new_numbers_of_the_same_shape_compile_nothing(caplog):
    def work(seed, gamma):
        transitions, rewards, policy = oracle.random_mdp(seed, 4, 2)
        mdp = jm.MDP(transitions, rewards)
        return jm.values(mdp, gamma, policy), jm.solve(mdp, gamma), jm.sweep(mdp, [gamma], policy)

    work(0, 0.5)
    with jax.log_compiles():
        work(1, 0.999)
        assert "Compiling" not in caplog.text
        jax.jit(lambda x: x + 1)(1)
        assert "Compiling" in caplog.text


def test_it_runs_with_jit_disabled():
    with jax.disable_jit():
        assert_close(jm.values(jm.MDP(P, R), 0.8, POLICY), oracle.values(P, R, 0.8, POLICY))


def test_a_policy_that_takes_a_masked_action_has_no_gradient():
    mdp = jm.MDP(P, R, action_mask=np.arange(8).reshape(4, 2) > 0)
    gradient = jax.jit(jax.grad(jm.expected_return, 2))(mdp, 0.9, POLICY)
    assert np.isnan(gradient[1:]).all()
