import jax
import numpy as np
import pytest

import jaxmdp as jm
from jaxmdp._src.support import staging
from tests import oracle
from tests.forms import two_state
from tests.oracle import assert_close

KEY = jax.random.key(0)
P, R, POLICY = oracle.random_mdp(0)


def coin():
    """Pays 0 or 10 with equal chance, and ends."""
    return jm.MRP([[0, 0.5, 0.5], [0, 0, 0], [0, 0, 0]], [[0, 0, 10]] * 3, terminal=[1, 2])


def test_standard_errors_are_calibrated():
    def estimate(key):
        return jm.monte_carlo(key, jm.MDP(P, R), 0.7, POLICY, episodes=100)

    runs = jax.vmap(estimate)(jax.random.split(KEY, 200))
    scores = np.asarray((runs.values - oracle.values(P, R, 0.7, POLICY)) / runs.std_errors)
    assert abs(scores.mean()) < 0.12
    assert scores.std() == pytest.approx(1, abs=0.08)


def test_episodes_pay_the_transition_taken_and_stop_when_they_end(either_float):
    estimate = jm.monte_carlo(KEY, coin(), 1, episodes=40_001)
    assert estimate.std_errors[0] == pytest.approx(5 / 200, rel=1e-3)
    assert estimate.values[0] == pytest.approx(5, abs=0.1)
    assert (estimate.horizon, estimate.truncation_bound) == (1, 0)
    paths = jax.vmap(lambda key: jm.rollout(key, coin(), horizon=3))(jax.random.split(KEY, 50))
    np.testing.assert_array_equal(paths.rewards, np.outer(paths.states[:, 1] == 2, [10, 0, 0]))


def test_the_truncation_bound_covers_the_bias(either_float):
    ones = two_state().replace(rewards=[1, 1])
    for horizon in (None, 5):
        estimate = jm.monte_carlo(KEY, ones, 0.9, episodes=3, horizon=horizon)
        bias = 10 - float(estimate.values[0])
        assert float(estimate.truncation_bound) == pytest.approx(bias, abs=20 * either_float)
    assert 0 < jm.monte_carlo(KEY, ones, 0.9, episodes=3).truncation_bound <= 1e-4
    leaky = jm.MRP([[0.5, 0.5], [0, 1]], [1, 0])
    assert 0.5 <= jm.monte_carlo(KEY, leaky, 1, episodes=3, horizon=2).truncation_bound < 0.51
    assert jm.monte_carlo(KEY, ones, 1, episodes=3, horizon=2).truncation_bound == np.inf


def test_a_horizon_too_long_to_sample_is_refused():
    with pytest.raises(jm.ConvergenceError, match="Pass a horizon"):
        jm.monte_carlo(KEY, two_state(), 1 - 1e-9, episodes=2)


def test_estimates_carry_the_exact_derivative():
    slope = jax.grad(
        lambda gamma: jm.monte_carlo(KEY, two_state(), gamma, episodes=2).values.mean()
    )
    assert slope(0.5) == pytest.approx(8)


def test_a_rollout_follows_the_model_and_the_policy():
    path = jm.rollout(jax.random.PRNGKey(1), jm.MDP(P, R), POLICY, horizon=60_000, start=3)
    states, actions, rewards = map(np.asarray, path)
    assert states[0] == 3
    assert_close(rewards, R[states, actions])
    counts = np.zeros_like(P)
    np.add.at(counts, (states[:-1], actions[:-1], states[1:]), 1)
    expected = counts.sum(axis=(1, 2), keepdims=True) * POLICY[..., None] * P
    assert (np.abs(counts - expected) <= 4.5 * np.sqrt(expected)).all()


def test_a_rollout_follows_a_policy_in_time():
    plan = np.tile([[2], [0], [1]], 5)
    assert jm.rollout(KEY, jm.MDP(P, R), plan, horizon=3).actions.tolist() == [2, 0, 1]
    with pytest.raises(ValueError, match="start is 5"):
        jm.rollout(KEY, jm.MDP(P, R), plan, horizon=3, start=5)


@pytest.mark.parametrize(("gamma", "horizon"), [(0.9, None), (1, None), (0.9, 60)])
@pytest.mark.thorough
def test_sampled_occupancy_tends_to_the_exact_one(gamma, horizon):
    mdp, policy = jm.examples.hands_on_mdp(), np.full((5, 2), 0.5)
    options = {"horizon": horizon, "normalize": gamma < 1}
    sampled = jm.sample_occupancy(KEY, mdp, gamma, policy, episodes=40_000, **options)
    assert_close(sampled, jm.occupancy(mdp, gamma, policy, **options), 0.03)


@pytest.mark.parametrize("successors", [3, 8, 9, 24])
def test_rows_of_a_wide_dense_model_are_drawn_in_proportion(successors):
    """Rows with up to 8 successors are drawn from a short list, unless any row has more."""
    transitions = np.array(oracle.random_mdp(1, 24, 1, 3)[0][:, 0])
    transitions[5] = np.roll(np.arange(24) < successors, 24 - successors) / successors
    targets = np.arange(24.0)
    mrp = jm.MRP(transitions, np.broadcast_to(targets, (24, 24)))
    estimate = jm.monte_carlo(KEY, mrp, 0.5, episodes=20_000, horizon=1)
    assert (np.abs(estimate.values - transitions @ targets) <= 4 * estimate.std_errors + 1e-9).all()
    spread = np.sqrt((transitions @ targets**2 - (transitions @ targets) ** 2).clip(0) / 20_000)
    np.testing.assert_allclose(estimate.std_errors, spread, rtol=0.25, atol=1e-6)


@pytest.mark.parametrize("horizon", [None, 2])
def test_a_dead_end_pays_minus_infinity(horizon):
    mdp = jm.MDP([[[0, 1, 0]], [[0, 1, 0]], [[0, 0, 1]]], [[1], [-np.inf], [0]])
    path = jm.rollout(KEY, mdp, [0, 0, 0], horizon=2, start=0)
    assert path.rewards.tolist() == [1, -np.inf]
    estimate = jm.monte_carlo(KEY, mdp, 1, [0, 0, 0], episodes=2, horizon=horizon)
    assert estimate.values.tolist() == [-np.inf, -np.inf, 0]


def test_requests_past_a_limit_are_refused():
    for call in (jm.monte_carlo, jm.sample_occupancy):
        with pytest.raises(ValueError, match="episodes is 1,000,000,000,000, over the limit"):
            call(KEY, coin(), 0.5, episodes=10**12)
    with pytest.raises(ValueError, match="over the limit"):
        jm.rollout(KEY, coin(), horizon=10**12)


@pytest.mark.parametrize(
    "call",
    [
        lambda model: jm.monte_carlo(KEY, model, 0.9, episodes=70_000)[:2],
        lambda model: jm.rollout(KEY, model, horizon=5000),
    ],
    ids=["monte_carlo", "rollout"],
)
@pytest.mark.thorough
def test_stages_draw_the_same_episodes(call, monkeypatch, float32):
    model, stages = jm.MRP([[0.9, 0.1], [0, 1]], [1, 0], terminal=[1]), []
    whole = call(model)
    monkeypatch.setattr(staging, "LONG_WORK", 300_000)
    monkeypatch.setattr(staging, "_next_count", lambda count, _: stages.append(count) or 4 * count)
    np.testing.assert_allclose(call(model), whole, rtol=1e-6)
    assert len(stages) > 3
