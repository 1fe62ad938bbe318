"""The main kernels beside the hardware's rates. Run `python -m experiments.benchmark.kernels`."""

import jax
import jax.numpy as jnp

import jaxmdp as jm
from experiments.benchmark.rows import jitted
from experiments.benchmark.timing import measure


def rate(amount: float, function, *arguments) -> float:
    """Billions of `amount` in a second."""
    return amount / measure(jitted(function, *arguments)).warm / 1e9


def main() -> None:
    jax.config.update("jax_enable_x64", True)
    long, square = jnp.ones(2**25), jnp.ones((2000, 2000))
    bandwidth = rate(long.nbytes, jnp.sum, long)
    arithmetic = rate(2 * 2000**3, jnp.matmul, square, square)
    print(
        f"A sum reads {bandwidth:.0f} GB/s, and a matrix product reaches {arithmetic:.0f} GFLOP/s."
    )

    def backup(mdp, values):
        return jm.optimal_backup(mdp, 0.99, values)

    def report(name: str, reached: float, peak: float, unit: str) -> None:
        print(f"| {name} | {reached:.0f} {unit} | {reached / peak:.0%} |")

    print("\n| Kernel | Rate | Share of that |\n|---|---|---|")
    for name, mdp in {
        "Dense backup, Garnet(2000, 8, 5)": jm.examples.garnet(2000, 8, 5),
        "Sparse backup, Garnet(100000, 10, 10)": jm.examples.garnet(10**5, 10, 10, sparse=True),
    }.items():
        stored = sum(leaf.nbytes for leaf in jax.tree.leaves(mdp.transitions))
        report(name, rate(stored, backup, mdp, jnp.ones(mdp.num_states)), bandwidth, "GB/s")
    batch = jax.vmap(backup, (None, 0)), jm.examples.garnet(1000, 4, 5), jnp.ones((64, 1000))
    report("64 dense backups at once", rate(2 * 64 * 4 * 1000**2, *batch), arithmetic, "GFLOP/s")
    rewards = jnp.ones((1000, 4096))
    report(
        "Returns, 1,000 × 4,096",
        rate(2 * rewards.nbytes, jm.returns, rewards, 0.99),
        bandwidth,
        "GB/s",
    )


if __name__ == "__main__":
    main()
