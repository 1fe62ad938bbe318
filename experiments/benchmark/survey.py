"""Look for slow corners: many sizes, chains and transforms, each beside the obvious plain JAX.

Run `python -m experiments.benchmark.survey`. A ratio over 1 means that jaxmdp is the faster.
"""

import argparse
import re
from collections.abc import Callable, Iterator
from functools import partial
from math import prod
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxmdp as jm
from experiments.benchmark import models
from experiments.benchmark.pairs import PAIRS, Pair
from experiments.benchmark.rows import jitted
from experiments.benchmark.timing import comparison, duration, measure

_MOST_WORK = 2 * 10**10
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


class Call(NamedTuple):
    """One way to call a pair. It is under a `vmap` for each of the `batch`, outermost first."""

    name: str
    pair: Pair
    batch: dict[str, int]
    is_jitted: bool = True

    def bind(self, mdp: jm.MDP, mixing: jm.MDP, seed: int) -> tuple[Callable, Callable]:
        """Our call and theirs. In a batch of models, the last is `mdp` and the rest mix fast."""
        ours, theirs, batch = self.pair.ours, self.pair.theirs, self.batch
        for axis in reversed(batch):
            axes = tuple(0 if name == axis else None for name in ("models", "gammas", "policies"))
            ours, theirs = jax.vmap(ours, axes), jax.vmap(theirs, (axes[0], *axes))
        gamma = models.gamma_grid(batch["gammas"]) if "gammas" in batch else 0.99
        policies = jax.device_put(models.random_policies(mdp, batch.get("policies", 1), seed))
        rest = gamma, policies if "policies" in batch else policies[0]
        if "models" in batch:
            members = [mixing] * (batch["models"] - 1) + [mdp]
            mdp = jax.tree.map(lambda *leaves: jnp.stack(leaves), *members)
        prepare = jitted if self.is_jitted else partial
        return prepare(ours, mdp, *rest), prepare(theirs, mdp.transitions, mdp.rewards, *rest)


def calls(size: int, counts: list[int]) -> Iterator[Call]:
    for name, pair in PAIRS.items():
        yield Call(f"{name}, eager", pair, {}, is_jitted=False)
        if not pair.is_traceable:
            continue
        batches = [{}] + [{axis: count} for count in counts for axis in pair.uses]
        if counts:
            batches += [{"models": 10}] + [{"policies": 10, "gammas": 10}] * (len(pair.uses) > 1)
        for batch in batches:
            if not batch or pair.solves * prod(batch.values()) * max(size, 40) ** 3 <= _MOST_WORK:
                label = " × ".join(f"{count:,} {axis}" for axis, count in batch.items())
                yield Call(f"{name}, {label or 'jit'}", pair, batch)


def survey(size: int, options: argparse.Namespace) -> None:
    mdps = chain_models(size, options.seed)
    print(f"\n| {size:,} states | First call | {' | '.join(mdps)} |\n|{'---|' * (len(mdps) + 2)}")
    for call in calls(size, options.batches):
        if not re.search(options.only, call.name):
            continue
        cells, firsts = dict.fromkeys(mdps, ""), []
        agreement = max(call.pair.agreement, 2e-3 if options.float32 else 1e-7)
        for kind in (kind for kind in mdps if kind not in call.pair.unfit):
            ours, theirs = call.bind(mdps[kind], mdps["mixing"], options.seed)
            mine, other = measure(ours, 0.05), measure(theirs, 0.05)
            cells[kind] = comparison(mine, other, agreement)
            firsts.append(f"{duration(mine.first)} against {duration(other.first)}")
        print(f"| {call.name} | {firsts[0]} | {' | '.join(cells.values())} |", flush=True)
        jax.clear_caches()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="?", default="", help="a regular expression for names")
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
