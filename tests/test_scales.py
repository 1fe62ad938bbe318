"""Small values beside large ones, in models large enough for the iterative solvers."""

import jax
import numpy as np
import pytest
import scipy.sparse
from scipy.sparse.linalg import splu
from scipy.special import logsumexp

import jaxmdp as jm
from tests import oracle
from tests.oracle import assert_entrywise

pytestmark = pytest.mark.usefixtures("optimized")


def open_grid(side, slip=0.0, sparse=True):
    layout = ["S" + "." * (side - 1), *["." * side] * (side - 2), "." * (side - 1) + "G"]
    return jm.examples.gridworld(layout, slip=slip, sparse=sparse)


def chain_of(mdp, policy):
    """The matrix of a table under (S, A) weights, with rows that sum to 1."""
    table, size = jax.tree.map(np.asarray, mdp.transitions), mdp.num_states
    chances = table.probabilities.astype(float)
    chances *= policy[..., None] / chances.sum(axis=2, keepdims=True)
    rows = np.repeat(np.arange(size), chances[0].size)
    return scipy.sparse.csr_array(
        (chances.ravel(), (rows, table.next_states.ravel())), (size, size)
    )


def solved(matrix, gamma, rhs, transpose="N"):
    """Without pivoting, an LU of this matrix is accurate in every entry."""
    system = (scipy.sparse.eye_array(len(rhs)) - gamma * matrix).tocsc()
    return splu(system, "NATURAL", diag_pivot_thresh=0).solve(np.asarray(rhs, float), transpose)


def test_the_return_of_an_open_grid(float32):
    uniform = np.full((400, 4), 0.25)
    assert jm.expected_return(open_grid(20), 0.9, uniform) == pytest.approx(1.0487855e-8, 1e-6, 0)
    assert (jm.state_occupancy(open_grid(20), 0.5, uniform) > 0).all()


@pytest.mark.parametrize(
    ("side", "sparse"),
    [(20, False), pytest.param(20, True, marks=pytest.mark.thorough), (45, True)],
)
def test_values_and_visits_on_a_grid_alone_and_in_a_sweep(side, sparse, either_float):
    mdp, uniform = open_grid(side, sparse=sparse), np.full((side * side, 4), 0.25)
    matrix, rewards = (
        chain_of(open_grid(side), uniform),
        np.asarray(mdp.rewards, float).mean(axis=1),
    )
    gammas = 1 - np.geomspace(0.7, 1e-4, 48)
    swept = jm.sweep(mdp, gammas, uniform)
    for i in range(0, 48, 6):
        gamma, values = gammas[i], solved(matrix, gammas[i], rewards)
        assert_entrywise(swept[i], values)
        assert_entrywise(jm.values(mdp, gamma, uniform), values)
        visits = jm.state_occupancy(mdp, gamma, uniform, normalize=False)
        assert_entrywise(visits, solved(matrix, gamma, mdp.initial, "T"))


@pytest.mark.parametrize("tabulate", [True, False])
@pytest.mark.thorough
def test_a_penalty_in_one_unreachable_state_moves_no_other(tabulate, either_float):
    base = jm.examples.garnet(2999, 2, 3, sparse=True)
    table = jax.tree.map(lambda part: np.concatenate([part, part[:1]]), base.transitions)
    rewards = np.concatenate([base.rewards, [[-1e15, -1e15]]])

    def step(params, state, action, outcome):
        return *(part[state, action, outcome] for part in params[:2]), params[2][state, action]

    params = table.next_states, table.probabilities, rewards
    mdp = jm.MDP.from_function(step, 3000, 2, 3, params=params, tabulate=tabulate)
    solution, actions = jm.solve(mdp, 0.95), np.zeros(3000, int)
    assert_entrywise(solution.values[:-1], jm.solve(base, 0.95).values)
    expected = solved(chain_of(base, np.eye(2)[actions[1:]]), 0.95, base.rewards[:, 0])
    assert_entrywise(jm.values(mdp, 0.95, actions)[:-1], expected)


@pytest.mark.parametrize("method", ["auto", "value_iteration"])
def test_a_penalty_hides_no_better_action(method, either_float):
    mdp = jm.MDP(np.eye(3)[[[0, 1], [1, 1], [2, 2]]], [[1, 0], [2, 2], [-1e20, -1e20]])
    solution = jm.solve(mdp, 0.9, method=method)
    assert_entrywise(solution.values, [18, 20, -1e21])
    assert solution.optimal_actions[0].tolist() == [False, True]


def savings():
    stocks, saved = np.arange(31), np.arange(16)
    arrivals = (stocks > saved[:, None]) & (stocks <= saved[:, None] + 10)
    eaten = stocks[:, None] - saved
    rewards = np.where(eaten >= 0, -1 / np.maximum(eaten, 1e-10), -np.inf)
    return np.broadcast_to(arrivals / 10, (31, 16, 31)), rewards


@pytest.mark.thorough
def test_the_usual_floor_on_consumption(either_float):
    transitions, rewards = savings()
    for temperature in (None, 0.1):
        values = np.zeros(31)
        for _ in range(900):
            table = rewards + 0.95 * transitions @ values
            values = (
                table.max(axis=1) if temperature is None else 0.1 * logsumexp(table / 0.1, axis=1)
            )
        solution = jm.solve(jm.MDP(transitions, rewards), 0.95, temperature=temperature)
        assert_entrywise(solution.values, values, abs(values) + 5 * bool(temperature))
        np.testing.assert_array_equal(solution.actions, table.argmax(axis=1))
    assert jm.solve(jm.MDP(transitions, rewards), 0.95).values[20] == pytest.approx(-3.6034154670)


def test_a_distant_goal_is_found_down_to_the_least_float(either_float):
    length = 120 if either_float > 1e-8 else 1020
    solution = jm.solve(jm.examples.gridworld(["S" + "." * length + "G"]), 0.5)
    assert_entrywise(solution.values[:-1], 0.5 ** np.arange(length, -1, -1))
    assert (solution.optimal_actions[:-1] == (np.arange(4) == 1)[None]).all()


@pytest.mark.thorough
def test_every_state_of_a_slippery_grid_is_solved():
    mdp = open_grid(40, slip=0.2)
    transitions, rewards, values = oracle.dense(mdp), np.asarray(mdp.rewards), np.zeros(1600)
    rows = scipy.sparse.csr_array(transitions.reshape(-1, 1600))
    for _ in range(400):
        values = (rewards + 0.5 * (rows @ values).reshape(-1, 4)).max(axis=1)
    assert_entrywise(jm.solve(mdp, 0.5).values, values)


def test_a_tiny_entropy_is_not_lost(either_float):
    solution = jm.solve(jm.MDP(np.ones((1, 2, 1)), [[0, -50]]), 0.5, temperature=1)
    assert_entrywise(solution.values, [2 * np.exp(-50)])


def test_many_actions_need_no_square_table():
    mdp, gammas = jm.examples.garnet(4, 20_000, 2), np.array([0.5, 0.9])
    program = jax.jit(jax.vmap(jm.values, (None, 0, None))).lower(mdp, gammas, np.zeros(4, int))
    assert program.compile().memory_analysis().temp_size_in_bytes < 20 * mdp.transitions.nbytes
