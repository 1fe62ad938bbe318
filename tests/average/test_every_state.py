"""The long run, entry by entry, on models whose numbers span many sizes."""

from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmdp as jm
from jaxmdp._src.average.float64_call import call_in_float64
from jaxmdp._src.average.power_iteration import power_iteration
from tests import oracle
from tests.average.test_average import A, S, padded
from tests.forms import as_sparse

TINY = Fraction(1, 2**700)


def wild(seed, rarest=6):
    """Often multichain, with rewards from 1e-10 to 1e10. Float32 holds every number exactly."""
    random = np.random.default_rng(seed)
    targets = random.integers(S, size=(3, S, A))
    targets = np.where(random.random((S, A)) < 0.5, np.maximum(targets, np.c_[:S]), targets)
    chances = 10 ** -random.uniform(0, rarest, (3, S, A)) * (random.random((3, S, A)) < 0.6)
    chances[0] = 1
    transitions = (chances[..., None] * np.eye(S)[targets]).sum(axis=0)
    transitions /= transitions.sum(axis=2, keepdims=True)
    rewards = random.normal(size=(S, A)) * 10.0 ** random.choice([-10, 0, 0, 10], (S, 1))
    return np.float32(transitions).astype(float), np.float32(rewards).astype(float)


def exact_terms(chain, paid):
    """The gain and the bias, from exact values at two γ next to 1."""
    eye = np.eye(S, dtype=object)
    near, nearer = (oracle.exact_solve(eye - (1 - e) * chain, paid) for e in (TINY, TINY / 2))
    return (nearer - near) * TINY, 2 * near - nearer


def exact_with_sizes(transitions, rewards, actions):
    """Gain, bias, P*, and the size of the terms of the first two."""
    chain = oracle.exact_distributions(transitions)[np.arange(S), actions]
    paid = oracle.fractions(rewards)[np.arange(S), actions]
    gain, bias = (term.astype(float) for term in exact_terms(chain, paid))
    columns = np.array([exact_terms(chain, unit) for unit in np.eye(S, dtype=object)], float)
    limit, deviation = np.where(abs(columns) > 1e-100, columns, 0).transpose(1, 2, 0)
    size = abs(paid.astype(float))
    spread = abs(deviation) + limit @ abs(deviation)
    return gain, bias, limit, limit @ size, spread @ (size + limit @ size)


def exact_best_actions(transitions, rewards):
    transitions, rewards = oracle.exact_distributions(transitions), oracle.fractions(rewards)
    actions, one_hot = np.zeros(S, int), np.eye(A, dtype=object)
    while True:
        values = oracle.exact_values(transitions, rewards, 1 - TINY, one_hot[actions])
        table = rewards + (1 - TINY) * (transitions @ values)
        if (table <= values[:, None]).all():
            return actions
        actions = table.argmax(axis=1)


def assert_within(actual, expected, bounds):
    np.testing.assert_array_less(abs(np.asarray(actual, float) - expected), bounds + 1e-100)


def assert_terms(result, transitions, rewards, actions, tolerance):
    gain, bias, limit, gain_size, bias_size = exact_with_sizes(transitions, rewards, actions)
    assert_within(result.gain, gain, tolerance * gain_size)
    assert_within(result.bias, bias, tolerance * bias_size)
    assert_within(result.distribution, limit.mean(axis=0), tolerance * limit.mean(axis=0))


@pytest.mark.thorough
def test_a_batch_of_sparse_models_matches_fractions(either_float):
    models, actions = [wild(seed) for seed in range(12)], np.arange(S) % A
    evaluate = jax.vmap(lambda *arrays: jm.average_reward(as_sparse(*arrays), actions))
    results = jax.jit(evaluate)(*map(np.stack, zip(*models, strict=True)))
    for model, *result in zip(models, *results, strict=True):
        assert_terms(jm.AverageReward(*result), *model, actions, either_float)


