import itertools
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmdp as jm
from tests import oracle
from tests.oracle import assert_close

S, A = 5, 3
"""Most models here have this shape, so that they share one compilation."""
TINY = Fraction(1, 10**60)


def tangled(seed):
    """Mostly deterministic, with few distinct rewards: periodic, multichain and full of ties."""
    random = np.random.default_rng(seed)
    targets = random.integers(S, size=(2, S, A))
    targets = np.where(random.random((S, A)) < 0.5, np.maximum(targets, np.c_[:S]), targets)
    share = random.choice([1, 1, 1, 0.5, 0.25], size=(S, A, 1))
    transitions = share * np.eye(S)[targets[0]] + (1 - share) * np.eye(S)[targets[1]]
    rewards, legal = random.integers(-1, 2, (S, A)).astype(float), random.random((S, A)) < 0.6
    legal[np.arange(S), random.integers(A, size=S)] = True
    terminal = [0] * (seed % 3 == 0)
    transitions[terminal], rewards[terminal] = np.eye(S)[0], 0
    return transitions, rewards, legal, terminal


def gain_and_bias(values_at):
    """From exact values at two γ next to 1, where V = gain / (1 − γ) + bias + O(1 − γ)."""
    near, nearer = values_at(1 - TINY), values_at(1 - TINY / 2)
    return ((nearer - near) * TINY).astype(float), (2 * near - nearer).astype(float)


def exact_long_run(transitions, rewards, policy):
    transitions, policy = map(oracle.exact_distributions, (transitions, policy))
    return gain_and_bias(
        lambda gamma: oracle.exact_values(transitions, oracle.fractions(rewards), gamma, policy)
    )


def exact_optimum(transitions, rewards, legal):
    exact = oracle.exact_distributions(transitions), oracle.fractions(rewards)
    return gain_and_bias(lambda gamma: oracle.exact_optimal_values(*exact, gamma, legal))


def assert_long_run(result, expected, tolerance):
    assert_close([result.gain, result.bias, np.ones(S)], [*expected, np.ones(S)], tolerance)


def padded(moves):
    """A model from {(state, action): (reward, {next state: probability})}. The rest just rests."""
    transitions, rewards = np.tile(np.eye(S)[:, None], (1, A, 1)), np.full((S, A), -np.inf)
    rewards[:, 0] = 0
    for pair, (reward, successors) in moves.items():
        rewards[pair], transitions[pair] = reward, [successors.get(s, 0) for s in range(S)]
    return jm.MDP(transitions, rewards)


def test_a_policy_matches_fractions(either_float):
    for seed in range(30):
        transitions, rewards, legal, terminal = tangled(seed)
        random = np.random.default_rng(seed)
        scores = legal * random.random((S, A))
        policy = scores * (scores >= scores.max(axis=1, keepdims=True) * 0.8)
        policy /= policy.sum(axis=1, keepdims=True)
        initial = random.dirichlet(np.ones(S))
        mdp = jm.MDP(transitions, rewards, action_mask=legal, terminal=terminal, initial=initial)
        result = jm.average_reward(mdp, policy)
        assert_long_run(result, exact_long_run(transitions, rewards, policy), either_float)
        # The lazy chain has the same long run, and its powers converge.
        lazy = (np.eye(S) + oracle.chain(transitions, rewards, policy)[0]) / 2
        expected = initial @ np.linalg.matrix_power(lazy, 2**16)
        assert_close(result.distribution, expected, either_float)


def test_scaled_values_tend_to_the_gain():
    transitions, rewards, policy = oracle.random_mdp(0)
    mdp = jm.MDP(transitions, rewards)
    gain, bias, _ = jm.average_reward(mdp, policy)
    for complement in 2.0**-7, 2.0**-12, 2.0**-17:
        scaled = complement * jm.values(mdp, 1 - complement, policy)
        assert_close((scaled - gain) / complement, bias, 3 * complement)


