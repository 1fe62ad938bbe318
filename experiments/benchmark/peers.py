"""Peers in NumPy, SciPy and other libraries. One that is not installed is skipped."""

import itertools

import numpy as np
import scipy.sparse
from scipy.sparse.csgraph import connected_components
from scipy.sparse.linalg import splu

from experiments.benchmark.models import Table

# I − γP is diagonally dominant, so it needs no pivoting, and is usually faster without.
SPLU_OPTIONS = {
    "SciPy splu": {},
    "SciPy splu, no pivoting": {
        "permc_spec": "MMD_AT_PLUS_A",
        "diag_pivot_thresh": 0,
        "options": {"SymmetricMode": True},
    },
}


def eigen_sweep(transitions, rewards, gammas, policy, *, derivative):
    """The values, or their slopes in γ, at every γ from one eigendecomposition of the chain."""
    spectrum, basis = np.linalg.eig(np.einsum("sa,sat->st", policy, transitions))
    weights = np.linalg.solve(basis, (policy * rewards).sum(axis=1))
    resolvent = 1 / (1 - gammas[:, None] * spectrum)
    return ((weights * (spectrum * resolvent**2 if derivative else resolvent)) @ basis.T).real


def sparse_solve(chain, rhs, gamma, **options):
    return splu((scipy.sparse.eye_array(len(rhs)) - gamma * chain).tocsc(), **options).solve(rhs)


def sparse_policy_iteration(matrix, rewards, gamma, **options):
    """With gamma=None, the best gain, if every policy has one recurrent class."""
    states, actions = np.arange(len(rewards)), rewards.argmax(axis=1)
    for _ in range(1000):
        chain = matrix[states * rewards.shape[1] + actions]
        if gamma is None:
            # Adding h[0] to each equation of (I − P) h = r makes it regular, with h[0] the gain.
            entries = np.ones(len(states)), (states, 0 * states)
            chain = chain - scipy.sparse.csr_array(entries, chain.shape)
        values = sparse_solve(chain, rewards[states, actions], gamma or 1, **options)
        table = rewards + (gamma or 1) * (matrix @ values).reshape(rewards.shape)
        gains = table.max(axis=1) - table[states, actions] > 1e-12 * np.abs(values)
        if not gains.any():
            break
        actions[gains] = table[gains].argmax(axis=1)
    return values if gamma else np.full(len(states), values[0])


def ordered_policy_iteration(table: Table):
    """At γ = 1, with states sorted by strong component so that the factors barely fill in."""
    matrix, (size, actions) = table.matrix(), table.rewards.shape
    graph = sum(matrix[action::actions] for action in range(actions))
    # SciPy numbers the components in a topological order.
    order = np.argsort(connected_components(graph, connection="strong")[1])
    matrix = matrix[np.arange(size * actions).reshape(size, -1)[order].ravel()][:, order]
    rewards, back = table.rewards[order], np.argsort(order)
    options = {"permc_spec": "NATURAL", "diag_pivot_thresh": 0, "panel_size": 1, "relax": 1}
    if actions == 1:
        return lambda: sparse_solve(matrix, rewards[:, 0], 1, **options)[back]
    return lambda: sparse_policy_iteration(matrix, rewards, 1, **options)[back]


def storm(table: Table):
    """The least expected cost until a terminal state, by Storm's default solver."""
    import stormpy
    from stormpy import datastructures, models

    size, actions = table.rewards.shape
    is_mdp = actions > 1
    entries = table._replace(terminal=np.zeros(size, bool)).matrix().tocoo()
    builder = datastructures.SparseMatrixBuilder[float](
        size * actions, size, has_custom_row_grouping=is_mdp, row_groups=size * is_mdp
    )
    groups = list(range(0, size * actions, actions)) if is_mdp else []
    builder.add_next_values(*(x.tolist() for x in (*entries.coords, entries.data)), groups)
    labeling = models.StateLabeling(size)
    for label, members in {"init": ~table.terminal, "done": table.terminal}.items():
        labeling.add_label(label)
        labeling.set_states(label, datastructures.BitVector(size, np.flatnonzero(members).tolist()))
    costs = {"cost": models.SparseRewardModel[float](None, np.abs(table.rewards).ravel().tolist())}
    components = models.SparseModelComponents[float](builder.build(), labeling, costs)
    model = (models.SparseMdp if is_mdp else models.SparseDtmc)[float](components)
    query = stormpy.parse_properties(f'R{"min" * is_mdp}=? [F "done"]')[0]

    def check():
        result = stormpy.model_checking(model, query)
        return lambda: [-float(result.get_value(state)) for state in range(size)]

    return check


def quantecon_solver(table: Table, gamma, tol):
    from quantecon.markov import DiscreteDP

    states, actions = np.indices(table.rewards.shape).reshape(2, -1)
    matrix = scipy.sparse.csr_matrix(table.matrix())
    problem = DiscreteDP(table.rewards.flatten(), matrix, gamma, states, actions)
    problem.solve("mpi", max_iter=1)  # Numba compiles.
    # Its values are within epsilon / 2 of the optimum.
    return lambda: problem.solve("mpi", epsilon=2 * tol, max_iter=10**6).v


def quantecon_returns(transitions, rewards, gamma, episodes, horizon):
    """Only the simulation is timed, and not the sums that turn its paths into values."""
    from quantecon import MarkovChain

    chain, starts, seeds = MarkovChain(transitions), np.arange(len(rewards)), itertools.count()
    chain.simulate_indices(2, starts, 1)  # Numba compiles.

    def simulate():
        paths = chain.simulate_indices(horizon, starts, episodes, random_state=next(seeds))
        return lambda: (rewards[paths] @ gamma ** np.arange(horizon)).reshape(episodes, -1).mean(0)

    return simulate
