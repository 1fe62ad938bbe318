"""γ = 1: the total reward where it is finite, and elsewhere an error that names a state."""

import itertools

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse

import jaxmdp as jm
from tests import oracle
from tests.forms import hard_chain, line
from tests.oracle import assert_close

METHODS = ["auto", "value_iteration", "policy_iteration"]


def leak(reward, chance, **options):
    return jm.MRP([[1 - chance, chance], [0, 1]], [reward, 0], **options)


def loop_or_end(looping, ending, **options):
    return jm.MDP([np.eye(2), [[0, 1]] * 2], [[looping, ending], [0, 0]], **options)


@pytest.mark.parametrize("method", ["auto", "direct", "iterative", "krylov"])
def test_leaks_fast_and_slow_marked_or_not(method, either_float):
    for terminal in (None, [1]):
        for reward, chance in [(-1, 0.5), (-0.005, 1e-4)]:
            result = jm.evaluate(leak(reward, chance, terminal=terminal), 1, method=method)
            assert result.converged
            assert_close(result.values, [reward / chance, 0], either_float)


@pytest.mark.parametrize("size", [3, 40])
def test_a_tiny_exit_probability(size, either_float):
    transitions = np.zeros((size + 1, size + 1))
    transitions[:size, :size], transitions[:size, size] = (
        (1 - 1e-11) * hard_chain("cycle", size),
        1e-11,
    )
    model = jm.MRP(transitions, np.arange(size + 1) < size, terminal=[size])
    assert_close(jm.values(model, 1)[:size], np.full(size, 1e11), either_float)
    assert_close(
        jm.state_occupancy(model, 1, normalize=False)[:size],
        np.full(size, 1e11 / size),
        either_float,
    )


@pytest.mark.parametrize("method", METHODS)
def test_the_policy_earns_its_values_and_never_loops_on_a_tie(method):
    for looping, ending, best, action in [(-1, -3, -3, 1), (0, 1, 1, 1), (0, -1, 0, 0)]:
        mdp = loop_or_end(looping, ending)
        solution = jm.solve(mdp, 1, method=method)
        assert solution.converged
        assert solution.actions[0] == action
        assert_close(solution.values, [best, 0])
        assert_close(jm.values(mdp, 1, solution.policy), [best, 0])


def test_errors_name_a_state_that_never_ends():
    endless = jm.MRP([[0, 1, 0], [0, 0, 1], [0, 1, 0]], [0, 0, 1], state_labels="abc")
    for call in (
        jm.values,
        jm.evaluate,
        lambda *a: jm.monte_carlo(jax.random.key(0), *a, episodes=2),
    ):
        with pytest.raises(jm.ConvergenceError, match="state 'c' never ends"):
            call(endless, 1)
    with pytest.raises(jm.ConvergenceError, match=r"state 'b' never ends.*visits"):
        jm.state_occupancy(endless, 1, normalize=False)
    with pytest.raises(ValueError, match="normalize=False"):
        jm.state_occupancy(leak(1, 0.5), 1)
    with pytest.raises(jm.ConvergenceError, match="state 0 never ends"):
        jm.solve(loop_or_end(1, 5), 1)
    with pytest.raises(jm.ConvergenceError, match="state 0 never ends"):
        jm.solve(loop_or_end(-1, 5, action_mask=[[True, False], [True, True]], terminal=[1]), 1)


def test_capped_backups_come_back_unconverged():
    result = jm.evaluate(jm.examples.mars_rover(), 1, method="iterative", max_steps=200)
    assert (result.steps, result.converged, result.error_bound) == (200, False, np.inf)
    assert result.values[3] == pytest.approx(306.43, abs=0.005)


def test_a_reward_free_loop_has_values_but_endless_visits():
    transitions = [[0, 1, 0, 0], [0, 0, 1, 0], [0, 1, 0, 0], [0, 0, 0, 1]]
    model = jm.MRP(transitions, [5, 0, 0, 0])
    assert_close(jm.values(model, 1), [5, 0, 0, 0])
    with pytest.raises(jm.ConvergenceError, match="visits"):
        jm.successor_matrix(model, 1)
    assert not jm.state_occupancy(model.replace(initial=3), 1, normalize=False).any()


def test_derivatives_at_one():
    # V = r / (1 − γ/2), and a transient state counts its visits even when it pays nothing.
    assert jax.grad(lambda g: jm.values(leak(-1, 0.5), g)[0])(1.0) == pytest.approx(-2)
    assert jax.grad(lambda r: jm.values(leak(r, 0.5), 1)[0])(0.0) == pytest.approx(2)
    assert jax.grad(lambda r: jm.solve(loop_or_end(-1, r), 1).values[0])(-3.0) == pytest.approx(1)


@pytest.mark.parametrize(("length", "sparse"), [(5, False), (150, False), (1500, True)])
@pytest.mark.thorough
def test_a_sweep_may_include_one(length, sparse):
    gammas = np.linspace(0.99, 1, 48)
    assert_close(jm.sweep(line(length, sparse=sparse), gammas)[:, 0], gammas ** (length - 1))