def test_the_optimum_matches_fractions(either_float):
    for model in [*map(wild, range(12)), wild(42, 3), wild(53, 20), wild(98, 20), wild(106, 10)]:
        solution = jm.solve_average(jm.MDP(*model))
        gain, _, _, size, _ = exact_with_sizes(*model, exact_best_actions(*model))
        assert_within(solution.gain, gain, either_float * size)
        assert_terms(solution, *model, np.asarray(solution.actions), either_float)


def test_a_huge_penalty_hides_no_improvement(either_float):
    # Discounting prefers to stay, so the improvement falls to the long-run search.
    moves = {(0, 0): (1, {0: 1}), (0, 1): (-1e6, {1: 1}), (1, 0): (2, {0: 1e-9, 1: 1})}
    penalty = {(2, 0): (-1e20, {0: 0.5, 3: 0.5}), (3, 0): (-1e20, {3: 1})}
    solution = jm.solve_average(padded(moves | penalty))
    np.testing.assert_allclose(solution.gain[:4], [1.999, 1.999, -5e19, -1e20], 1e-6)


@pytest.mark.parametrize("chance", [1e-9, 1e-18])
def test_a_choice_inside_a_deep_well_counts(either_float, chance):
    """The detour from state 0 pays 1e-3 a step more, though its payment is late."""
    near = {(0, 0): (1, {0: 1, 2: chance}), (0, 1): (-99, {1: 1, 2: chance})}
    rest = {(1, 0): (101.002, {0: 1, 2: chance}), (2, 0): (0, {2: 1, 0: chance})}
    solution = jm.solve_average(padded(near | rest))
    assert solution.actions[0] == 1
    np.testing.assert_allclose(solution.gain[:3], 0.5005, 1e-5)


@pytest.mark.parametrize(("up", "down", "gain"), [(2e-25, 1e-25, 4 / 3), (1e-25, 2e-25, 1)])
@pytest.mark.parametrize("safe", [{0: 1}, {2: 0.5, 3: 0.5}], ids=["class", "lottery"])
def test_a_rare_gamble_is_taken_if_the_odds_are_good(either_float, up, down, gain, safe):
    gamble = {(0, 1): (0, {1: 1}), (1, 0): (0, {0: 1, 2: up, 3: down})}
    solution = jm.solve_average(padded({(0, 0): (1, safe), (2, 0): (2, {2: 1})} | gamble))
    np.testing.assert_allclose(solution.gain[0], gain, 1e-6)


@pytest.mark.thorough
def test_float32_derivatives_of_a_slow_chain_with_large_rewards(float32):
    def gain(chance):
        chain = jnp.array([[0.5, 0.5 - chance, chance], [0.25, 0.75, 0], [1e-6, 0, 1 - 1e-6]])
        return jm.average_reward(jm.MRP(chain, 1e4 + np.array([0, 0, 1]))).gain[0]

    # The weights are 1, 2 − 4c and 1e6 c.
    expected = 3e6 / (4 - 4e-6) ** 2
    np.testing.assert_allclose(jax.grad(gain)(1e-6), expected, 1e-6)


def test_second_derivatives_run_in_float64_too(float32):
    def cancelling(x):
        return [((x + 1e-5) ** 3 - x**3).sum()]

    hessian = jax.jit(jax.hessian(lambda x: call_in_float64(cancelling, x)[0]))(jnp.ones(2))
    np.testing.assert_allclose(hessian, 6e-5 * np.eye(2), 1e-6)


@pytest.mark.parametrize("differentiate", [jax.jacfwd, jax.jacrev])
@pytest.mark.thorough
def test_a_derivative_is_nan_only_where_the_gain_jumps(differentiate):
    def gain(leaks):
        """State 0 may leak to another class, or to state 2, which leads back. So may 2 to 1."""
        away, back, onward = leaks
        chain = [[1 - away - back, away, back], [0, 1, 0], [1 - onward, onward, 0]]
        return jm.average_reward(jm.MRP(jnp.array(chain), [1, 5, 3])).gain

    slopes = differentiate(gain)(jnp.zeros(3))
    np.testing.assert_allclose(slopes, [[np.nan, 2, 0], [0, 0, 0], [np.nan, 2, 4]], atol=1e-12)


