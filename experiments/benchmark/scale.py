"""Time and peak memory on large models, each in a process of its own.

Run `python -m experiments.benchmark.scale`. The largest take minutes, so you may name a few.
"""

import argparse
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import jax

import jaxmdp as jm
from experiments.benchmark.timing import duration, peak_megabytes

MODELS = {
    "1e4": partial(jm.examples.garnet, 10**4, 4, 5, sparse=True),
    "1e5": partial(jm.examples.garnet, 10**5, 4, 5, sparse=True),
    "1e6": partial(jm.examples.garnet, 10**6, 4, 5, sparse=True),
    "1e7": partial(jm.examples.garnet, 10**7, 4, 5, sparse=True),
    "inventory": partial(jm.examples.inventory, life=5, lead=2),
}


def timed(call):
    start = time.perf_counter()
    result = jax.block_until_ready(call())
    return result, duration(time.perf_counter() - start)


def warm(call):
    jax.block_until_ready(call())
    return timed(call)


def run(name: str) -> str:
    jax.config.update("jax_enable_x64", True)
    mdp, building = timed(MODELS[name])
    if name == "inventory":
        times = [timed(lambda: jm.solve(mdp, 0.99, tol=1e-4))[1], "", ""]
    else:
        policy, solving = warm(lambda: jm.solve(mdp, 0.99).policy)
        gradient = jax.jit(jax.grad(lambda policy, mdp: jm.expected_return(mdp, 0.99, policy)))
        others = partial(jm.values, mdp, 0.99, policy), partial(gradient, policy, mdp)
        times = [solving, *(warm(call)[1] for call in others)]
    cells = [f"{mdp.num_states:,}", building, *times, f"{peak_megabytes():,.0f} MB"]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(MODELS)}")
    print("| States | Build | `solve` | `values` | Gradient | Peak memory |\n" + "|---" * 6 + "|")
    for name in parser.parse_args().names or MODELS:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            print(pool.submit(run, name).result(), flush=True)


if __name__ == "__main__":
    main()
