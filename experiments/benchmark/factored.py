"""Models whose transitions factor, and the few lines of JAX that use their structure.

Run as a module, it solves and differentiates a million states, and reports the peak memory.
"""

import time

import jax
import jax.numpy as jnp
import numpy as np
import scipy.stats

import jaxmdp as jm
from experiments.benchmark.timing import peak_megabytes


def autoregression(size, persistence):
    """A grid of three standard deviations each way, and a Gaussian AR(1) process on it."""
    grid = np.linspace(-3, 3, size)
    chain = scipy.stats.norm.pdf(grid, persistence * grid[:, None], (1 - persistence**2) ** 0.5)
    return grid, chain / chain.sum(axis=1, keepdims=True)


def savings(wealths, incomes, seed):
    """The utility of [wealth, income, next wealth], and the chain of incomes."""
    shocks, chain = autoregression(incomes, np.random.default_rng(seed).uniform(0.85, 0.95))
    wealth = np.linspace(0, 8, wealths)
    eaten = (1.015 * wealth[:, None] + np.exp(shocks / 4))[..., None] - wealth
    return np.log(eaten, out=np.full_like(eaten, -np.inf), where=eaten > 0), chain


def inventory(levels, seed):
    """The profit of [stock, stock after ordering], and the chain from there. Sales can be lost."""
    mean, stock = levels * np.random.default_rng(seed).uniform(0.04, 0.06), np.arange(levels)
    then = scipy.stats.poisson.pmf(stock[:, None] - stock, mean)
    then[:, 0] = scipy.stats.poisson.sf(stock - 1, mean)
    left, ordered = then @ stock, stock - stock[:, None]
    profit = 5 * (stock - left) - 0.2 * left - 2 * ordered - 2 * mean * (ordered > 0)
    return np.where(ordered >= 0, profit, -np.inf), then


def solve_savings(rewards, chain, gamma):
    """Modified policy iteration, which stops on the span of a backup's change."""
    incomes = jnp.arange(len(chain))

    def improve(state):
        table = rewards + gamma * (state[0] @ chain.T).T
        choice = table.argmax(axis=2)
        paid = jnp.take_along_axis(rewards, choice[..., None], axis=2)[..., 0]

        def follow(_, values):
            return paid + gamma * (values @ chain.T)[choice, incomes]

        values = follow(0, state[0])
        gains = (values - state[0]) * gamma / (1 - gamma)
        return jax.lax.fori_loop(0, 40, follow, values + gains.mean()), jnp.ptp(gains)

    def is_far(state):
        return state[1] > 1e-9 * jnp.abs(state[0]).max()

    return jax.lax.while_loop(is_far, improve, (jnp.zeros(rewards.shape[:2]), jnp.inf))[0].ravel()


def solve_inventory(rewards, then, gamma):
    """Policy iteration, with a dense solve of each policy's rows of `then`."""
    stock = jnp.arange(len(then))

    def improve(state):
        choice = state[1]
        values = jnp.linalg.solve(jnp.eye(len(then)) - gamma * then[choice], rewards[stock, choice])
        better = (rewards + gamma * then @ values).argmax(axis=1)
        return values, better, (better != choice).any()

    start = jnp.zeros(len(then)), rewards.argmax(axis=1), True
    return jax.lax.while_loop(lambda state: state[2], improve, start)[0]


def million_states():
    """A firm moves its capital by a few of 1,000 steps, under shocks to demand and to costs."""
    jax.config.update("jax_enable_x64", True)
    (demands, demand_chain), (costs, cost_chain) = autoregression(40, 0.9), autoregression(25, 0.8)
    capital, shocks = np.divmod(np.arange(10**6), 1000)
    moves = np.array([-20, -3, 0, 3, 20])
    after = (np.clip(capital[:, None] + moves, 0, 999) * 1000 + shocks[:, None]).astype(np.int32)
    margins = np.exp(0.2 * demands[:, None] - 0.1 * costs).ravel()[shocks]
    rewards = (margins * np.sqrt(capital + 1) - 0.025 * capital)[:, None] - 0.002 * moves**2

    @jax.jit
    @jax.value_and_grad
    def worth(chains, after, rewards):
        firm = jm.MDP(jm.PostDecision(after, jm.Kronecker(1000, *chains)), rewards)
        return jm.solve(firm, 0.95).values.mean()

    start = time.perf_counter()
    value, slopes = jax.block_until_ready(worth((demand_chain, cost_chain), after, rewards))
    norms = " and ".join(f"{np.linalg.norm(slope):.2f}" for slope in slopes)
    print(f"Mean value {value:.4f}, whose gradients in the two chains have norms {norms}")
    print(f"{time.perf_counter() - start:.0f} s with compilation, {peak_megabytes():,.0f} MB")


if __name__ == "__main__":
    million_states()