def test_only_the_endless_member_of_a_batch_fails():
    swept = jax.vmap(jm.values, (None, 0))(jm.MRP([[1]], [1]), jnp.array([0.5, 1]))
    np.testing.assert_array_equal(swept, [[2], [np.nan]])


def test_a_long_random_walk_takes_its_known_time():
    size = 1201
    transitions = scipy.sparse.diags_array([0.5, 0.5], offsets=[-1, 1], shape=(size, size))
    states = np.arange(size)
    model = jm.MRP(transitions, (states > 0) & (states < size - 1), terminal=[0, size - 1])
    assert_close(jm.values(model, 1), states * (size - 1 - states))


def test_random_episodic_problems_against_every_policy():
    for seed in range(60):
        random = np.random.default_rng(seed)
        transitions = (
            np.eye(4)[random.integers(4, size=(4, 2))] + np.eye(4)[random.integers(4, size=(4, 2))]
        ) / 2
        rewards = -random.integers(3, size=(4, 2)).astype(float)
        transitions[3], rewards[3], transitions[2, 1], rewards[2, 1] = (
            np.eye(4)[3],
            0,
            np.eye(4)[3],
            4,
        )
        nearly = []
        for actions in itertools.product(range(2), repeat=4):
            matrix = np.eye(4) - (1 - 1e-9) * transitions[range(4), actions]
            nearly.append(np.linalg.solve(matrix, rewards[range(4), actions]))
        best, mdp = np.max(nearly, axis=0), jm.MDP(transitions, rewards)
        best, solution = np.where(best < -1e6, -np.inf, best), jm.solve(mdp, 1)
        assert_close(solution.values, best, 1e-6)
        assert_close(jm.values(mdp, 1, solution.actions), best, 1e-6)


def test_soft_control_of_an_episode():
    # exp(V) = exp(−2) exp(V) + exp(1).
    solution = jm.solve(loop_or_end(-2, 1, terminal=[1]), 1, temperature=1)
    assert_close(solution.values, [1 - np.log(1 - np.exp(-2)), 0])
    with pytest.raises(jm.ConvergenceError):
        jm.solve(loop_or_end(0.5, 1, terminal=[1]), 1, temperature=1)


def test_leaving_a_free_loop_has_no_derivative():
    """State 0 rests. Any chance of its other action, however small, would earn it 2 in the end."""
    mdp = jm.MDP(
        np.eye(3)[[[0, 1], [2, 2], [2, 2]]], [[0, 0], [2, 3], [0, 0]], initial=[0.5, 0.5, 0]
    )
    policy, gammas = np.eye(2)[[0, 0, 0]], np.array([0.5, 1])
    slopes = jax.vmap(jax.grad(jm.expected_return, 2), (None, 0, None))(mdp, gammas, policy)
    expected = [[[0, 1], [1, 1.5], [0, 0]], [[0, np.nan], [1, 1.5], [0, 0]]]
    np.testing.assert_allclose(slopes, expected, atol=1e-12)


def uphill_walk(num_states):
    """It steps towards its exit a fifth of the time, and is paid 1 when it gets there at last."""
    matrix = 0.2 * np.eye(num_states, k=1) + 0.8 * np.eye(num_states, k=-1)
    matrix[0, 0] = 0.8
    return matrix, matrix[:, -1]


def test_a_chain_that_outlives_float64_still_gets_its_value():
    model = jm.MRP(*uphill_walk(40), terminal=[39], initial=0)
    assert_close(jm.values(model, 1)[:-1], np.ones(39))
    assert jm.state_occupancy(model, 1, normalize=False)[-2] == pytest.approx(5)


def test_such_a_chain_whose_pivots_underflow_is_an_error():
    matrix, rewards = uphill_walk(1030)
    with pytest.raises(jm.ConvergenceError, match="too slowly"):
        jm.values(jm.MRP(scipy.sparse.csr_array(matrix), rewards, terminal=[1029]), 1)


def loop_of_two(rewards):
    """Action 0 goes to the other of two states, and action 1 ends."""
    return jm.MDP(np.eye(3)[[[1, 2], [0, 2], [2, 2]]], [*rewards, [0, 0]], terminal=[2])


def test_a_loop_that_only_seems_to_tie_is_an_error():
    cancelling, outweighed = [[1, 0], [-1, -1]], [[1e-3, 1e12], [0, 1e12]]
    for rewards in (cancelling, outweighed):
        with pytest.raises(jm.ConvergenceError, match="never ends"):
            jm.solve(loop_of_two(rewards), 1)
    assert_close(jm.solve(loop_of_two([[1, 3], [-1, 2]]), 1).values, [3, 2, 0])


