"""Seeded random models of every awkward kind, against exact fractions."""

import numpy as np
import pytest

import jaxmdp as jm
from tests import forms, oracle
from tests.oracle import assert_close

GAMMAS = [0.0, 0.3, 0.9, 0.99, 0.9999, 1 - 1e-6, 1 - 1e-9]
SEEDS = 70


def awkward_model(seed, num_states, num_actions):
    """It has ties, masks, ends, unreachable states and rewards of any scale, by turns."""
    random, shape = np.random.default_rng(seed), (num_states, num_actions)
    transitions, rewards, policy = oracle.random_mdp(seed, *shape, branching=1 + seed % 3)
    rewards = (rewards - 0.5 * (seed % 2)) * 10.0 ** random.integers(-12, 13)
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


def assert_certified(result, exact, accuracy):
    error = np.abs(oracle.fractions(np.asarray(result.values)) - exact).max()
    assert result.converged
    assert error <= float(result.error_bound)
    assert error <= accuracy * np.abs(exact).max()


CASES = [(jm.MDP, (1, 1)), (jm.MDP, (4, 3)), (forms.as_sparse, (3, 2)), (forms.as_function, (3, 2))]


@pytest.mark.parametrize(("form", "shape"), CASES)
def test_evaluation(form, shape, either_float):
    for mdp, gamma, policy, exact, _ in problems(form, shape):
        values = oracle.exact_values(*exact, oracle.exact_distributions(policy))
        assert_certified(jm.evaluate(mdp, gamma, policy), values, 10 * either_float)
        assert_close(jm.values(mdp, gamma, policy), values, 10 * either_float)


@pytest.mark.parametrize("method", ["direct", "iterative", "krylov"])
def test_every_method_bounds_its_error(method, either_float):
    for mdp, gamma, policy, exact, _ in problems(jm.MDP, (4, 3)):
        if method != "iterative" or gamma <= 0.9999:
            values = oracle.exact_values(*exact, oracle.exact_distributions(policy))
            assert_certified(
                jm.evaluate(mdp, gamma, policy, method=method), values, 10 * either_float
            )


@pytest.mark.parametrize(("form", "shape"), CASES)
def test_control(form, shape, either_float):
    for mdp, gamma, _, exact, legal in problems(form, shape):
        best, solution = oracle.exact_optimal_values(*exact, legal), jm.solve(mdp, gamma)
        assert_certified(solution, best, 10 * either_float)
        chosen = np.eye(shape[1], dtype=object)[np.asarray(solution.actions)]
        assert_close(oracle.exact_values(*exact, chosen), best, 10 * either_float)
        tied = legal & (exact[1] + exact[2] * exact[0] @ best == best[:, None])
        assert (np.asarray(solution.optimal_actions) >= tied).all()
