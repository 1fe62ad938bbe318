import jax
import numpy as np
import pytest
import scipy.sparse
import scipy.sparse.linalg
import scipy.special

import jaxmdp as jm
from jaxmdp._src.linear import superlu
from tests import oracle
from tests.oracle import assert_close


@pytest.mark.parametrize("method", ["auto", "policy_iteration"])
@pytest.mark.parametrize("num_states", [30, 200])
def test_close_actions_are_told_apart_near_one(method, num_states, either_float):
    for seed in range(5):
        transitions, rewards, _ = oracle.random_mdp(seed, num_states, 3)
        best = oracle.optimal_values(transitions, rewards, 0.99999)
        solution = jm.solve(jm.MDP(transitions, rewards), 0.99999, method=method)
        assert_close(solution.values, best, either_float)
        table = rewards + 0.99999 * transitions @ best
        assert_close(solution.action_values, table, either_float)
        np.testing.assert_array_equal(solution.optimal_actions, np.eye(3)[table.argmax(axis=1)])
        np.testing.assert_array_equal(solution.policy, solution.optimal_actions)


def test_ties_are_all_reported(either_float):
    grid = jm.examples.gridworld(["...", "...", "..G"], slip=0.2)
    tied = np.asarray(jm.solve(grid, 0.9).optimal_actions)
    assert tied[[0, 4]].tolist() == [[False, True, True, False]] * 2
    assert tied[[1, 2, 3, 5, 6, 7]].sum(axis=1).tolist() == [1] * 6


@pytest.mark.parametrize("gamma", [0.999, 1])
@pytest.mark.thorough
def test_a_large_slow_grid_satisfies_the_bellman_equation(gamma):
    grid = jm.examples.gridworld(["." * 40] * 39 + ["." * 39 + "G"], slip=0.2, step_reward=-1)
    solution, table = jm.solve(grid, gamma), jax.tree.map(np.asarray, grid.transitions)
    states, actions, rewards = (
        np.arange(1600),
        np.asarray(solution.actions),
        np.asarray(grid.rewards),
    )
    entries = np.repeat(states, 3), table.next_states[states, actions].ravel()
    chain = scipy.sparse.csc_array((table.probabilities[states, actions].ravel(), entries))
    system = (scipy.sparse.eye_array(1600, format="csc") - gamma * chain)[:-1, :-1]
    earned = np.append(scipy.sparse.linalg.spsolve(system, rewards[states, actions][:-1]), 0)
    assert_close(solution.values, earned)
    assert_close(
        (rewards + gamma * (table.probabilities * earned[table.next_states]).sum(-1)).max(1), earned
    )


@pytest.mark.parametrize("method", ["auto", "value_iteration"])
def test_soft_control_with_masks_and_ends(method, either_float):
    transitions, rewards, _ = oracle.random_mdp(0)
    transitions[0], rewards[0], rewards[1, 2] = np.eye(5)[0], 0, -np.inf
    for temperature in (1e-3, 0.5, 100):
        values = np.zeros(5)
        for _ in range(400):
            table = (rewards + 0.9 * transitions @ values) / temperature
            values = temperature * scipy.special.logsumexp(table, axis=1) * (np.arange(5) > 0)
        mdp = jm.MDP(transitions, rewards, terminal=[0])
        solution = jm.solve(mdp, 0.9, temperature=temperature, method=method)
        assert_close(solution.values, values, either_float)
        assert_close(
            solution.log_policy, scipy.special.log_softmax(table, axis=1), 100 * either_float
        )
        assert np.abs(solution.values - values).max() <= solution.error_bound


def test_soft_control_takes_newton_steps():
    assert jm.solve(jm.examples.bus_engine(), 0.9999, temperature=1).steps <= 12
    with pytest.raises(ValueError, match="temperature must be positive"):
        jm.solve(jm.examples.bus_engine(), 0.9, temperature=0)


def test_a_solution_prints_briefly():
    text = repr(jm.solve(jm.examples.bus_engine(), 0.9))
    assert "converged: True" in text
    assert len(text) < 600


def test_a_long_row_of_actions_with_ties_masks_and_a_penalty(either_float):
    transitions, rewards, _ = oracle.random_mdp(0, 12, 40)
    transitions[:, 20:], rewards[:, 20:] = transitions[:, :20], rewards[:, :20]
    rewards[:, :3], legal = -1e30, np.arange(40) % 20 > 0
    rewards[:, 20] = 9
    solution = jm.solve(jm.MDP(transitions, rewards, action_mask=np.tile(legal, (12, 1))), 0.999)
    best = oracle.optimal_values(transitions[:, 21:], rewards[:, 21:], 0.999)
    oracle.assert_entrywise(solution.values, best)
    assert solution.optimal_actions[np.arange(12), solution.actions % 20 + 20].all()


def test_a_controlled_queue_is_factored_only_a_few_times(monkeypatch):
    """Two queues share a server. Howard's iteration would move its switching curve slowly."""
    side, factored, splu = 60, [], superlu.splu
    monkeypatch.setattr(superlu, "splu", lambda *a, **k: factored.append(0) or splu(*a, **k))
    states = np.arange(side**2)
    first, second = np.divmod(states, side)
    arrivals = states + side * (first < side - 1), states + (second < side - 1)
    served = states - side * (first > 0), states - (second > 0)
    successors = np.stack([np.stack([*arrivals, done], axis=1) for done in served], axis=1)
    chances = np.broadcast_to([0.24, 0.25, 0.51], successors.shape)
    rewards = -np.stack([first**2 + 1.5 * second**2] * 2, axis=1)
    found = jm.solve(jm.MDP(jm.Sparse(successors, chances), rewards), 0.99999)
    entries = np.repeat(states, 3), successors[states, found.actions].ravel()
    chain = scipy.sparse.csc_array((chances[:, 0].ravel(), entries))
    system = scipy.sparse.eye_array(side**2, format="csc") - 0.99999 * chain
    values = scipy.sparse.linalg.spsolve(system, rewards[:, 0])
    oracle.assert_entrywise(found.values, values)
    best = (rewards + 0.99999 * (chances * values[successors]).sum(axis=2)).max(axis=1)
    assert_close(best, values, 1e-13)
    assert 1 <= len(factored) <= 6


def test_loose_steps_do_not_chase_their_own_rounding():
    """Many cycles tie at 1 a step, so only rounding tells their values of 1e7 apart."""
    for seed in range(40):
        random = np.random.default_rng(seed)
        chances = random.dirichlet(np.ones(2), (40, 19))
        successors = np.clip(
            np.arange(40)[:, None, None] + random.integers(-1, 3, (40, 19, 2)), 0, 39
        )
        rewards = random.integers(0, 2, (40, 19)) * (np.arange(40) < 39)[:, None]
        mdp = jm.MDP(jm.Sparse(successors, chances), rewards, terminal=[39]).to_dense()
        found = jm.solve(mdp, 1 - 1e-7, max_steps=50)
        assert found.converged
        assert_close(found.values, jm.solve(mdp, 1 - 1e-7, method="policy_iteration").values)
