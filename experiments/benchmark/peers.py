"""Other libraries, each imported only when its row runs. A missing one is skipped."""

import itertools

import jax
import numpy as np

import jaxmdp as jm
from experiments.benchmark.models import as_scipy


def quantecon_solver(mdp: jm.MDP, gamma: float, tol: float):
    from quantecon.markov import DiscreteDP

    states, actions = np.divmod(np.arange(mdp.num_states * mdp.num_actions), mdp.num_actions)
    problem = DiscreteDP(np.array(mdp.rewards).ravel(), as_scipy(mdp), gamma, states, actions)
    # Its values are within epsilon / 2 of the optimum.
    return lambda: problem.solve("mpi", epsilon=2 * tol, max_iter=10**6).v


def mdpsolver_solver(mdp: jm.MDP, gamma: float, tol: float):
    import mdpsolver

    table = mdp.transitions
    arguments = {
        "rewards": mdp.rewards.tolist(),
        "tranMatProbs": table.probabilities.tolist(),
        "tranMatColumns": table.next_states.tolist(),
    }
    # A solved model starts from its last answer, so each call gets one that was loaded beforehand.
    models = [mdpsolver.model() for _ in range(2)]
    for model in models:
        model.mdp(discount=gamma, **arguments)

    def solve():
        model = models.pop()
        model.solve(algorithm="mpi", tolerance=tol)
        return np.array(model.getValueVector())

    solve.calls = len(models)
    return solve


def mdpax_inventory(life: int, lead: int, gamma: float, tol: float):
    from mdpax.problems.perishable_inventory.de_moor_single_product import (
        DeMoorSingleProductPerishable,
    )
    from mdpax.solvers.value_iteration import ValueIteration

    def solve():
        problem = DeMoorSingleProductPerishable(max_useful_life=life, lead_time=lead)
        solver = ValueIteration(
            problem, gamma=gamma, epsilon=tol, convergence_test="max_diff", verbose=0
        )
        return solver.solve(max_iterations=10**5).values

    return solve


def quantecon_returns(mrp: jm.MRP, gamma: float, episodes: int, horizon: int):
    """Only the simulation is timed. The function that it returns turns paths into values."""
    from quantecon import MarkovChain

    chain, starts = MarkovChain(np.array(mrp.transitions)), np.arange(mrp.num_states)
    seeds = itertools.count()

    def simulate():
        paths = chain.simulate_indices(horizon, starts, episodes, random_state=next(seeds))
        return lambda: (
            (np.array(mrp.rewards)[paths] @ gamma ** np.arange(horizon))
            .reshape(episodes, -1)
            .mean(0)
        )

    return simulate


def rlax_returns(rewards: jax.Array, gamma: float):
    import rlax

    def along_time(rewards, gamma):
        return rlax.discounted_returns(rewards, jax.numpy.full(len(rewards), gamma), 0.0)

    run = jax.jit(jax.vmap(along_time, (1, None), 1))
    return lambda: run(rewards, gamma)
