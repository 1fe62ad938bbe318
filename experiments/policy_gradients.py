# %% [markdown]
# # Four policy gradients on the exploration chain
#
# Only the far end of a 20-state chain pays, and three of the four actions step back. The uniform
# policy almost never gets there, so its gradient is tiny. Each method is one run, vmapped over γ.
# The entropy-regularised one uses Adam too.

# %%
from functools import partial
from pathlib import Path

import jax
import matplotlib.pyplot as plt
import numpy as np
import optax

import jaxmdp as jm

jax.config.update("jax_enable_x64", True)
figures = Path("figures" if Path.cwd().name == "experiments" else "experiments/figures")
figures.mkdir(parents=True, exist_ok=True)

chain = jm.examples.exploration_chain(20)
gammas = np.array([0.8, 0.9, 0.99])
steps = 1000
methods = {
    "plain": {"optimizer": optax.sgd(1.0)},
    "Adam": {"optimizer": optax.adam(0.1)},
    "entropy-regularised": {
        "optimizer": optax.adam(0.1),
        "objective": jm.objectives.entropy_regularized(0.01),
    },
    "natural": {"optimizer": optax.sgd(1.0), "natural": True},
}


# %%
def returns_along(options, gamma):
    """The plain expected return at each step, whatever the method maximises."""
    if "objective" not in options:
        return jm.optimize_policy(chain, gamma, steps=steps, **options).history
    record = partial(jm.expected_return, chain, gamma)
    return jm.optimize_policy(chain, gamma, steps=steps, record=record, **options).records


best = np.array([[jm.solve(chain, gamma).values[0]] for gamma in gammas])
shares = {
    name: np.asarray(jax.jit(jax.vmap(partial(returns_along, options)))(gammas)) / best
    for name, options in methods.items()
}

print(f"Steps to reach 90% of the optimal return, or the share reached after {steps:,}")
print(" " * 22 + "".join(f"{f'γ = {gamma}':>16}" for gamma in gammas))
for name, runs in shares.items():
    cells = [
        f"{(run >= 0.9).argmax()} steps" if run.max() >= 0.9 else f"only {run[-1]:.1e}"
        for run in runs
    ]
    print(f"  {name:<20}" + "".join(f"{cell:>16}" for cell in cells))

# %%
figure, panels = plt.subplots(1, len(gammas), figsize=(12, 3.8), sharey=True, layout="constrained")
for index, (gamma, ax) in enumerate(zip(gammas, panels, strict=True)):
    jm.plot.optimization({name: runs[index] for name, runs in shares.items()}, optimum=1, ax=ax)
    ax.set(title=f"γ = {gamma}", xscale="symlog", xlim=(0, steps), yscale="log", ylabel="")
    ax.get_legend().set_visible(index == 0)
panels[0].set_ylabel("share of the optimal return")
figure.savefig(figures / "policy_gradients.png")
