"""The calls that cannot be traced: building and importing models, frames, and the discount path.

Run `python -m experiments.benchmark.building`. A ratio over 1 means that jaxmdp is the faster.
"""

import argparse
import math
from collections.abc import Callable, Iterator

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import scipy.sparse
from gymnasium.envs.toy_text.frozen_lake import generate_random_map

import jaxmdp as jm
from experiments.benchmark import models, plain
from experiments.benchmark.timing import comparison, measure

Contest = tuple[str, Callable, Callable]
"""A name, our call and the plain one. Both give an array by which to compare them."""

_MOST_DENSE_STATES = 3000
_MOST_PATH_STATES = 100
_MOST_LAKE_STATES = 100_000


def checked(probabilities, *others):
    assert probabilities.min() >= 0 and np.allclose(probabilities.sum(axis=-1), 1)
    return jax.block_until_ready([jnp.array(array) for array in (probabilities, *others)])[-1]


def from_matrix(matrix, rewards):
    assert matrix.data.min() >= 0 and np.allclose(matrix.sum(axis=1), 1)
    entries = matrix.tocoo()
    return jax.block_until_ready([*map(jnp.array, (entries.data, *entries.coords, rewards))])[-1]


def from_frame(frame):
    states, labels = pd.factorize(pd.concat([frame.state, frame.next_state]), sort=True)
    actions, names = pd.factorize(frame.action, sort=True)
    pairs = states[: len(frame)] * len(names) + actions
    matrix = scipy.sparse.csr_array((frame.probability, (pairs, states[len(frame) :])))
    rewards = np.bincount(pairs, frame.probability * frame.reward).reshape(len(labels), -1)
    return from_matrix(matrix, rewards)


def from_lake(env):
    table = env.unwrapped.P
    rows = [(s, a, *edge[:3]) for s in table for a in table[s] for edge in table[s][a]]
    columns = "state", "action", "probability", "next_state", "reward"
    return from_frame(pd.DataFrame(rows, columns=columns))


@jax.jit
def scanned_optima(transitions, rewards, gammas):
    return jax.lax.map(lambda g: plain.policy_iteration(transitions, rewards, g, None), gammas)


def contests(size: int, seed: int) -> Iterator[Contest]:
    mdp = jm.examples.garnet(size, 4, 5, seed=seed, sparse=True)
    rewards, matrix = np.array(mdp.rewards), models.as_scipy(mdp)
    table = jax.tree.map(np.array, mdp.transitions)
    yield (
        "MDP of a Sparse",
        lambda: jm.MDP(table, rewards).rewards,
        lambda: checked(table.probabilities, table.next_states, rewards),
    )
    yield (
        "MDP of a SciPy matrix",
        lambda: jm.MDP(matrix, rewards).rewards,
        lambda: from_matrix(matrix, rewards),
    )
    entries, names = matrix.tocoo(), np.array([f"s{state:08}" for state in range(size)])
    numbered = pd.DataFrame({"state": entries.row // 4, "action": entries.row % 4}).assign(
        next_state=entries.col, probability=entries.data, reward=rewards.ravel()[entries.row]
    )
    named = numbered.assign(state=names[numbered.state], next_state=names[numbered.next_state])
    for kind, frame in {"numbers": numbered, "text": named}.items():
        yield (
            f"from_table, {kind}",
            lambda frame=frame: jm.from_table(**frame).rewards,
            lambda frame=frame: from_frame(frame),
        )
    yield (
        "to_frame",
        lambda: jm.to_frame(mdp, mdp.rewards).to_numpy,
        lambda: pd.DataFrame(np.array(mdp.rewards)).to_numpy,
    )
    if size <= _MOST_LAKE_STATES:
        env = gymnasium.make("FrozenLake-v1", desc=generate_random_map(math.isqrt(size), 0.9, seed))
        yield "from_gymnasium", lambda: jm.from_gymnasium(env).rewards, lambda: from_lake(env)
    if size <= _MOST_DENSE_STATES:
        dense = matrix.toarray().reshape(size, 4, size)
        yield "dense MDP", lambda: jm.MDP(dense, rewards).rewards, lambda: checked(dense, rewards)
    if size <= _MOST_PATH_STATES:
        small, gammas = jm.MDP(dense, rewards), models.gamma_grid(1000)

        def path() -> Callable:
            found = jm.discount_path(small)
            actions = found.actions[np.searchsorted(found.breakpoints, gammas)]
            return lambda: jax.vmap(jm.values, (None, 0, 0))(small, gammas, actions)

        yield "discount_path, or 1,000 solves", path, lambda: scanned_optima(dense, rewards, gammas)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, nargs="+", default=[16, 100, 2000, 100_000])
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    for size in options.sizes:
        print(f"\n| {size:,} states | jaxmdp |\n|---|---|")
        for name, ours, theirs in contests(size, options.seed):
            cell = comparison(measure(ours), measure(theirs), 1e-7)
            print(f"| {name} | {cell} |", flush=True)


if __name__ == "__main__":
    main()