def test_the_optimum_matches_brute_force(either_float):
    multichain = 0
    for seed in range(30):
        transitions, rewards, legal, terminal = tangled(seed)
        # Tenths are rounded, so that ties hold only nearly.
        mdp = jm.MDP(transitions, rewards / 10 + 0.3, action_mask=legal)
        if terminal:
            mdp = jm.MDP(transitions, rewards / 10, action_mask=legal, terminal=terminal)
        solution = jm.solve_average(mdp)
        gain, bias = exact_optimum(transitions, rewards, legal)
        assert_long_run(solution, (gain / 10 + 0.3 * (not terminal), bias / 10), either_float)
        assert solution.converged
        assert legal[np.arange(S), solution.actions].all()
        np.testing.assert_array_equal(solution.policy, np.eye(A)[solution.actions])
        multichain += np.ptp(gain) > 0
    assert multichain >= 5


def hidden_bias():
    """Gain and bias equations hold for both actions of state 0. Discounting prefers to stay."""
    return padded({(0, 0): (0, {0: 1}), (0, 1): (-1e6, {1: 1}), (1, 0): (1e6 + 1, {2: 1})})


def test_the_bias_is_optimal_where_the_gain_leaves_a_choice(either_float):
    solution = jm.solve_average(hidden_bias())
    assert (solution.actions[0], solution.bias[0]) == (1, 1)
    # Here only the third term sees that a free loop beats a costly exit.
    loop = {(0, 0): (1e6, {1: 1}), (1, 0): (-1e6 - 1, {2: 1}), (0, 1): (0, {0: 1})}
    solution = jm.solve_average(padded(loop))
    assert (solution.actions[0], solution.bias[0]) == (1, 0)


def test_gains_that_differ_by_rounding_tie(either_float):
    cycle = {(1, 0): (0.1, {2: 1}), (2, 0): (0.7, {1: 1}), (3, 0): (0.4, {3: 1})}
    for better in 0, 1:
        doors = {(0, 0): (5 * (better == 0), {1: 1}), (0, 1): (5 * (better == 1), {3: 1})}
        assert jm.solve_average(padded(cycle | doors)).actions[0] == better


def way_out(chance):
    gamble = {(0, 1): (0, {1: 1}), (1, 0): (0, {0: 1 - chance, 2: chance})}
    return padded({(0, 0): (1, {0: 1}), (2, 0): (2, {2: 1})} | gamble)


@pytest.mark.parametrize("chance", [1e-10, 1e-30])
def test_a_rare_way_to_a_better_class_is_taken(either_float, chance):
    solution = jm.solve_average(way_out(chance))
    assert_close(solution.gain[:3], [2, 2, 2], either_float)
    assert_close(solution.bias[0], -4 / chance, either_float)


def test_max_steps_returns_the_last_policy():
    solution = jm.solve_average(hidden_bias(), max_steps=0)
    assert not solution.converged
    assert (solution.actions[0], solution.bias[0], solution.steps) == (0, 0, 0)


def walk(num_states, storage):
    """Action 0 drifts down and action 1 drifts up. The reward is the state."""

    def step(_, state, action, outcome):
        is_up = outcome == action
        return jnp.clip(state + 2 * outcome - 1, 0, num_states - 1), 0.1 + 0.8 * is_up, state

    if storage == "function":
        return jm.MDP.from_function(step, num_states, 2, 2, tabulate=False)
    next_states, probabilities, _ = np.broadcast_arrays(*step(None, *np.ogrid[:num_states, :2, :2]))
    rewards = np.arange(num_states)
    if storage == "sparse":
        return jm.MDP(jm.Sparse(next_states, probabilities), rewards)
    return jm.MDP((probabilities[..., None] * np.eye(num_states)[next_states]).sum(axis=2), rewards)


@pytest.mark.parametrize(("storage", "num_states"), [("dense", 60), ("function", 1100)])
@pytest.mark.thorough
def test_a_walk_that_almost_never_sees_its_last_state(float32, storage, num_states):
    result = jm.average_reward(walk(num_states, storage), np.zeros(num_states, int))
    stationary = 8 / 9 * 9.0 ** -np.arange(num_states)
    assert_close(result.distribution, stationary, 1e-6)
    assert_close(result.gain, np.full(num_states, 1 / 8), 1e-6)
    # Far from the top, 0.1 h(s + 1) + 0.9 h(s − 1) − h(s) = 1/8 − s has a quadratic solution.
    states = np.arange(30)
    bias = states * (states + 1) / 1.6
    assert_close(result.bias[:30], bias - stationary[:30] @ bias, 1e-6)


