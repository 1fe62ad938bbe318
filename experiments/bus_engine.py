# %% [markdown]
# # Rust's bus engines
#
# Rust (1987) estimated what it costs to maintain and to replace a bus engine from when a
# superintendent chose to replace them. The choices follow the soft-optimal policy at temperature 1,
# so their likelihood is a function of `jm.solve`, and JAX supplies its gradient and its Hessian.

# %%
from pathlib import Path

import jax
import matplotlib.pyplot as plt
import numpy as np
import scipy.optimize

import jaxmdp as jm

jax.config.update("jax_enable_x64", True)
folder = Path("." if Path.cwd().name == "experiments" else "experiments")
(folder / "figures").mkdir(parents=True, exist_ok=True)

lines = (folder / "data/bus_engine_counts.csv").read_text(encoding="utf-8").splitlines()
counts = np.loadtxt([line for line in lines if line[:1].isdigit()], delimiter=",")[:, 1:]
kept, replaced = counts.T


# %%
def log_policy(costs):
    return jm.solve(jm.examples.bus_engine(*costs), 0.9999, temperature=1.0).log_policy


def negative_log_likelihood(costs):
    return -(counts * log_policy(costs)).sum()


hessian = jax.jit(jax.hessian(negative_log_likelihood))
fit = scipy.optimize.minimize(
    jax.jit(jax.value_and_grad(negative_log_likelihood)),
    x0=[5.0, 1.0],
    jac=True,
    hess=hessian,
    method="trust-exact",
)
if not fit.success:
    raise RuntimeError(fit.message)
std_errors = np.sqrt(np.diag(np.linalg.inv(hessian(fit.x))))

print(f"From {counts.sum():,.0f} monthly choices, at γ = 0.9999:")
print(f"  replacement cost RC = {fit.x[0]:.3f} (standard error {std_errors[0]:.3f})")
print(f"  maintenance cost θ = {fit.x[1]:.3f} (standard error {std_errors[1]:.3f})")
print(f"  negative log-likelihood {fit.fun:.3f}")

# %% [markdown]
# Replacements are rare, so the observed rates are pooled over ten bins of mileage.

# %%
bins = np.arange(len(counts))
months, events, total_mileage = (
    column.reshape(-1, 10).sum(axis=1)
    for column in (kept + replaced, replaced, bins * (kept + replaced))
)
seen = months > 0
rates = events[seen] / months[seen]
noise = np.sqrt(rates * (1 - rates) / months[seen])

figure, ax = plt.subplots(figsize=(6.4, 4), layout="constrained")
ax.plot(bins, np.exp(jax.jit(log_policy)(fit.x)[:, 1]), label="fitted policy")
centres = total_mileage[seen] / months[seen]
ax.errorbar(centres, rates, noise, fmt="o", capsize=3, label="observed ± 1 standard error")
ax.set(xlabel="mileage bin", ylabel="chance of replacement in a month")
ax.set_title(f"RC = {fit.x[0]:.3f}, θ = {fit.x[1]:.3f}")
ax.legend()
figure.savefig(folder / "figures/bus_engine.png")
