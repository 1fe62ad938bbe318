"""Single steps, streams of episodes, and what is estimated from them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxmdp as jm
from tests.model.test_building_blocks import STORAGES, P, R, ragged

KEY = jax.random.key(0)


@pytest.mark.parametrize("form", ["dense", "sparse", "function", "factored"])
def test_steps_follow_the_row_and_pay_on_arrival(form):
    model = STORAGES[form](P, R, terminal=[4], terminal_rewards="on_arrival")
    model = model.replace(rewards=np.arange(1.0, 6))
    reached, paid, ended = jm.step(KEY, model, np.full(20_000, 2), 1)
    assert_allclose(np.bincount(reached, minlength=5) / 20_000, P[2, 1], atol=0.012)
    assert_array_equal(ended, reached == 4)
    assert_allclose(paid, 3 + 5 * ended)


def test_steps_reach_the_overflow():
    model, matrix, rewards = ragged(1)
    states = np.repeat([1, 2], 20_000)
    reached, paid, _ = jm.step(KEY, model, states)
    assert_allclose(np.bincount(reached[:20_000], minlength=70) / 20_000, matrix[1], atol=0.005)
    assert (reached[20_000:] == 3).all()
    assert_allclose(paid, rewards[states, reached])


def test_a_bad_step_raises_or_spoils_only_its_member():
    model = jm.MDP(P, R, action_mask=[[1, 0]] + [[1, 1]] * 4)
    with pytest.raises(ValueError, match="masks action 1 in state 0"):
        jm.step(KEY, model, 0, 1)
    with pytest.raises(ValueError, match="states run from 0 to 4"):
        jm.step(KEY, model, 5, 0)
    each = jax.vmap(jm.step, (None, None, 0, 0))
    reached, paid, _ = each(KEY, model, jnp.array([0, 0, -1, 1]), jnp.array([0, 1, 0, 2]))
    assert_array_equal(reached[1:], -1)
    assert_allclose(paid, [R[0, 0], np.nan, np.nan, np.nan])


def test_trajectories_restart_and_feed_returns():
    model = jm.MDP(P, R, initial=[0.25, 0.75, 0, 0, 0], terminal=[4], time_limit=3)
    policy = jm.Softmax(logits := np.random.default_rng(1).normal(size=(3, 5, 2)))
    run = jm.trajectories(KEY, model, policy, steps=8, batch=20_000)
    states, _, _, reached, terminated, truncated = map(np.asarray, run)
    ended, age = terminated | truncated, np.zeros(20_000, int)
    assert_array_equal(terminated, reached == 4)
    assert_array_equal(states[1:][~ended[:-1]], reached[:-1][~ended[:-1]])
    assert_allclose(np.bincount(states[1:][ended[:-1]]) / ended[:-1].sum(), [0.25, 0.75], atol=0.01)
    for time in range(8):
        assert_array_equal(truncated[time], (age == 2) & ~terminated[time])
        age = np.where(ended[time], 0, age + 1)

    exact = np.zeros(5)
    for weights in np.exp(logits[::-1]):
        exact = (weights * (R + 0.9 * P @ exact)).sum(axis=1) / weights.sum(axis=1)
    ends = {"terminated": run.terminated, "truncated": run.truncated}
    first = jm.returns(run.rewards, 0.9, next_values=0 * run.rewards, **ends)[0]
    assert abs(first.mean() - model.initial @ exact) < 4 * first.std() / 20_000**0.5
    frame = jm.to_frame(model, run)
    assert frame.index.names == ["time", "batch"] and list(frame) == list(run._fields)


def test_a_few_steps_are_drawn_row_by_row():
    model, matrix, rewards = ragged(1)
    run = jm.trajectories(KEY, model.replace(initial=1), steps=2, batch=30)
    assert (matrix[run.states, run.next_states] > 0).all() and len(set(run.states[1].tolist())) > 9
    assert_allclose(run.rewards, rewards[run.states, run.next_states])


def test_returns_take_a_gamma_and_a_lambda_for_each_step(either_float):
    rewards, values, lams = np.random.default_rng(0).random((3, 6, 2))
    gammas, exact = np.linspace(0, 1, 6), [values[-1]]
    for t in reversed(range(6)):
        exact.append(rewards[t] + gammas[t] * ((1 - lams[t]) * values[t] + lams[t] * exact[-1]))

    def returns(gammas):
        return jm.returns(rewards, gammas, lam=lams, next_values=values)

    assert_allclose(returns(gammas), exact[:0:-1], rtol=either_float)
    good, bad = jax.vmap(returns)(np.stack([gammas, gammas - 0.1]))
    assert_allclose(good, exact[:0:-1], rtol=either_float)
    assert np.isnan(bad).all()
    with pytest.raises(ValueError, match=r"gamma\[0\] is -0.1. It must be between"):
        returns(gammas - 0.1)


def test_monte_carlo_adds_final_values():
    chain, final = jm.MRP(P[:, 0], R[:, 0], terminal=[4]), np.array([9.0, -4, 2, 7, 100])
    estimate = jm.monte_carlo(KEY, chain, 0.5, episodes=5000, horizon=1, final_values=final)
    exact = R[:, 0] + 0.5 * P[:, 0, :4] @ final[:4]
    assert (abs(estimate.values - exact) <= 4 * estimate.std_errors).all()
    assert estimate.truncation_bound == 0


def test_monte_carlo_finds_totals_that_fall_without_bound():
    rows = [[0, 0, 1e-9, 1 - 1e-9], [0, 0, 0, 1], [0, 0, 1, 0], [0, 0, 0, 1]]
    estimate = jm.monte_carlo(KEY, jm.MRP(rows, [1, 2, -1, 0], terminal=[3]), 1, episodes=10)
    assert_array_equal(estimate.values, [-np.inf, 2, -np.inf, 0])
    with pytest.raises(jm.ConvergenceError, match="state 2 never ends"):
        jm.monte_carlo(KEY, jm.MRP(rows, [1, 2, 1, 0], terminal=[3]), 1, episodes=10)
