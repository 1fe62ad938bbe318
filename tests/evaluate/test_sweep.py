import jax
import numpy as np
import pytest

import jaxmdp as jm
from jaxmdp._src.evaluate import sweep as sweep_module
from tests import oracle
from tests.forms import two_state
from tests.oracle import assert_close

P, R, POLICY = oracle.random_mdp(0)
POLICIES = np.random.default_rng(0).dirichlet(np.ones(3), (7, 5))
GAMMAS = np.linspace(0, 0.9, 5)
EXPECTED = np.array(
    [[oracle.values(P, R, gamma, policy) for gamma in GAMMAS] for policy in POLICIES]
)


def test_axes():
    mdp = jm.MDP(P, R)
    assert_close(jm.sweep(mdp, GAMMAS, POLICIES), EXPECTED)
    assert_close(
        jm.sweep(mdp, GAMMAS, POLICIES[2], of=jm.expected_return), EXPECTED[2].mean(axis=-1)
    )
    assert_close(jm.sweep(mdp, [0], [[0] * 5, [2] * 5]), R.T[[0, 2], None])
    assert_close(
        jm.sweep(mdp, GAMMAS, of=jm.solve).values, [oracle.optimal_values(P, R, g) for g in GAMMAS]
    )
    assert jm.sweep(mdp, [], POLICIES).shape == (7, 0, 5)


def test_tiles_cover_the_grid(monkeypatch):
    monkeypatch.setattr(sweep_module, "_TILE_ENTRIES", 15)

    def values(*arguments):
        assert arguments[1].shape == ()
        return jm.values(*arguments)

    def run(gammas):
        return jm.sweep(jm.MDP(P, R), gammas, POLICIES, of=values)

    assert_close(run(GAMMAS), EXPECTED)
    assert_close(jax.jit(run)(GAMMAS), EXPECTED)
    slopes = (run(GAMMAS + 2e-6) - run(GAMMAS)).sum(axis=(0, 2)) / 2e-6
    assert_close(jax.grad(lambda gammas: run(gammas).sum())(GAMMAS), slopes, 1e-4)


def test_memory_is_not_a_matrix_for_each_gamma():
    mdp, policy = jm.examples.garnet(400, 2, 3), np.zeros(400, int)
    compiled = jax.jit(jm.sweep).lower(mdp, np.linspace(0, 0.9, 500), policy).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 40 * 400**2 * 8


@pytest.mark.thorough
def test_errors_name_the_member():
    policies = POLICIES.copy()
    policies[4, 1] = 0.5
    with pytest.raises(ValueError, match=r"policies\[4\].*sums to 1\.5 in state 1"):
        jm.sweep(jm.MDP(P, R), GAMMAS, policies)
    with pytest.raises(ValueError, match=r"gammas\[1\] is 1\.5"):
        jm.sweep(two_state(), [0.5, 1.5])
    with pytest.raises(jm.ConvergenceError, match=r"gammas\[1\].*never ends"):
        jm.sweep(two_state(), [0.5, 1])
    with pytest.raises(jm.ConvergenceError, match=r"gammas\[1\].*never ends"):
        jm.sweep(jm.MDP(P, R), [0.5, 1], of=lambda *given: jm.solve(*given).actions)