def test_a_tied_loop_that_is_worse_than_ending_is_no_error(either_float):
    """Going round for ever is worth ±½ in the limit of γ."""
    assert_close(jm.solve(loop_of_two([[1, 0.75], [-1, -0.25]]), 1).values, [0.75, -0.25, 0], 1e-7)


@pytest.mark.thorough
def test_potential_shaping_only_shifts_the_values(either_float):
    lake = jm.from_gymnasium(gymnasium.make("FrozenLake-v1"))
    transitions, best = (
        oracle.dense(lake).astype(float),
        np.asarray(jm.solve(lake, 1).values, float),
    )
    transitions /= transitions.sum(axis=2, keepdims=True)
    assert best[0] == pytest.approx(14 / 17)
    for seed in range(20):
        potential = np.random.default_rng(seed).uniform(-1, 0.8, 16) * ~np.asarray(lake.terminal)
        shaped = np.asarray(lake.rewards, float) + transitions @ potential - potential[:, None]
        solution = jm.solve(jm.MDP(transitions, shaped, terminal=lake.terminal), 1)
        assert_close(solution.values, best - potential, 3e-6)


@pytest.mark.parametrize(("rungs", "quitters"), [(40, 40), (40, 1), (120, 120), (120, 1)])
@pytest.mark.thorough
def test_a_better_policy_is_found_however_long_it_lives(rungs, quitters, either_float):
    """Quitting pays 1. Climbing is 7 to 3 against, and pays 2 at the top, which it must reach."""
    states = np.arange(rungs + 2)
    eye, rewards = np.eye(rungs + 2), np.zeros((rungs + 2, 2))
    climb = 0.3 * eye[np.minimum(states + 1, rungs + 1)] + 0.7 * eye[np.maximum(states - 1, 0)]
    transitions = np.stack([eye[np.full(rungs + 2, -1)], climb], axis=1)
    rewards[:quitters, 0], rewards[quitters:rungs, 0], rewards[rungs] = 1, -np.inf, [2, -np.inf]
    solution = jm.solve(jm.MDP(transitions, rewards, terminal=[rungs + 1]), 1)
    assert_close(solution.values, 2.0 * (states <= rungs), either_float)


@pytest.mark.thorough
def test_a_deep_well_is_evaluated_and_solved(either_float):
    """Either side of state 100 takes 2⁹⁹ tries to cross, and the two sides are alike."""
    matrix, states = np.zeros((201, 201)), np.arange(1, 100)
    matrix[states, states - 1] = matrix[200 - states, 201 - states] = matrix[1:200, 100] = 0.5
    matrix[100, 99:102] = 0.7, 0, 0.3
    chain = jm.MRP(matrix, matrix[:, 0], terminal=[0, 200])
    twice = jm.MDP(np.stack([matrix] * 2, axis=1), matrix[:, 0], terminal=[0, 200])
    for result in (jm.evaluate(chain, 1), jm.solve(twice, 1)):
        assert abs(float(result.values[100]) - 0.7) <= min(result.error_bound, either_float)


@pytest.mark.parametrize("rewards", [[0, -np.inf, 1], [-0.5, -0.5, 0]])
@pytest.mark.thorough
def test_a_loop_that_earns_entropy_has_no_soft_value(rewards, either_float):
    mdp = jm.MDP(np.eye(2)[[[0, 0, 1], [1, 1, 1]]], [rewards, [0, 0, 0]], terminal=[1])
    with pytest.raises(jm.ConvergenceError, match="At gamma = 1"):
        jm.solve(mdp, 1, temperature=1.0)


@pytest.mark.parametrize("leak", [1e-11, 1e-12, 1e-14])
@pytest.mark.parametrize("ends", [True, False], ids=["exit", "discount"])
def test_a_gain_hidden_by_very_long_episodes_is_found(leak, ends, either_float):
    """State 3 can stay for 5 a step. The other states cost more on average, but not at once."""
    moves = np.zeros((6, 2, 6))
    moves[0, 0, [1, 3]], moves[0, 1, [1, 2]] = [0.2, 0.8], [0.75, 0.25]
    moves[2, 1, [1, 2]], moves[4, 0, [2, 3]] = [0.25, 0.75], [0.8, 0.2]
    moves[[1, 1, 2, 3, 3, 4, 5, 5], [0, 1, 0, 0, 1, 1, 0, 1], [2, 0, 4, 4, 3, 1, 5, 5]] = 1
    costs = np.array([[60, 70], [3, 6], [10, 40], [4, 5], [7, 9], [0 if ends else 1e9] * 2])
    if ends:
        moves = (1 - leak) * moves + leak * np.eye(6)[5]
        solution = jm.solve(jm.MDP(moves, -costs, terminal=[5]), 1)
    else:
        solution, leak = jm.solve(jm.MDP(moves, -costs), 1 - leak), 1 - (1 - leak)
    assert solution.actions[3] == 1
    np.testing.assert_allclose(solution.values[:5], -5 / leak, 1e-6)
