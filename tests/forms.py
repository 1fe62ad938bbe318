"""One model in every form that a user can store it."""

import jax.numpy as jnp
import numpy as np
import scipy.sparse

import jaxmdp as jm


def table_step(params, state, action, outcome):
    transitions, rewards = params
    return outcome, transitions[state, action, outcome], rewards[state, action]


def as_function(transitions, rewards, tabulate=False, **options):
    params = jnp.asarray(transitions), jnp.asarray(rewards)
    return jm.MDP.from_function(
        table_step, *transitions.shape, params=params, tabulate=tabulate, **options
    )


def as_sparse(transitions, rewards, **options):
    """Every successor is listed twice, in reverse order."""
    successors = np.broadcast_to(np.arange(len(transitions)), transitions.shape)
    next_states = np.concatenate([successors, successors[..., ::-1]], axis=-1)
    probabilities = jnp.concatenate([transitions / 4, 3 * transitions[..., ::-1] / 4], axis=-1)
    return jm.MDP(jm.Sparse(next_states, probabilities), rewards, **options)


def as_scipy(transitions, rewards, **options):
    return jm.MDP(
        scipy.sparse.coo_array(transitions.reshape(-1, len(transitions))), rewards, **options
    )


def as_scipy_list(transitions, rewards, **options):
    return jm.MDP(
        [scipy.sparse.csr_matrix(p) for p in transitions.swapaxes(0, 1)], rewards, **options
    )


def as_pairs(transitions, rewards, **options):
    states, actions = (index[::-1] for index in np.nonzero(rewards > -np.inf))
    rows = scipy.sparse.csr_array(transitions[states, actions])
    return jm.MDP.from_pairs(states, actions, rows, rewards[states, actions], **options)


def actions_first(transitions, rewards, **options):
    return jm.MDP(transitions.swapaxes(0, 1), rewards, action_axis=0, **options)


FORMS = {"dense": jm.MDP, "sparse": as_sparse, "scipy": as_scipy, "function": as_function}
"""One for each kind of storage. A SciPy matrix with one long row gets an overflow."""


def two_state():
    """V = 2 / (1 − γ) ∓ 1 / (1 − γ / 2)."""
    return jm.MRP([[0.75, 0.25], [0.25, 0.75]], [1, 3])


def line(length, reward=1.0, sparse=False):
    """Walks right, earns `reward` in the last state, and ends."""
    shift = scipy.sparse.eye_array(length + 1, k=1)
    rewards = reward * (np.arange(length + 1) == length - 1)
    return jm.MRP(shift if sparse else shift.toarray(), rewards, terminal=[length])


def hard_chain(kind, num_states):
    """A transition matrix on which simple iterations are slow or wrong."""
    random, states = np.random.default_rng(num_states), np.arange(num_states)
    matrix = np.zeros((num_states, num_states))
    if kind == "cycle":
        matrix[states, (states + 1) % num_states] = 1
    elif kind == "walk":
        forward = random.uniform(0.45, 0.55, num_states)
        matrix[states, np.minimum(states + 1, num_states - 1)] += forward
        matrix[states, np.maximum(states - 1, 0)] += 1 - forward
    else:
        classes = 3 if kind == "multichain" else 1
        for state in states:
            pool = states if state < 2 else states[2:][states[2:] % classes == state % classes]
            np.add.at(matrix[state], random.choice(pool, 4), random.dirichlet(np.ones(4)))
    return matrix
