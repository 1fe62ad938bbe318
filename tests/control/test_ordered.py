"""Nearly acyclic models, which are solved one strong component at a time."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from scipy.sparse.csgraph import connected_components

import jaxmdp as jm
from jaxmdp._src.bellman.problem import TO_BE_FOUND, Problem
from jaxmdp._src.bellman.stopping import Stopping
from jaxmdp._src.control import route
from jaxmdp._src.control.optimum import Checkpoint, Job
from jaxmdp._src.control.ordered_optimum import ordered_optimum
from jaxmdp._src.kernels.components import Components, Graph
from tests import oracle
from tests.oracle import assert_entrywise

SIZE = 260


def retries(seed):
    """Moves lead on, or back to the start of a stage of 13 states. The states are shuffled."""
    random, states = np.random.default_rng(seed), np.arange(SIZE)[:, None, None]
    onward = np.minimum(states + random.integers(1, 5, (SIZE, 2, 2)), SIZE - 1)
    back = np.where(random.random((SIZE, 2, 1)) < 0.3, states // 13 * 13, states)
    chances = np.broadcast_to([0.5, 0.25, 0.25], (SIZE, 2, 3))
    rewards = random.integers(-3, 4, (SIZE, 2)) * 2.0 ** -(states[..., 0] // 8)
    rewards[-1] = 0
    old = random.permutation(SIZE)
    table = jm.Sparse(np.argsort(old)[np.concatenate([onward, back], axis=2)[old]], chances)
    return jm.MDP(table, rewards[old], terminal=[int(old.argmax())])


def test_components_are_scipys_and_come_after_those_they_reach():
    random = np.random.default_rng(0)
    successors = (np.arange(300)[:, None] + random.integers(-2, 9, (300, 2))) % 300
    successors[[99, 199]] = [[99], [199]]

    @jax.jit
    def analyse(kernel):
        graph = Graph.of(kernel, jnp.ones(kernel.shape))
        order = Components.of(graph, 300)
        return order, order.are_closed(graph)

    model = jm.MRP(jm.Sparse(successors, np.full((300, 2), 0.5)), np.zeros(300))
    order, closed = jax.tree.map(np.asarray, analyse(model.kernel))
    edges = np.ones(600), (np.repeat(np.arange(300), 2), successors.ravel())
    labels = connected_components(scipy.sparse.csr_array(edges), connection="strong")[1]
    ours = order.firsts[order.places]
    np.testing.assert_array_equal(ours[:, None] == ours, labels[:, None] == labels)
    assert (ours[successors] <= ours[:, None]).all()
    leaves = (labels[successors] != labels[:, None]).any(axis=1)
    np.testing.assert_array_equal(closed, ~np.isin(labels, labels[leaves]))


@pytest.mark.parametrize("gamma", [1.0, pytest.param(0.99, marks=pytest.mark.thorough)])
def test_the_ordered_search_alone_is_right_in_every_state(gamma, either_float, monkeypatch):
    monkeypatch.setattr(route, "find_optimum", None)
    for seed in range(3):
        mdp = retries(seed)
        moves, rewards = oracle.dense(mdp).astype(float), np.asarray(mdp.rewards, float)
        moves[np.asarray(mdp.terminal)] = 0
        best = np.zeros(SIZE)
        for _ in range(3000):
            best = (rewards + gamma * moves @ best).max(axis=1)
        found = jm.solve(mdp, gamma)
        gross = oracle.values(moves, abs(rewards), gamma, np.asarray(found.policy, float))
        assert_entrywise(found.values, best, gross)
        assert abs(found.values - best).max() <= found.error_bound <= 1e4 * either_float


@jax.jit
def is_proven(problem):
    stopping = Stopping.read(None, None)
    start = Checkpoint.first(problem.model.kernel.shape, stopping, False)
    return ordered_optimum(Job(problem.prepare().bellman, None, stopping, start, None))[1]


@pytest.mark.parametrize(
    ("there", "back", "end", "expected"),
    [
        (-1, -1, 1, True),
        (0, 0, -1, True),
        (1, -1, 1, False),
        (1e-30, 0, 1, False),
        (1, 1, 1, False),
    ],
)
def test_no_proof_is_given_where_a_loop_is_as_good_as_ending(there, back, end, expected):
    """States 0 and 1 may swap, or end. Swapping for nothing counts as resting, which is exact."""
    table = jm.Sparse([[[2], [1]], [[2], [0]], [[2], [2]]], np.ones((3, 2, 1)))
    mdp = jm.MDP(table, [[end, there], [end, back], [0, 0]], terminal=[2])
    if there == back == 0:
        assert_entrywise(jm.solve(mdp, 1).values, [0, 0, 0])
    assert is_proven(Problem.read(mdp, 1.0, TO_BE_FOUND)) == expected
