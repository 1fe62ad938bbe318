"""Seeded random models of every awkward kind, against exact fractions, entry by entry."""

import jax
import numpy as np
import pytest

import jaxmdp as jm
from tests import forms, oracle
from tests.oracle import assert_close, assert_entrywise

pytestmark = pytest.mark.usefixtures("optimized")

GAMMAS = [0.0, 0.3, 0.9, 0.99, 0.9999, 1 - 1e-6, 1 - 1e-9]
SEEDS = 84


def awkward_model(seed, num_states, num_actions):
    """It has ties, masks, ends and unreachable states by turns. Two in three mix many scales."""
    random, shape = np.random.default_rng(seed), (num_states, num_actions)
    transitions, rewards, policy = oracle.random_mdp(seed, *shape, branching=1 + seed // 3 % 3)
    scales = 10.0 ** random.integers(-12, 13, shape if seed % 3 else ())
    rewards = (rewards - 0.5 * (seed % 2)) * scales * (random.random(shape) < 0.8)
    if seed % 3 == 2:
        transitions *= 10.0 ** -random.integers(0, 9, transitions.shape)
        transitions /= transitions.sum(axis=2, keepdims=True)
    if seed % 5 == 0:
        transitions[:, -1], rewards[:, -1] = transitions[:, 0], rewards[:, 0]
    terminal = random.random(num_states) < 0.15
    legal = (random.random(shape) < 0.8) | (np.arange(num_actions) == 0)
    transitions[terminal], rewards[terminal] = np.eye(num_states)[terminal, None], 0
    policy = policy * legal / (policy * legal).sum(axis=1, keepdims=True)
    return transitions, rewards, policy, {"terminal": terminal, "action_mask": legal}


def problems(form, shape):
    for seed in range(SEEDS):
        transitions, rewards, policy, options = awkward_model(seed, *shape)
        gamma = GAMMAS[seed % len(GAMMAS)]
        exact = (
            oracle.exact_distributions(transitions),
            oracle.fractions(rewards),
            oracle.fractions(gamma).item(),
        )
        yield form(transitions, rewards, **options), gamma, policy, exact, options["action_mask"]


def gross(exact, policy):
    """The value of |r|, which is the scale of each state's error."""
    return oracle.exact_values(exact[0], abs(exact[1]), exact[2], policy)


def assert_certified(result, exact, scale, accuracy):
    error = np.abs(oracle.fractions(np.asarray(result.values)) - exact).max()
    assert result.converged
    assert error <= float(result.error_bound)
    assert error <= accuracy * np.abs(exact).max()
    assert_entrywise(result.values, exact, scale)


CASES = [
    (jm.MDP, (4, 3)),
    pytest.param(jm.MDP, (1, 1), marks=pytest.mark.thorough),
    pytest.param(forms.as_sparse, (3, 2), marks=pytest.mark.thorough),
    pytest.param(forms.as_function, (3, 2), marks=pytest.mark.thorough),
]


@pytest.mark.parametrize(("form", "shape"), CASES)
def test_evaluation(form, shape, either_float):
    for mdp, gamma, policy, exact, _ in problems(form, shape):
        weights = oracle.exact_distributions(policy)
        values, scale = oracle.exact_values(*exact, weights), gross(exact, weights)
        assert_certified(jm.evaluate(mdp, gamma, policy), values, scale, 10 * either_float)
        assert_close(jm.values(mdp, gamma, policy), values, 10 * either_float)
        assert_entrywise(jm.values(mdp, gamma, policy), values, scale)


def test_action_values_occupancy_and_the_policy_gradient(either_float):
    gradient = jax.jit(jax.grad(jm.expected_return, 2), static_argnums=1)
    for mdp, gamma, policy, exact, legal in problems(jm.MDP, (4, 3)):
        (transitions, rewards, discount), weights = exact, oracle.exact_distributions(policy)
        table = rewards + discount * transitions @ oracle.exact_values(*exact, weights)
        terms = abs(rewards) + discount * transitions @ gross(exact, weights)
        assert_entrywise(
            jm.action_values(mdp, gamma, policy), np.where(legal, table, -np.inf), terms
        )
        matrix = np.eye(4, dtype=object) - discount * oracle.chain(transitions, rewards, weights)[0]
        visits = oracle.exact_solve(matrix.T, oracle.fractions(np.asarray(mdp.initial)))
        assert_entrywise(jm.state_occupancy(mdp, gamma, policy, normalize=False), visits)
        if gamma == 0.9999:
            played = (legal & ~np.asarray(mdp.terminal)[:, None]) * visits[:, None]
            assert_entrywise(gradient(mdp, gamma, policy), played * table, played * terms)


@pytest.mark.parametrize("method", ["direct", "iterative", "krylov"])
@pytest.mark.thorough
def test_every_method_bounds_its_error(method, either_float):
    for mdp, gamma, policy, exact, _ in problems(jm.MDP, (4, 3)):
        if method != "iterative" or gamma <= 0.9999:
            weights, result = (
                oracle.exact_distributions(policy),
                jm.evaluate(mdp, gamma, policy, method=method),
            )
            values = oracle.exact_values(*exact, weights)
            assert_certified(result, values, gross(exact, weights), 10 * either_float)


@pytest.mark.parametrize(("form", "shape"), CASES)
def test_control(form, shape, either_float):
    for mdp, gamma, _, exact, legal in problems(form, shape):
        best, solution = oracle.exact_optimal_values(*exact, legal), jm.solve(mdp, gamma)
        table = np.where(legal, exact[1] + exact[2] * exact[0] @ best, -np.inf)
        one_hot = np.eye(shape[1], dtype=object)
        scale = gross(exact, one_hot[table.argmax(axis=1)])
        assert_certified(solution, best, scale, 10 * either_float)
        earned = oracle.exact_values(*exact, one_hot[np.asarray(solution.actions)])
        assert_close(earned, best, 10 * either_float)
        assert_entrywise(earned.astype(float), best, scale)
        terms = abs(exact[1]) + exact[2] * exact[0] @ scale
        assert_entrywise(solution.action_values, table, terms)
        tied, optimal = table == best[:, None], np.asarray(solution.optimal_actions)
        assert (optimal >= tied).all()
        assert (optimal <= (best[:, None] - table <= 1e-5 * (terms + scale[:, None]))).all()
