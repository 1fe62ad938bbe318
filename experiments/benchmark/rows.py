"""The work that is timed. Each row builds our call and its peers' on the same inputs."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxmdp as jm
from experiments.benchmark import factored, models, peers, plain
from jaxmdp.examples import garnet


@dataclass
class Contest:
    ours: Callable
    peers: dict[str, Callable[[], Callable]]
    """For each peer, a function that prepares its call."""
    agreement: float = 1e-8
    """The largest difference allowed between answers, relative to the largest entry."""
    cold: bool = False
    """Whether the first call is the one that counts."""


@dataclass
class Row:
    name: str
    target: float
    build: Callable[[int, int], Contest]
    """(seed, shrink) -> the contest, with its sizes divided by `shrink`."""


def jitted(function, *arguments):
    return partial(jax.jit(function), *jax.device_put(arguments))


def plain_jax(function, *arguments):
    return {"plain JAX": lambda: jitted(function, *arguments)}


MODELS = {
    "Garnet": lambda seed, shrink: garnet(1000 // shrink, 4, 5, seed=seed),
    "grid": lambda seed, shrink: models.slippery_grid(int(32 / shrink**0.5), seed, sparse=False),
    "cycle": lambda seed, shrink: models.cycle(1000 // shrink, seed),
}


def gamma_sweep(model, how, seed, shrink):
    mdp, gammas = MODELS[model](seed, shrink), models.gamma_grid(256)
    policy = jnp.asarray(models.random_policies(mdp, 1, seed)[0])
    ours, theirs = jm.values, plain.values
    if how == "derivative":
        ours, theirs = jax.jacfwd(ours, 1), jax.jacfwd(theirs, 2)
    peer = plain_jax(
        jax.vmap(theirs, (None, None, 0, None)), mdp.transitions, mdp.rewards, gammas, policy
    )
    if how == "sweep":
        return Contest(partial(jm.sweep, mdp, gammas, policy), peer)
    return Contest(jitted(jax.vmap(ours, (None, 0, None)), mdp, gammas, policy), peer)


def sparse_sweep(seed, shrink):
    mdp, gammas = garnet(100_000 // shrink, 4, 5, seed=seed, sparse=True), models.gamma_grid(256)
    actions = jnp.zeros(mdp.num_states, int)

    def one_by_one():
        results = [jm.values(mdp, gamma, actions) for gamma in gammas]
        return lambda: np.stack(results)

    return Contest(partial(jm.sweep, mdp, gammas, actions), {"one solve each": lambda: one_by_one})


def policy_batch(count, num_states, seed, shrink):
    mdp = garnet(num_states, 4, 5, seed=seed)
    policies = models.random_policies(mdp, count // shrink, seed)
    return Contest(
        jitted(jax.vmap(jm.values, (None, None, 0)), mdp, 0.99, policies),
        plain_jax(
            jax.vmap(plain.values, (None, None, None, 0)),
            mdp.transitions,
            mdp.rewards,
            0.99,
            policies,
        ),
    )


def policy_gradient(seed, shrink):
    mdp = garnet(2000 // shrink, 8, 5, seed=seed)
    policy = models.random_policies(mdp, 1, seed)[0]
    return Contest(
        jitted(jax.grad(jm.expected_return, 2), mdp, 0.99, policy),
        plain_jax(jax.grad(plain.expected_return, 3), mdp.transitions, mdp.rewards, 0.99, policy),
    )


def sparse_control(mdp, gamma, tol=1e-6):
    solvers = {"QuantEcon mpi": peers.quantecon_solver, "mdpsolver": peers.mdpsolver_solver}
    return Contest(
        lambda: jm.solve(mdp, gamma, tol=tol).values,
        {name: partial(solver, mdp, gamma, tol) for name, solver in solvers.items()},
        agreement=1e-6,
    )


def garnet_control(num_actions, branching, gamma, seed, shrink):
    return sparse_control(
        garnet(100_000 // shrink, num_actions, branching, seed=seed, sparse=True), gamma
    )


def grid_control(seed, shrink):
    return sparse_control(models.slippery_grid(200 // shrink, seed, sparse=True), 0.999)


def inventory_control(seed, shrink):
    life = 3 if shrink == 1 else 2
    return Contest(
        lambda: jm.solve(jm.examples.inventory(life, 2), 0.99, tol=1e-4).values,
        {"mdpax": partial(peers.mdpax_inventory, life, 2, 0.99, 1e-4)},
        agreement=1e-6,
        cold=True,
    )


def monte_carlo(num_states, seed, shrink):
    mdp, horizon = garnet(num_states, 1, 5, seed=seed), 100
    mrp = jm.induced_mrp(mdp, np.zeros(num_states, int))
    episodes, key = 10**7 // (shrink * horizon * num_states), jax.random.key(seed)
    return Contest(
        lambda: jm.monte_carlo(key, mrp, 0.99, episodes=episodes, horizon=horizon).values,
        {"QuantEcon": partial(peers.quantecon_returns, mrp, 0.99, episodes, horizon)},
        agreement=0.6 / math.sqrt(episodes),
    )


def returns(steps, width, seed, shrink):
    rewards = jax.random.uniform(jax.random.key(seed), (steps // shrink, width))
    return Contest(
        jitted(jm.returns, rewards, 0.99), {"rlax": partial(peers.rlax_returns, rewards, 0.99)}
    )


def small_eager_call(seed, shrink):
    rover = jm.examples.mars_rover()
    line = partial(plain.mrp_values, rover.transitions, rover.rewards, 0.9)
    return Contest(partial(jm.values, rover, 0.9), {"jnp without jit": lambda: line})


def optimizer_steps(seed, shrink):
    mdp, steps, adam = garnet(1000 // shrink, 4, 5, seed=seed), 1000 // shrink, optax.adam(0.1)

    def ours():
        policy = jm.optimize_policy(mdp, 0.99, steps=steps, optimizer=adam).policy
        return jm.expected_return(mdp, 0.99, policy)

    ascend = partial(plain.ascend, gamma=0.99, _=None, steps=steps, optimizer=adam)
    return Contest(ours, plain_jax(ascend, mdp.transitions, mdp.rewards), agreement=1e-6)


def soft_gradient(seed, shrink):
    mdp, gamma = garnet(200 // shrink, 4, 5, seed=seed), 0.999
    steps = math.ceil(math.log(1e-9) / math.log(gamma))

    def ours(rewards, mdp):
        return jm.solve(mdp.replace(rewards=rewards), gamma, temperature=1.0).values.mean()

    def unrolled(rewards, transitions):
        return plain.unrolled_soft_values(transitions, rewards, gamma, steps).mean()

    return Contest(
        jitted(jax.grad(ours), mdp.rewards, mdp),
        {"unrolled": lambda: jitted(jax.grad(unrolled), mdp.rewards, mdp.transitions)},
        agreement=1e-7,
    )


def savings(seed, shrink):
    rewards, chain = factored.savings(160 // shrink, 80 // shrink, seed)
    wealths, incomes, _ = rewards.shape
    after = np.arange(wealths) * incomes + np.arange(wealths * incomes)[:, None] % incomes
    transitions = jm.PostDecision(after, jm.Kronecker(wealths, chain))
    mdp = jm.MDP(transitions, rewards.reshape(-1, wealths))
    return Contest(
        lambda: jm.solve(mdp, 0.98).values, plain_jax(factored.solve_savings, rewards, chain, 0.98)
    )


def order_up_to(seed, shrink):
    rewards, then = factored.inventory(500 // shrink, seed)
    mdp = jm.MDP(jm.PostDecision(np.indices(rewards.shape)[1], then), rewards)
    return Contest(
        lambda: jm.solve(mdp, 0.999).values,
        plain_jax(factored.solve_inventory, rewards, then, 0.999),
    )


ROWS = [
    Row("256 gammas, Garnet(1000, 4, 5), vmap", 200, partial(gamma_sweep, "Garnet", "vmap")),
    Row("256 gammas, Garnet(1000, 4, 5), sweep", 200, partial(gamma_sweep, "Garnet", "sweep")),
    Row("256 gammas, 32 × 32 grid", 50, partial(gamma_sweep, "grid", "vmap")),
    Row("256 gammas, 1,000-state cycle", 5, partial(gamma_sweep, "cycle", "vmap")),
    Row("256 gammas with d/dγ, Garnet", 30, partial(gamma_sweep, "Garnet", "derivative")),
    Row("256 gammas, sparse Garnet(100000, 4, 5)", 10, sparse_sweep),
    Row("65,536 policies of 7 states", 3, partial(policy_batch, 65_536, 7)),
    Row("4,096 policies of 64 states", 3, partial(policy_batch, 4096, 64)),
    Row("64 policies of 1,000 states", 3, partial(policy_batch, 64, 1000)),
    Row("Policy gradient, Garnet(2000, 8, 5)", 4, policy_gradient),
    Row("solve, Garnet(100000, 10, 10), γ = 0.99", 2, partial(garnet_control, 10, 10, 0.99)),
    Row("solve, Garnet(100000, 4, 3), γ = 0.999", 3, partial(garnet_control, 4, 3, 0.999)),
    Row("solve, 200 × 200 grid, γ = 0.999", 10, grid_control),
    Row("solve, 14,641-state inventory, first call", 20, inventory_control),
    Row("solve, factored savings, 160 × 80 states", 1, savings),
    Row("solve, factored inventory, 500 levels", 1, order_up_to),
    Row("Monte Carlo, 10⁷ steps, 7 states", 3, partial(monte_carlo, 7)),
    Row("Monte Carlo, 10⁷ steps, 1,000 states", 6, partial(monte_carlo, 1000)),
    Row("Returns, 1,000 × 4,096", 1, partial(returns, 1000, 4096)),
    Row("Returns, 10⁶ × 1", 1, partial(returns, 10**6, 1)),
    Row("values without jit, 7 states", 1, small_eager_call),
    Row("1,000 Adam steps, Garnet(1000, 4, 5)", 4, optimizer_steps),
    Row("Gradient through soft control, 200 states", 20, soft_gradient),
]
