"""A large batch of small problems is shared out among threads, with the same results."""

import os
import threading

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxmdp as jm
from jaxmdp._src.support import platform
from jaxmdp._src.support.pieces import in_pieces
from tests import oracle
from tests.oracle import assert_close, assert_entrywise


@pytest.fixture(autouse=True)
def workers(monkeypatch):
    """Three cores, whatever the machine has. It gives the threads that ran a piece."""
    threads, run = set(), platform._run

    def spy(*arguments):
        threads.add(threading.current_thread().name)
        return run(*arguments)

    monkeypatch.setattr(os, "process_cpu_count", lambda: 3)
    monkeypatch.setattr(platform, "_run", spy)
    return lambda: [name for name in threads if name.startswith("jaxmdp")]


def wave(x, y):
    return in_pieces(lambda x, y: (jnp.sin(x) * y, x > 0), x, y, fewest=2, most=4)


def test_every_member_of_uneven_pieces_gets_its_own_result(workers, float32):
    x, y = np.linspace(-1, 1, 13, dtype=np.float32), np.float32([2, 3])
    each = jax.vmap(jax.vmap(wave, (0, None)), (None, 0))
    heights, signs = jax.jit(each)(x, y)
    assert heights.dtype == np.float32 and workers()
    assert_close(heights, np.sin(x) * y[:, None], 1e-6)
    np.testing.assert_array_equal(signs, [x > 0] * 2)
    assert_close(jax.grad(lambda x: each(x, y)[0].sum())(x), 5 * np.cos(x), 1e-6)
    assert_close(jax.export.export(jax.jit(each))(x, y).call(x, y)[0], heights, 1e-6)


def test_keys_and_effects_are_left_to_vmap():
    seen, keys = [], jax.random.split(jax.random.key(0), 12)

    def run(function, batch):
        return jax.jit(jax.vmap(lambda x: in_pieces(function, x, fewest=1, most=2)))(batch)

    assert_close(run(jax.random.uniform, keys), jax.vmap(jax.random.uniform)(keys))
    run(lambda x: jax.debug.callback(seen.append, x), np.arange(12))
    jax.effects_barrier()
    assert sorted(seen) == list(range(12))


def test_a_study_of_gradient_ascent(workers):
    """Nineteen states are inverted in panels, and the second solve of a step reuses the inverse."""
    transitions, rewards, _ = oracle.random_mdp(0, 19, 3)
    mdp, gammas = jm.MDP(transitions, rewards), np.append(np.linspace(0.1, 0.999, 100), 2)

    def history(gamma):
        return jm.optimize_policy(mdp, gamma, steps=4, optimizer=optax.sgd(0.5)).history

    found = jax.jit(jax.vmap(history))(gammas)
    assert workers() and np.isnan(found[-1]).all()
    for gamma, returns in zip(gammas[:-1], found[:-1], strict=True):
        logits = np.zeros_like(rewards)
        for actual in returns:
            policy = np.exp(logits) / np.exp(logits).sum(axis=1, keepdims=True)
            values = oracle.values(transitions, rewards, gamma, policy)
            assert_close(actual, values.mean())
            visits = oracle.successor(transitions, gamma, policy).mean(axis=0)
            advantages = rewards + gamma * transitions @ values - values[:, None]
            logits += 0.5 * visits[:, None] * policy * advantages


def test_a_study_of_planning(workers, either_float):
    arrays = [oracle.random_mdp(seed, 18, 4)[:2] for seed in range(101)]
    stack = jm.stack([jm.MDP(*pair) for pair in arrays])
    found = jax.vmap(lambda mdp: jm.solve(mdp, 0.99).values)(stack)
    assert workers()
    assert_entrywise(found, [oracle.optimal_values(*pair, 0.99) for pair in arrays])
    assert jm.solver_plans(jax.vmap(lambda mdp: jm.solve(mdp, 0.99)), stack) == [("gth",)]


def test_a_derivative_through_a_staged_batch_keeps_members_and_steps_apart():
    def powers(x):
        def run(x):
            return jax.lax.scan(lambda power, _: (power * x,) * 2, 1.0, length=3)[1]

        return in_pieces(run, x, fewest=1, most=2)

    x = np.array([2.0, 3.0, 5.0])
    assert_close(jax.grad(lambda x: jax.jit(jax.vmap(powers))(x)[:, -1].sum())(x), 3 * x**2)