@pytest.mark.thorough
def test_a_sparse_walk_is_driven_to_its_top():
    solution = jm.solve_average(walk(1100, "sparse"))
    assert (solution.actions == 1).all()
    assert_close(solution.gain, np.full(1100, 1099 - 1 / 8))


def test_derivatives_match_exact_differences(either_float):
    """Two classes, one periodic, and transient states that can end in either."""
    support = np.array(
        [[1, 1, 1, 0, 1], [1, 1, 0, 1, 1], [0, 0, 0, 1, 0], [0, 0, 1, 0, 0], np.eye(S)[4]]
    )
    random = np.random.default_rng(0)
    inputs = random.random((S, A, S)) * support[:, None], *random.random((2, S, A))
    directions = [random.normal(size=x.shape) * (x > 0) for x in inputs]
    weights = random.normal(size=(2, S))

    def normalized(transitions, rewards, policy):
        return (
            jnp.where(support[:, None], transitions / transitions.sum(-1)[..., None], 0),
            rewards,
            policy / policy.sum(-1)[:, None],
        )

    def score(*inputs):
        transitions, rewards, policy = normalized(*inputs)
        gain, bias, _ = jm.average_reward(jm.MDP(transitions, rewards), policy)
        return weights[0] @ gain + weights[1] @ bias

    gradients = jax.jit(jax.grad(score, (0, 1, 2)))(*inputs)
    for k, (gradient, direction) in enumerate(zip(gradients, directions, strict=True)):
        up, down = (
            np.array(exact_long_run(*inputs[:k], inputs[k] + step * direction, *inputs[k + 1 :]))
            for step in (1e-6, -1e-6)
        )
        expected = (weights * (up - down)).sum() / 2e-6
        assert_close(np.vdot(gradient, direction), expected, 100 * either_float)


def test_a_bad_member_spoils_only_itself_and_the_gradient_is_the_distribution():
    transitions, rewards, _ = oracle.random_mdp(1)

    def best_gain(rewards, transitions):
        solution = jm.solve_average(jm.MDP(transitions, rewards))
        return solution.gain[0], solution

    batched = jax.jit(jax.vmap(jax.grad(best_gain, has_aux=True), (None, 0)))
    gradient, solution = batched(rewards, np.stack([transitions, 2 * transitions]))
    assert_close(gradient[0], solution.distribution[0][:, None] * solution.policy[0])
    every_policy = np.eye(A)[list(itertools.product(range(A), repeat=S))]
    scaled = [1e-7 * oracle.values(transitions, rewards, 1 - 1e-7, p) for p in every_policy]
    assert_close(solution.gain[0], np.max(scaled, axis=0), 1e-5)
    assert np.isnan([*gradient[1].ravel(), *solution.gain[1], *solution.bias[1]]).all()
    assert solution.converged.tolist() == [True, False]
    assert (solution.actions[1] == -1).all()


def test_bad_arguments_are_refused():
    with pytest.raises(TypeError, match="needs an MDP"):
        jm.solve_average(jm.MRP([[1]], [1]))
    with pytest.raises(ValueError, match="max_steps"):
        jm.solve_average(hidden_bias(), max_steps=-1)
    with pytest.raises(ValueError, match="mask"):
        jm.average_reward(hidden_bias(), np.full(S, 2))


def test_joining_two_classes_has_no_derivative():
    mdp = jm.MDP(np.eye(2)[[[0, 1], [1, 1]]], [[1, 1], [2, 3]])
    slopes = jax.grad(lambda policy: jm.average_reward(mdp, policy).gain.sum())(np.eye(2)[[0, 0]])
    assert np.isnan(slopes).tolist() == [[False, True], [False, False]]
    assert slopes[1, 1] - slopes[1, 0] == pytest.approx(1)


def test_a_slow_safe_way_beats_a_small_risk(float32):
    gamble, wait = [0, 0.999, 0.001], [1 - 1e-6, 1e-6, 0]
    mdp = jm.MDP([[gamble, wait], [[0, 1, 0]] * 2, [[0, 0, 1]] * 2], [0, 1, 0])
    assert jm.solve_average(mdp).actions[0] == 1
