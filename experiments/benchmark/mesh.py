"""Each call that takes a mesh, on one device and split over all of them.

Run `python -m experiments.benchmark.mesh`. A ratio over 1 means that the mesh is the faster.
"""

import argparse
from functools import partial

import jax

import jaxmdp as jm
from experiments.benchmark import models
from experiments.benchmark.timing import comparison, duration, measure


def calls(seed: int) -> dict:
    dense = jm.examples.garnet(200, 4, 5, seed=seed)
    sparse = jm.examples.garnet(1_000_000, 4, 5, seed=seed, sparse=True)
    policies = models.random_policies(dense, 256, seed)
    sample = partial(jm.monte_carlo, jax.random.key(seed), episodes=10_000, horizon=50)
    return {
        "sweep, 256 policies × 64 gammas, 200 states": partial(
            jm.sweep, dense, models.gamma_grid(64), policies
        ),
        "monte_carlo, 10⁸ steps": lambda mesh: sample(dense, 0.9, policies[0], mesh=mesh).values,
        "solve, 10⁶ sparse states": lambda mesh: jm.solve(sparse, 0.99, mesh=mesh).values,
        "values, 10⁶ sparse states": partial(jm.values, sparse, 0.99, sparse.rewards.argmax(1)),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cpu-devices", type=int, default=2)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_num_cpu_devices", options.cpu_devices)
    mesh = jax.make_mesh((jax.device_count(),), ("devices",))
    print(f"| Call | One device | {mesh.size} devices |\n|---|---|---|")
    for name, call in calls(options.seed).items():
        alone, split = (measure(partial(call, mesh=each), 2) for each in (None, mesh))
        print(f"| {name} | {duration(alone.warm)} | {comparison(split, alone, 1e-8)} |", flush=True)


if __name__ == "__main__":
    main()
