# %% [markdown]
# # Four policy gradients on 100 random models
#
# Each method takes plain steps from the uniform policy. Its learning rate is scaled so that a step
# is about one advantage long at any γ. Each run is measured against its own optimum, which for the
# entropy-regularised method is the soft one.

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

num_states, steps, temperature, gammas = 8, 300, 0.1, [0.5, 0.9, 0.99]
keys = jax.random.split(jax.random.key(0), 100)
models = jax.vmap(lambda key: jm.examples.garnet(num_states, 3, 3, seed=key))(keys)
methods = {
    "softmax": {},
    "projected": {"projected": True},
    "natural": {"natural": True},
    "entropy-regularised": {"objective": jm.objectives.entropy_regularized(temperature)},
}


# %%
def history(options, mdp, gamma):
    # Only the natural gradient is not weighted by the occupancy, which is about 1 / S.
    rate = (1 - gamma) * (1 if "natural" in options else num_states)
    return jm.optimize_policy(mdp, gamma, steps=steps, optimizer=optax.sgd(rate), **options).history


def optimum(mdp, gamma, temperature=None):
    return mdp.initial @ jm.solve(mdp, gamma, temperature=temperature).values


hard, soft = (
    jm.sweep(models, gammas, of=partial(optimum, temperature=t)) for t in (None, temperature)
)
optima = {name: np.asarray(soft if "objective" in methods[name] else hard) for name in methods}
runs = {
    name: np.asarray(jm.sweep(models, gammas, of=partial(history, methods[name])))
    for name in methods
}

print(f"The median gap to the optimum after {steps} steps, as a share of it, at γ = {gammas}")
for name in methods:
    shares = np.median(abs(1 - runs[name][..., -1] / optima[name]), axis=0)
    print(f"  {name + ':':<22}" + "".join(f"{share:10.1e}" for share in shares))

# %%
figure, panels = plt.subplots(1, len(gammas), figsize=(13, 4), sharey=True, layout="constrained")
for index, (gamma, ax) in enumerate(zip(gammas, panels, strict=True)):
    curves, best = ({name: each[name][:, index] for name in methods} for each in (runs, optima))
    jm.plot.optimization(curves, optimum=best, gap=True, band=0.8, ax=ax)
    ax.set(title=f"γ = {gamma}", xscale="log", xlim=(1, steps), ylim=(1e-10, 1e2))
    ax.label_outer()
    ax.get_legend().set_visible(index == 0)
figure.savefig(figures / "random_models.png")
