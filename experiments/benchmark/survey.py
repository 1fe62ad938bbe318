"""Look for slow corners: many sizes, chains and transforms, each beside the obvious plain JAX.

Run `python -m experiments.benchmark.survey`. A ratio over 1 means that jaxmdp is the faster.
"""

import argparse
from collections.abc import Iterator
from functools import partial

import jax
import numpy as np

import jaxmdp as jm
from experiments.benchmark import models, plain
from experiments.benchmark.rows import jitted
from experiments.benchmark.timing import comparison, duration, measure

_MOST_WORK = 10**11
"""Batches whose plain solves would take more than this many S³ are left out."""


def chain_models(size: int, seed: int) -> dict[str, jm.MDP]:
    """Dense models of one shape, so that they share compiled code."""
    mixing = jm.examples.garnet(size, 4, min(size, 5), seed=seed)
    states, rewards = np.arange(size), np.asarray(mixing.rewards)
    eye, transitions = np.eye(size), np.asarray(mixing.transitions)
    steps = np.add.outer(states, [1, -1, 1, 0])
    within_half = transitions * (states[:, None, None] % 2 == states % 2) + 0.01 * eye[:, None]
    ends = states < max(1, size // 30)
    return {
        "mixing": mixing,
        "slow": jm.MDP(0.8 * eye[steps.clip(0, size - 1)] + 0.2 * eye[:, None], rewards),
        "periodic": jm.MDP(np.repeat(eye[(states + 1) % size, None], 4, axis=1), rewards),
        "multichain": jm.MDP(within_half / within_half.sum(axis=-1, keepdims=True), rewards),
        "episodic": jm.MDP(
            np.where(ends[:, None, None], eye[:, None], transitions), rewards * ~ends[:, None]
        ),
    }


def optimal_values(mdp, gamma, _, **options):
    return jm.solve(mdp, gamma, **options).values


def finite(function):
    return partial(function, horizon=50)


PAIRS = {
    "values": (jm.values, plain.values),
    "occupancy": (jm.occupancy, plain.occupancy),
    "gradient": (jax.grad(jm.expected_return, 2), jax.grad(plain.expected_return, 3)),
    "advantages": (jm.advantages, plain.advantages),
    "successor matrix": (jm.successor_matrix, plain.successor_matrix),
    "backup": (lambda m, gamma, policy: jm.backup(m, gamma, m.rewards[:, 0], policy), plain.backup),
    "finite values": (finite(jm.values), finite(plain.finite_values)),
    "distributions": (
        lambda mdp, _, policy: finite(jm.state_distribution)(mdp, policy),
        finite(plain.state_distribution),
    ),
    "solve": (optimal_values, plain.policy_iteration),
    "soft solve": (partial(optimal_values, temperature=1.0), plain.soft_policy_iteration),
    "finite solve": (finite(optimal_values), finite(plain.backward_induction)),
}
"""Ours takes (model, γ, policy), and theirs (P, r, γ, policy)."""


def calls(size: int, batches: list[int]) -> Iterator[tuple]:
    """(name, ours, theirs, gammas, policies, is jitted). None means that one is not batched."""
    for name, (ours, theirs) in PAIRS.items():
        yield f"{name}, eager", ours, theirs, None, None, False
        yield f"{name}, jit", ours, theirs, None, None, True
        weight = 20 if "solve" in name else 1
        for count in (n for n in batches if weight * n * max(size, 40) ** 3 <= _MOST_WORK // 8):
            mapped = jax.vmap(ours, (None, 0, None)), jax.vmap(theirs, (None, None, 0, None))
            yield f"{name}, {count:,} gammas", *mapped, count, None, True
            if "solve" not in name:
                mapped = jax.vmap(ours, (None, None, 0)), jax.vmap(theirs, (None, None, None, 0))
                yield f"{name}, {count:,} policies", *mapped, None, count, True


def survey(size: int, options: argparse.Namespace) -> None:
    mdps = chain_models(size, options.seed)
    print(f"\n| {size:,} states | First call | {' | '.join(mdps)} |\n|{'---|' * (len(mdps) + 2)}")
    for name, ours, theirs, num_gammas, num_policies, is_jitted in calls(size, options.batches):
        if not any(part in name for part in options.only or [""]):
            continue
        gamma = 0.99 if num_gammas is None else models.gamma_grid(num_gammas)
        policies = jax.device_put(
            models.random_policies(mdps["mixing"], num_policies or 1, options.seed)
        )
        rest, prepare = (
            (gamma, policies if num_policies else policies[0]),
            jitted if is_jitted else partial,
        )
        cells, firsts = [], []
        for mdp in mdps.values():
            mine = measure(prepare(ours, mdp, *rest), 0.05)
            other = measure(prepare(theirs, mdp.transitions, mdp.rewards, *rest), 0.05)
            cells.append(comparison(mine, other, 2e-3 if options.float32 else 1e-7))
            firsts.append(mine.first)
        print(f"| {name} | {duration(firsts[0])} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="run the calls whose names contain any of these")
    parser.add_argument("--sizes", type=int, nargs="+", default=[5, 16, 17, 64, 255, 256, 1000])
    parser.add_argument("--batches", type=int, nargs="*", default=[1, 10, 10_000])
    parser.add_argument("--float32", action="store_true")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    jax.config.update("jax_enable_x64", not options.float32)
    for size in options.sizes:
        survey(size, options)


if __name__ == "__main__":
    main()
