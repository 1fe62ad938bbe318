"""Calls under the caller's own mesh, in exported programs, and with JAX's search for NaN on."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

import jaxmdp as jm
from jaxmdp._src.support.float64 import bind, float64_primitive
from tests.oracle import assert_close

GAMMAS, REWARDS = np.array([0.5, 0.75, 0.9]), np.array([1.0, 2.0])
POLICY = np.full((5, 2), 0.5)


def total(rewards, gamma):
    """J = mean(r) / (1 − γ)."""
    return jm.expected_return(jm.MRP(np.full((2, 2), 0.5), rewards), gamma)


@pytest.fixture
def mesh():
    return jax.make_mesh((3,), ("x",), devices=jax.devices("cpu"))


@pytest.fixture
def gammas(mesh):
    return jax.device_put(GAMMAS, jax.NamedSharding(mesh, P("x")))


@pytest.mark.parametrize("check_vma", [True, False])
def test_shard_map_sums_the_gradient_of_shared_rewards(mesh, gammas, check_vma):
    each = jax.shard_map(
        lambda rewards, gamma: total(rewards, gamma[0])[None],
        in_specs=(P(), P("x")),
        out_specs=P("x"),
        check_vma=check_vma,
    )
    with jax.set_mesh(mesh):
        slopes = jax.jit(jax.grad(lambda *both: each(*both).sum(), (0, 1)))(REWARDS, gammas)
    assert_close(slopes[0], [8, 8])
    assert_close(slopes[1], 1.5 / (1 - GAMMAS) ** 2)


@pytest.mark.parametrize("is_set", [False, True])
def test_vmap_keeps_gammas_on_their_devices(mesh, gammas, float32, is_set):
    each = jax.vmap(jax.value_and_grad(total), (None, 0))
    with jax.set_mesh(mesh if is_set else None):
        totals, slopes = jax.jit(each)(REWARDS, gammas.astype(float))
    assert totals.sharding.spec == P("x")
    assert_close(totals, [3, 6, 15], 1e-6)
    assert_close(slopes, [[1, 1], [2, 2], [5, 5]], 1e-6)


CALLS = {
    "action_values": lambda mdp: jm.action_values(mdp, 0.9, POLICY, horizon=2),
    "advantages": lambda mdp: jm.advantages(mdp, 0.9, POLICY),
    "average_reward": lambda mdp: jm.average_reward(mdp, POLICY).gain,
    "evaluate": lambda mdp: jm.evaluate(mdp, 0.9, POLICY).values,
    "monte_carlo": lambda mdp: jm.monte_carlo(jax.random.key(0), mdp, 0.9, POLICY, episodes=2)[0],
    "occupancy": lambda mdp: jm.occupancy(mdp, 1, POLICY, horizon=2),
    "optimize_policy": lambda mdp: jm.optimize_policy(mdp, 0.9, steps=2).value,
    "returns": lambda mdp: jm.returns(mdp.rewards, 0.9),
    "rollout": lambda mdp: jm.rollout(jax.random.key(0), mdp, POLICY, horizon=2).rewards,
    "solve": lambda mdp: jm.solve(mdp, 0.9).values,
    "solve_average": lambda mdp: jm.solve_average(mdp).gain,
    "sweep": lambda mdp: jm.sweep(mdp, GAMMAS, POLICY),
}


@pytest.mark.parametrize("name", CALLS)
def test_loops_and_branches_accept_varying_types(mesh, gammas, name):
    mdp = jm.examples.garnet(5, 2, 3)

    @jax.shard_map(mesh=mesh, in_specs=P("x"), out_specs=P("x"))
    def each(scale):
        result = CALLS[name](jm.MDP(mdp.transitions, np.ones((5, 2)) * scale[0]))
        assert jax.typeof(result).mat.varying == {"x"}
        return result[None]

    assert len(jax.eval_shape(each, gammas)) == 3


def test_a_mesh_argument_under_set_mesh(mesh):
    model = jm.MRP(np.full((2, 2), 0.5), REWARDS)
    with jax.set_mesh(mesh):
        assert_close(jm.values(model, 0.5, mesh=mesh), [2.5, 3.5])
        assert_close(jm.sweep(model, GAMMAS, of=jm.expected_return, mesh=mesh), [3, 6, 15])


def test_export_for_two_platforms_in_float32(float32):
    exported = jax.export.export(jax.jit(total), platforms=("cpu", "cuda"))(REWARDS, 0.75)
    assert_close(exported.call(REWARDS, 0.75), 6, 1e-6)


def test_only_a_plain_cpu_program_may_call_the_host():
    primitive, seen = float64_primitive("probe"), []

    def inner(batch, platform):
        seen.append(platform.may_call_host)
        return batch.tree

    def outer(batch, _):
        return bind(primitive, inner, batch.tree, batch.tree)

    program, x = jax.jit(lambda x: bind(primitive, outer, x, x)), jnp.ones(())
    for platforms in [("cpu", "cuda"), ("cuda",)]:
        program.trace(x).lower(lowering_platforms=platforms)
    jax.export.export(program)(x)
    assert seen == [False] * 4
    program.lower(x)
    assert seen[4:] == [True]


def test_debug_nans_passes_padding_and_finds_a_real_failure():
    model = jm.MRP(np.full((2, 2), 0.5), REWARDS)
    with jax.debug_nans(True):
        assert_close(jm.evaluate(model, 0.5, history=5).values, [2.5, 3.5])
        with pytest.raises(FloatingPointError):
            jax.vmap(partial(jm.values, model))(jnp.array([1.5]))
