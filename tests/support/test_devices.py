"""Several devices, several processes, and lowering for a GPU."""

import socket
import subprocess
import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmdp as jm
from tests import forms, oracle
from tests.oracle import assert_close

P, R, POLICY = oracle.random_mdp(0, 50, 3)
P[20, 0] = 1 / 50


@pytest.fixture
def mesh():
    return jax.make_mesh((3,), ("x",), devices=jax.devices("cpu"))


@pytest.mark.parametrize(("policies", "gammas"), [(4, 2), (2, 5)])
def test_a_sweep_splits_either_axis(mesh, policies, gammas):
    batch = np.random.default_rng(0).dirichlet(np.ones(3), (policies, 50))
    grid = np.linspace(0.1, 0.9, gammas)
    swept = jm.sweep(jm.MDP(P, R), grid, batch, mesh=mesh)
    assert len(swept.sharding.device_set) == 3
    assert_close(
        swept, [[oracle.values(P, R, gamma, policy) for gamma in grid] for policy in batch]
    )


def test_monte_carlo_draws_the_same_samples(mesh, either_float):
    run = partial(jm.monte_carlo, jax.random.key(0), jm.MDP(P, R), 0.5, POLICY, episodes=1200)
    split, alone = run(mesh=mesh), run()
    assert_close(split.values, alone.values, either_float)
    assert_close(split.std_errors, alone.std_errors, either_float)


@pytest.mark.parametrize("form", ["scipy", "function"])
def test_states_are_split(mesh, form):
    mdp = forms.FORMS[form](P, R)
    assert_close(jm.solve(mdp, 0.9, mesh=mesh).values, oracle.optimal_values(P, R, 0.9))
    values = oracle.values(P, R, 0.9, POLICY)
    total, gradient = jax.jit(
        jax.value_and_grad(lambda p: jm.values(mdp, 0.9, p, mesh=mesh).sum())
    )(POLICY)
    assert_close(total, values.sum())
    assert_close(
        gradient, oracle.successor(P, 0.9, POLICY).sum(axis=0)[:, None] * (R + 0.9 * P @ values)
    )


@pytest.mark.thorough
def test_a_large_model_is_split_in_float32(mesh, float32):
    mdp = jm.examples.garnet(2000, 3, 4, sparse=True)
    assert_close(jm.solve(mdp, 0.999, mesh=mesh).values, jm.solve(mdp, 0.999).values, 1e-6)


WORKER = """
import sys, jax, numpy as np
address, rank = sys.argv[1], int(sys.argv[2])
jax.distributed.initialize(address, 2, rank, coordinator_bind_address=address)
import jaxmdp as jm
mesh = jax.make_mesh((jax.device_count(),), ("x",))
mdp, actions = jm.examples.garnet(1101, 2, 3, sparse=True), np.zeros(1101, int)
calls = [
    lambda **on: jm.solve(mdp, 0.9, **on).values,
    lambda **on: jm.values(mdp, 0.9, actions, **on),
    lambda **on: jm.sweep(mdp, [0.1, 0.5, 0.9], actions, **on),
    lambda **on: jm.monte_carlo(jax.random.key(0), mdp, 0.5, actions, episodes=20, **on).values,
]
for call in calls:
    split = call(mesh=mesh)
    assert not split.is_fully_addressable
    np.testing.assert_allclose(split, call(), rtol=1e-5)
print("agreed on", jax.process_count())
"""


@pytest.mark.thorough
def test_two_processes_on_loopback():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    command = [sys.executable, "-c", WORKER, address]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    workers = [subprocess.Popen([*command, str(rank)], **pipes) for rank in range(2)]
    try:
        for worker in workers:
            output = worker.communicate(timeout=300)[0]
            assert "agreed on 2" in output, output
    finally:
        for worker in workers:
            worker.kill()
            worker.communicate()


def everything(mdp, gamma, policy):
    gammas, key = gamma * jnp.linspace(0.5, 1, 64), jax.random.key(0)
    return (
        jax.grad(jm.expected_return, 2)(mdp, gamma, policy),
        jax.vmap(jax.jacfwd(jm.values, 1), (None, 0, None))(mdp, gammas, policy),
        jax.vmap(jm.advantages, (None, None, 0))(mdp, gamma, jnp.stack([policy] * 16)),
        jm.evaluate(mdp, gamma, policy),
        jm.solve(mdp, gamma),
        jm.solve(mdp, gamma, temperature=1.0, horizon=3),
        jm.monte_carlo(key, mdp, gamma, policy, episodes=2),
        jm.returns(gammas, gamma),
    )


@pytest.mark.parametrize(("num_states", "sparse"), [(5, False), (300, False), (1100, True)])
def test_default_paths_lower_for_cuda(num_states, sparse, float32):
    mdp, policy = jm.examples.garnet(num_states, 2, 3, sparse=sparse), np.full((num_states, 2), 0.5)
    lowered = (
        jax.jit(everything).trace(mdp, 0.9, policy).lower(lowering_platforms=("cuda",)).as_text()
    )
    assert "callback" not in lowered
    assert "lapack" not in lowered
    products = [line for line in lowered.splitlines() if "dot_general" in line]
    assert products
    assert all("HIGHEST" in line for line in products)
