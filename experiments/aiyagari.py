# %% [markdown]
# # An Aiyagari economy
#
# In Aiyagari (1994), households save against shocks to their income, and a firm rents their savings
# as capital. The interest rate clears that market. With a little noise in each choice, the supply
# of capital is a smooth function of the rate, through `jm.solve` and `jm.stationary_distribution`.
# So JAX supplies its slope, and Newton's method finds the equilibrium.

# %%
from pathlib import Path

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np

import jaxmdp as jm

jax.config.update("jax_enable_x64", True)
folder = Path("." if Path.cwd().name == "experiments" else "experiments")
(folder / "figures").mkdir(parents=True, exist_ok=True)

PATIENCE, CAPITAL_SHARE, DEPRECIATION, TEMPERATURE = 0.96, 0.36, 0.08, 0.002
assets, incomes = np.linspace(0, 40, 200), np.array([0.4, 1.0, 1.6])
income_chain = np.array([[0.9, 0.1, 0.0], [0.05, 0.9, 0.05], [0.0, 0.1, 0.9]])

# %% [markdown]
# A state is a pair (assets, income), and an action is next year's assets. It leads to the pair
# (next assets, income), from which only the income moves. Mean income is 1, so labour is too.

# %%
held, income_index = (grid.ravel() for grid in np.meshgrid(assets, range(3), indexing="ij"))
after = np.arange(len(assets)) * len(incomes) + income_index[:, None]
transitions = jm.PostDecision(after, jm.Kronecker(len(assets), income_chain))


def demand(rate):
    """The capital at which its marginal product pays for interest and depreciation."""
    return (CAPITAL_SHARE / (rate + DEPRECIATION)) ** (1 / (1 - CAPITAL_SHARE))


def population(rate):
    wage = (1 - CAPITAL_SHARE) * demand(rate) ** CAPITAL_SHARE
    eaten = ((1 + rate) * held + wage * incomes[income_index])[:, None] - assets
    utility = jnp.where(eaten > 0, jnp.log(jnp.where(eaten > 0, eaten, 1)), -jnp.inf)
    household = jm.MDP(transitions, utility)
    policy = jm.solve(household, PATIENCE, temperature=TEMPERATURE).policy
    return jm.stationary_distribution(household, policy)


@jax.jit
def market(rate):
    """The logarithm of supply over demand, its slope in the rate, and the population."""

    def excess(rate):
        shares = population(rate)
        return jnp.log(shares @ held / demand(rate)), shares

    return jax.jvp(excess, (rate,), (1.0,), has_aux=True)


# %%
rate, visited = 0.035, []
for _ in range(10):
    gap, slope, shares = market(rate)
    visited.append(abs(float(gap)))
    print(f"r = {rate:.10f}: log(supply / demand) = {gap:+.1e}")
    if abs(gap) < 1e-8:
        break
    rate -= float(gap / slope)
else:
    raise RuntimeError("Newton's method did not converge.")

step = 1e-6
difference = (market(rate + step)[0] - market(rate - step)[0]) / (2 * step)
print(f"The market clears at {100 * rate:.3f}% after {len(visited) - 1} Newton steps.")
print(f"  capital is {shares @ held:.3f}, and the rate without risk {100 / PATIENCE - 100:.3f}%")
print(f"  slope by autodiff {slope:.5f}, and by finite differences {difference:.5f}")

# %%
figure, (left, right) = plt.subplots(1, 2, figsize=(9, 3.6), layout="constrained")
left.semilogy(visited, "o-")
left.set(xlabel="Newton step", ylabel="|log(supply / demand)|", xticks=range(len(visited)))
right.stackplot(assets, shares.reshape(-1, 3).T, labels=[f"income {level}" for level in incomes])
right.set(xlabel="assets", ylabel="share of households", title=f"r = {100 * rate:.3f}%")
right.legend()
figure.savefig(folder / "figures/aiyagari.png")
