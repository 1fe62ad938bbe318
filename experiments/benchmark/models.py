"""The models that are timed, and their arrays as each peer takes them."""

import numpy as np
import scipy.sparse

import jaxmdp as jm


def slippery_grid(side: int, seed: int, *, sparse: bool) -> jm.MDP:
    """Slips sideways with probability 0.2, has five scattered rewards, and never ends."""
    cells = np.full(side * side, ".")
    cells[np.random.default_rng(seed).choice(len(cells), 5, replace=False)] = list("abcde")
    rewards = dict(zip("abcde", np.linspace(1, 0.6, 5), strict=True))
    rows = map("".join, cells.reshape(side, side))
    grid = jm.examples.gridworld(rows, rewards=rewards, slip=0.2, sparse=sparse)
    return grid.replace(rewards=grid.rewards)


def cycle(num_states: int, seed: int) -> jm.MDP:
    transitions = np.roll(np.eye(num_states), 1, axis=1)[:, None]
    return jm.MDP(transitions, np.random.default_rng(seed).random(num_states))


def random_policies(mdp: jm.MDP, count: int, seed: int) -> np.ndarray:
    return np.random.default_rng(seed).dirichlet(np.ones(mdp.num_actions), (count, mdp.num_states))


def gamma_grid(count: int) -> np.ndarray:
    return 1 - np.geomspace(0.5, 0.001, count)


def as_scipy(mdp: jm.MDP) -> scipy.sparse.csr_matrix:
    """The (S·A, S) matrix of a sparse model."""
    table = mdp.transitions
    columns, data = np.array(table.next_states).ravel(), np.array(table.probabilities).ravel()
    starts = np.arange(0, len(data) + 1, table.next_states.shape[-1])
    matrix = scipy.sparse.csr_matrix((data, columns, starts), (len(starts) - 1, mdp.num_states))
    matrix.sum_duplicates()
    return matrix
