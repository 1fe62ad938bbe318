"""Sparse chains beside SciPy: its sparse LU, or BiCGSTAB where that would fill in.

Run `python -m experiments.benchmark.sparse`. A ratio over 1 means that jaxmdp is the faster.
"""

import argparse
import math
from functools import partial

import jax
import numpy as np
import scipy.sparse
from scipy.sparse.linalg import bicgstab, splu, spsolve

import jaxmdp as jm
from experiments.benchmark import models
from experiments.benchmark.timing import comparison, measure


def chains(size: int, seed: int) -> dict[str, scipy.sparse.csr_array]:
    def under_first_action(mdp):
        return scipy.sparse.csr_array(models.as_scipy(mdp)[:: mdp.num_actions])

    grid = models.as_scipy(models.slippery_grid(math.isqrt(size), seed, sparse=True))
    forward = scipy.sparse.eye_array(size, k=1) + scipy.sparse.eye_array(size, k=1 - size)
    return {
        "mixing": under_first_action(jm.examples.garnet(size, 1, 5, seed=seed, sparse=True)),
        "grid": scipy.sparse.csr_array(sum(grid[action::4] for action in range(4)) / 4),
        "walk": scipy.sparse.csr_array(0.6 * forward + 0.4 * forward.T),
        "periodic": scipy.sparse.csr_array(forward),
    }


def with_scipy(matrix, rhs, gamma: float, *, fills_in: bool) -> np.ndarray:
    system = scipy.sparse.eye_array(len(rhs)) - gamma * matrix
    if fills_in:
        return bicgstab(system, rhs, rtol=1e-9 * (1 - gamma))[0]
    return spsolve(system.tocsc(), rhs)


def survey(size: int, seed: int) -> None:
    matrices = chains(size, seed)
    print(f"\n| {size:,} states | {' | '.join(matrices)} |\n|{'---|' * (len(matrices) + 1)}")
    for function in (jm.values, jm.state_occupancy):
        for gamma in (0.99, 0.9999):
            cells = []
            for kind, matrix in matrices.items():
                random = np.random.default_rng(seed).dirichlet(np.ones(matrix.shape[0]))
                mine = measure(
                    partial(function, jm.MRP(matrix, random, initial=random), gamma), 0.2
                )
                given = (
                    (matrix, random) if function is jm.values else (matrix.T, (1 - gamma) * random)
                )
                other = measure(partial(with_scipy, *given, gamma, fills_in=kind == "mixing"), 0.2)
                cells.append(comparison(mine, other, 1e-7))
            print(f"| {function.__name__}, γ = {gamma} | {' | '.join(cells)} |", flush=True)


def survey_goal(size: int) -> None:
    """An open grid with one goal, whose values and visits span up to 300 orders of magnitude."""
    side = math.isqrt(size)
    layout = ["S" + "." * (side - 1), *["." * side] * (side - 2), "." * (side - 1) + "G"]
    mdp = jm.examples.gridworld(layout, slip=0.2)
    rows, policy = models.as_scipy(mdp), jax.numpy.full((mdp.num_states, 4), 0.25)
    chain = sum(rows[action::4] for action in range(4)) / 4
    sides = np.array(mdp.rewards).mean(axis=1), np.array(mdp.initial)
    ours = jm.values, partial(jm.state_occupancy, normalize=False)
    cells = []
    for function, rhs, transpose in zip(ours, sides, "NT", strict=True):
        for gamma in (0.9, 0.9999):
            system = (scipy.sparse.eye_array(len(rhs)) - gamma * chain).tocsc()
            mine = measure(partial(function, mdp, gamma, policy), 0.3)
            other = measure(lambda s=system, b=rhs, t=transpose: splu(s).solve(b, t), 0.3)
            cells.append(comparison(mine, other, 1e-7))
    print(f"| {mdp.num_states:,} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, nargs="+", default=[900, 10_000, 90_000])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--goal", action="store_true", help="time grids with a single reward")
    options = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    if options.goal:
        print(
            "| States | Values, γ = 0.9 | 0.9999 | Occupancy, γ = 0.9 | 0.9999 |\n"
            + "|---" * 5
            + "|"
        )
    for size in options.sizes:
        survey_goal(size) if options.goal else survey(size, options.seed)


if __name__ == "__main__":
    main()
