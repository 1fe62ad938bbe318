"""Independent answers, from NumPy and from exact fractions. Nothing here imports jaxmdp."""

import itertools
from fractions import Fraction

import numpy as np


def assert_close(actual, expected, tolerance=1e-9):
    """Within `tolerance` of the largest expected entry. Infinities must match; NaN never does."""
    actual, expected = np.asarray(actual, float), np.asarray(expected, float)
    assert actual.shape == expected.shape
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * scale, equal_nan=False)


def assert_entrywise(actual, expected, scale=None, tolerance=1e-6):
    """Each entry within `tolerance` of its own `scale`, down to the least normal number."""
    tiny = np.finfo(np.asarray(actual).dtype).tiny
    actual, expected = np.asarray(actual, float), np.asarray(expected, float)
    scale = np.abs(expected) if scale is None else np.asarray(scale, float)
    assert actual.shape == expected.shape
    finite = np.isfinite(expected)
    np.testing.assert_array_equal(actual[~finite], expected[~finite])
    allowed = tolerance * scale + np.where(scale < tiny, tiny * (scale > 0), 0)
    excess = np.abs(actual[finite] - expected[finite]) - allowed[finite]
    worst = np.nan_to_num(excess, nan=np.inf).argmax() if finite.any() else 0
    assert (excess <= 0).all(), f"{actual[finite][worst]!r} for {expected[finite][worst]!r}"


def random_mdp(seed, num_states=5, num_actions=3, branching=3):
    """Transitions, rewards and a policy."""
    random = np.random.default_rng(seed)
    transitions = np.zeros((num_states, num_actions, num_states))
    for row in transitions.reshape(-1, num_states):
        count = min(branching, num_states)
        row[random.choice(num_states, count, replace=False)] = random.dirichlet(np.ones(count))
    rewards = random.random((num_states, num_actions))
    return transitions, rewards, random.dirichlet(np.ones(num_actions), num_states)


def dense(mdp):
    """P[s, a, s'] of a dense model, or of a table with no overflow."""
    stored = mdp.transitions
    if not hasattr(stored, "next_states"):
        return np.asarray(stored)
    successors = np.eye(mdp.num_states)[stored.next_states]
    return np.einsum("sak,sakn->san", stored.probabilities, successors)


def chain(transitions, rewards, policy):
    return (policy[..., None] * transitions).sum(axis=1), (policy * rewards).sum(axis=1)


def successor(transitions, gamma, policy):
    matrix = (policy[..., None] * transitions).sum(axis=1)
    return np.linalg.inv(np.eye(len(matrix)) - gamma * matrix)


def values(transitions, rewards, gamma, policy):
    return successor(transitions, gamma, policy) @ (policy * rewards).sum(axis=1)


def optimal_values(transitions, rewards, gamma):
    """By policy iteration. A reward of -inf masks its action."""
    states, actions = np.arange(len(rewards)), rewards.argmax(axis=1)
    while True:
        matrix = np.eye(len(states)) - gamma * transitions[states, actions]
        current = np.linalg.solve(matrix, rewards[states, actions])
        table = rewards + gamma * transitions @ current
        better = table.max(axis=1) > table[states, actions] + 1e-14 * np.abs(current).max()
        if not better.any():
            return current
        actions = np.where(better, table.argmax(axis=1), actions)


def fractions(array):
    return np.vectorize(lambda x: Fraction(float(x)), otypes=[object])(array)


def exact_distributions(array):
    exact = fractions(array)
    return exact / exact.sum(axis=-1, keepdims=True)


def exact_solve(matrix, rhs):
    """Gauss-Jordan elimination on fractions."""
    rows = np.column_stack([matrix, rhs])
    for k in range(len(rows)):
        pivot = next(i for i in range(k, len(rows)) if rows[i, k] != 0)
        rows[[k, pivot]] = rows[[pivot, k]]
        rows[k] = rows[k] / rows[k, k]
        for i in range(len(rows)):
            if i != k and rows[i, k] != 0:
                rows[i] = rows[i] - rows[i, k] * rows[k]
    return rows[:, -1]


def exact_values(transitions, rewards, gamma, policy):
    """Every argument holds fractions."""
    matrix, paid = chain(transitions, rewards, policy)
    return exact_solve(np.eye(len(paid), dtype=object) - gamma * matrix, paid)


def exact_optimal_values(transitions, rewards, gamma, legal):
    """The best of every deterministic policy, state by state."""
    one_hot = np.eye(rewards.shape[1], dtype=object)
    choices = itertools.product(*(np.flatnonzero(row) for row in legal))
    return np.max(
        [exact_values(transitions, rewards, gamma, one_hot[list(c)]) for c in choices], axis=0
    )
