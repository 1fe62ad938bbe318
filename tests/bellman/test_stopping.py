"""`tol`, `max_steps` and what an iteration reports about itself."""

import jax
import numpy as np
import pytest

import jaxmdp as jm
from jaxmdp._src.control import search_tuning
from tests import oracle
from tests.forms import hard_chain, two_state
from tests.oracle import assert_close

P, R, POLICY = oracle.random_mdp(0)
V, V_STAR = oracle.values(P, R, 0.99, POLICY), oracle.optimal_values(P, R, 0.99)


def evaluate(**options):
    return jm.evaluate(jm.MDP(P, R), 0.99, POLICY, method="iterative", **options), V


def solve(**options):
    return jm.solve(jm.MDP(P, R), 0.99, method="value_iteration", **options), V_STAR


@pytest.mark.parametrize("run", [evaluate, solve])
def test_tol_bounds_the_true_error(run, either_float):
    steps = []
    for tol in (1, 1e-3):
        result, exact = run(tol=tol)
        assert result.converged
        assert np.abs(result.values - exact).max() <= result.error_bound <= tol
        steps.append(int(result.steps))
    assert steps[1] - steps[0] == pytest.approx(np.log(1e-3) / np.log(0.99), abs=2)
    with pytest.raises(jm.ConvergenceError, match="finer than"):
        run(tol=1e-18)
    with pytest.raises(ValueError, match="positive"):
        run(tol=0)


@pytest.mark.parametrize("run", [evaluate, solve])
def test_max_steps_returns_the_last_iterate(run):
    result, exact = run(max_steps=2)
    backup = (lambda q: (POLICY * q).sum(axis=1)) if run is evaluate else (lambda q: q.max(axis=1))
    assert_close(result.values, backup(R + 0.99 * P @ backup(R)))
    assert (result.steps, result.converged) == (2, False)
    assert np.abs(result.values - exact).max() <= result.error_bound < np.inf


def test_an_unconverged_result_has_no_derivative():
    mdp = jm.MDP([[[1.0]]], [1])

    def both(gamma, max_steps):
        best = jm.solve(mdp, gamma, method="value_iteration", max_steps=max_steps)
        given = jm.evaluate(mdp, gamma, [0], method="iterative", max_steps=max_steps)
        return jax.numpy.stack([best.values[0], best.action_values[0, 0], given.values[0]])

    slopes = jax.jit(jax.jacfwd(both))
    assert np.isnan(slopes(0.9, 3)).all()
    assert_close(slopes(0.9, 1000), [100, 100, 100], 1e-8)


def test_a_tol_too_fine_is_nan_when_traced():
    result = jax.vmap(lambda tol: jm.evaluate(two_state(), 0.9, tol=tol))(
        np.array([1e-6, 1e-30, -1])
    )
    assert result.converged.tolist() == [True, False, False]
    assert np.isnan(result.values).all(axis=1).tolist() == [False, True, True]


def test_a_tol_near_rounding_is_met():
    exact = 2 / (1 - 0.99) + np.array([-1, 1]) / (1 - 0.99 / 2)
    as_mdp = jm.MDP(two_state().transitions[:, None], [1, 3])
    for result in (jm.evaluate(two_state(), 0.99, tol=2e-12), jm.solve(as_mdp, 0.99, tol=2e-12)):
        assert np.abs(result.values - exact).max() <= result.error_bound <= 2e-12


def test_the_change_shrinks_by_gamma():
    result = jm.evaluate(two_state().replace(rewards=[2, 2]), 0.5, method="iterative", history=40)
    taken = int(result.steps)
    assert_close(result.history[:taken], 2 * 0.5 ** np.arange(taken))
    assert np.isnan(result.history[taken:]).all()


def test_krylov_can_be_capped():
    model = jm.MRP(hard_chain("cycle", 300), np.arange(300))
    assert not jm.evaluate(model, 0.999, method="krylov", max_steps=1).converged


def test_a_search_in_stages_reaches_the_same_answer(monkeypatch, either_float):
    whole = solve()[0]
    monkeypatch.setattr(search_tuning, "STAGE_WORK", 2**17)
    staged = solve()[0]
    assert staged.steps == pytest.approx(int(whole.steps), abs=2)
    assert_close(staged.values, V_STAR, either_float)


def test_unknown_methods_are_refused():
    with pytest.raises(ValueError, match="'krylov'"):
        jm.evaluate(two_state(), 0.5, method="gmres")
    with pytest.raises(ValueError, match="'policy_iteration'"):
        jm.solve(jm.MDP(P, R), 0.5, method="pi")


@pytest.mark.parametrize("method", ["auto", "iterative"])
@pytest.mark.thorough
def test_each_member_of_a_batch_stops_at_its_own_step(method, either_float):
    # A ring of 300 states mixes slowly, so the bound reuses the factors of the solve.
    ring, rewards = np.roll(np.eye(300), 1, axis=1), np.random.default_rng(0).normal(size=300)
    gammas = np.array([0.5, 0.875, 1 - 2**-10])
    batch = jax.vmap(lambda gamma: jm.evaluate(jm.MRP(ring, rewards), gamma, method=method))(gammas)
    for gamma, values, bound in zip(gammas, batch.values, batch.error_bound, strict=True):
        exact = np.linalg.solve(np.eye(300) - gamma * ring, rewards)
        assert abs(values - exact).max() <= bound <= 30 * either_float * abs(exact).max()
    assert batch.converged.all()
    assert (np.diff(batch.steps) > 0).all() if method == "iterative" else (batch.steps == 1).all()