def test_a_dead_end_spoils_only_the_states_that_cannot_avoid_it(float32):
    risky, doomed = {(0, 0): (9, {0: 0.999, 1: 0.001})}, {(1, 0): (0, {2: 0.5, 3: 0.5})}
    mdp = padded(risky | doomed | {(0, 1): (1, {0: 1}), (2, 0): (-np.inf, {3: 1})})
    solution = jm.solve_average(mdp)
    assert solution.gain.tolist() == [1, -np.inf, -np.inf, 0, 0]
    assert solution.bias.tolist() == [0, -np.inf, -np.inf, 0, 0]
    assert jm.average_reward(mdp, np.zeros(S, int)).gain.tolist() == [-np.inf] * 3 + [0, 0]


def test_a_drift_too_slow_for_the_first_survey():
    size, up, down = 400, 1e-12, 9e-12
    moves = up * np.eye(size, k=1) + down * np.eye(size, k=-1)
    chain = jm.MRP(moves + np.diag(1 - moves.sum(axis=1)), np.zeros(size))
    expected = 8 / 9 * 9.0 ** -np.arange(size)
    np.testing.assert_allclose(jm.stationary_distribution(chain), expected, 1e-9, 1e-300)


def test_power_iteration_is_certified_only_where_it_is_right():
    def iterate(chain):
        return power_iteration(jm.MRP(chain, np.zeros(S)).kernel.under(jnp.zeros(S, int)))

    rare = 1e-30
    rows = [[0.5, 0.5, rare, 0, 0], [1, 0, 0, 0, 0], [1, 0, 0, rare, 0], [1, 0, 0, 0, 0], [0.2] * 5]
    wells = [[1, rare, 0, 0, 0], [3 * rare, 1, 0, 0, 0], *[[0.2] * 5] * 3]
    cycle = np.roll(np.eye(S), 1, axis=1)
    masses, are_certified = jax.jit(jax.vmap(iterate))(np.array([rows, wells, cycle]))
    assert are_certified.tolist() == [True, False, False]
    np.testing.assert_allclose(masses[0], np.array([2, 1, 2 * rare, 2 * rare**2, 0]) / 3, 1e-9)


@pytest.mark.thorough
def test_the_rounding_of_shaped_rewards_makes_no_loop_worth_taking(float32):
    lake = jm.examples.gridworld(["S...", ".X.X", "...X", "X..G"], slip=2 / 3, sparse=False)
    transitions, is_open = np.asarray(lake.transitions, float), ~np.asarray(lake.terminal)
    for seed in range(8):
        potential = np.random.default_rng(seed).normal(size=16) * is_open
        shaping = (transitions @ potential - potential[:, None]) * is_open[:, None]
        shaped = jm.MDP(transitions, np.asarray(lake.rewards) + shaping, terminal=~is_open)
        bias = jm.solve_average(shaped).bias + potential
        np.testing.assert_allclose(bias, jm.solve_average(lake).bias, atol=1e-5)


def test_a_large_dense_chain_has_its_distribution_whether_or_not_it_mixes(either_float):
    """Both chains are reversible, so their distributions are known in closed form."""
    weights = np.random.default_rng(0).random((520, 520))
    weights += weights.T
    for link in 1, 1e-9:
        linked = np.where((np.arange(520) < 100)[:, None] == (np.arange(520) < 100), 1, link)
        totals = (linked * weights).sum(axis=1)
        chain = jm.MRP(linked * weights / totals[:, None], np.zeros(520), initial=0)
        np.testing.assert_allclose(jm.stationary_distribution(chain), totals / totals.sum(), 1e-6)
