"""The groups that run only when named: what compiling, building, size and splitting cost."""

import contextlib
import io
import json
import os
from functools import partial
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse

import jaxmdp as jm
from experiments.benchmark import models, plain
from experiments.benchmark.races import states
from experiments.benchmark.row import Peer, Row, jitted, ready
from experiments.benchmark.timing import measure


class Machine(NamedTuple):
    description: str
    peaks: dict[str, float]
    """Operations ("FLOP") each second in a matrix product, and bytes ("B") in a sum."""


def machine(is_quick: bool) -> Machine:
    side, budget = (64, 0.01) if is_quick else (2048, 1)
    square, long = np.ones((side, side)), np.ones(8 * side**2)
    peaks = {
        "FLOP": 2 * side**3 / measure(jitted(jnp.matmul, square, square), budget).seconds,
        "B": long.nbytes / measure(jitted(jnp.sum, long), budget).seconds,
    }
    device = jax.devices()[0].device_kind
    return Machine(f"jax {jax.__version__} on {device}, {os.cpu_count()} cores", peaks)


def first_call(kind, size, draw):
    mdp = models.garnet(draw.size(size), draw.random)
    [policy] = models.policies(mdp, 1, draw.random)
    ours, theirs = {
        "values": (lambda m, _, p: jm.values(m, 0.99, p), plain.values),
        "values, traced γ": (jm.values, plain.values),
        "Swept gradient": (jax.grad(jm.expected_return, 2), jax.grad(plain.expected_return, 3)),
        "Swept solve": (lambda m, gamma, _: jm.solve(m, gamma).values, plain.optimal_values),
    }[kind]
    gamma = 0.99
    if kind.startswith("Swept"):
        ours, theirs = jax.vmap(ours, (None, 0, None)), jax.vmap(theirs, (None, None, 0, None))
        gamma = models.gammas(8)
    rival = Peer(partial(jitted, theirs, mdp.transitions, mdp.rewards, gamma, policy))
    ours = jitted(ours, mdp, gamma, policy)
    yield Row(states(mdp), ours, {"plain JAX": rival}, floor=1e-12, is_cold=True)


def tutorial(_):
    """Each cell of the notebook after its imports, named by its id, in its own float32."""
    os.environ["MPLBACKEND"] = "Agg"
    jax.config.update("jax_enable_x64", False)
    notebook = json.loads((Path(__file__).parents[1] / "tutorial.ipynb").read_text("utf-8"))
    imports, *cells = (cell for cell in notebook["cells"] if cell["cell_type"] == "code")
    names = {}

    def execute(cell):
        with contextlib.redirect_stdout(io.StringIO()):
            exec("".join(cell["source"]), names)
        jax.block_until_ready(jax.live_arrays())

    execute(imports)
    for cell in cells:
        yield Row("", partial(execute, cell), is_cold=True, step=cell["id"].replace("-", " "))


def building(size, draw):
    """The peers check that each row is a distribution, and put the arrays on the device."""
    import pandas as pd

    table = models.Table.of(models.garnet(draw.size(size), draw.random, sparse=True))
    matrix, size = table.matrix(), f"{table.probabilities.size:,} transitions"
    entries = matrix.tocoo()
    frame = pd.DataFrame({"state": entries.row // 4, "action": entries.row % 4}).assign(
        next_state=entries.col, probability=entries.data, reward=table.rewards.ravel()[entries.row]
    )

    def from_matrix(matrix, rewards):
        assert matrix.data.min() >= 0 and np.allclose(matrix.sum(axis=1), 1)
        arrays = matrix.data, matrix.indices, matrix.indptr, rewards
        return jax.block_until_ready([jnp.array(array) for array in arrays])[-1]

    def from_frame():
        codes, labels = pd.factorize(pd.concat([frame.state, frame.next_state]), sort=True)
        pairs = codes[: len(frame)] * 4 + pd.factorize(frame.action, sort=True)[0]
        matrix = scipy.sparse.csr_array((frame.probability, (pairs, codes[len(frame) :])))
        rewards = np.bincount(pairs, frame.probability * frame.reward)
        return from_matrix(matrix, rewards.reshape(len(labels), -1))

    def built(constructor, *arguments, **columns):
        return lambda: jax.block_until_ready(constructor(*arguments, **columns)).rewards

    rivals = {"SciPy": ready(from_matrix, matrix, table.rewards)}
    yield Row(size, built(jm.MDP, matrix, table.rewards), rivals, step="from a SciPy matrix")
    yield Row(size, built(jm.from_table, **frame), {"pandas": ready(from_frame)}, step="from_table")


def large_garnet(size, draw):
    mdp = models.garnet(draw.size(size), draw.random, sparse=True)
    policy = jnp.full(mdp.rewards.shape, 0.25)
    gradient = jitted(jax.grad(lambda p, m: jm.expected_return(m, 0.99, p)), policy, mdp)
    yield Row(states(mdp), lambda: jm.solve(mdp, 0.99).values, step="solve")
    yield Row(states(mdp), partial(jm.values, mdp, 0.99, policy), step="values")
    yield Row(states(mdp), gradient, step="gradient")


def large_factored(draw):
    capitals = draw.size(1000)
    chains, after, rewards = models.firm(capitals, draw.size(40), draw.size(25))

    def worth(chains, after, rewards):
        firm = jm.MDP(jm.PostDecision(after, jm.Kronecker(capitals, *chains)), rewards)
        return jm.solve(firm, 0.95).values.mean()

    def slopes(*arguments):
        return jnp.concatenate([slope.ravel() for slope in jax.grad(worth)(*arguments)])

    yield Row(f"{len(after):,} states", jitted(slopes, chains, after, rewards), is_cold=True)


def large_function(draw):
    mdp = jm.examples.inventory(life=1 if draw.is_quick else 5, lead=2)
    yield Row(states(mdp), lambda: jm.solve(mdp, 0.99, tol=1e-4).values, is_cold=True)


def backup(size, actions, batch, draw, *, sparse=False):
    mdp = models.garnet(draw.size(size), draw.random, actions, 10, sparse=sparse)
    call, values = jm.optimal_backup, np.ones(mdp.num_states)
    work = sum(leaf.nbytes for leaf in jax.tree.leaves(mdp.transitions)), "B"
    if batch:
        call, values = jax.vmap(call, (None, None, 0)), np.tile(values, (batch, 1))
        work = 2 * batch * mdp.transitions.size, "FLOP"
    yield Row(states(mdp), jitted(lambda m, v: call(m, 0.99, v), mdp, values), work=lambda: work)


def split(draw):
    """Over every accelerator, or over two CPU devices."""
    jax.config.update("jax_num_cpu_devices", 2)
    mesh = jax.make_mesh((jax.device_count(),), ("devices",))
    dense = models.garnet(draw.size(200), draw.random)
    sparse = models.garnet(draw.size(10**6), draw.random, sparse=True)
    policies = models.policies(dense, draw.size(256), draw.random)
    sample = partial(jm.monte_carlo, jax.random.key(0), episodes=draw.size(10**4), horizon=50)
    for step, model, call in [
        ("sweep", dense, partial(jm.sweep, dense, models.gammas(64), policies)),
        ("monte_carlo", dense, lambda mesh: sample(dense, 0.9, policies[0], mesh=mesh).values),
        ("solve", sparse, lambda mesh: jm.solve(sparse, 0.99, mesh=mesh).values),
    ]:

        def alone(call=call):
            jax.block_until_ready(call(mesh=None))
            return partial(call, mesh=None)

        size = f"{states(model)}, {mesh.size} devices"
        yield Row(size, partial(call, mesh=mesh), {"one device": Peer(alone)}, step=step)


FIRST_CALLS = {
    f"{kind}, {label}": partial(first_call, kind, size)
    for kind in ("values", "values, traced γ", "Swept gradient", "Swept solve")
    for label, size in {"tiny": 10, "small": 60, "large": 400}.items()
}

GROUPS = {
    "tutorial": {"Tutorial": tutorial},
    "building": {"Small": partial(building, 100), "Large": partial(building, 100_000)},
    "scale": {
        "Garnet of 10⁵": partial(large_garnet, 10**5),
        "Garnet of 10⁶": partial(large_garnet, 10**6),
        "Factored firm: solve and gradient": large_factored,
        "Inventory as a function: solve": large_function,
    },
    "kernels": {
        "Dense backup": partial(backup, 2000, 8, None),
        "Sparse backup": partial(backup, 100_000, 10, None, sparse=True),
        "64 dense backups at once": partial(backup, 1000, 4, 64),
    },
    "devices": {"Split": split},
}
