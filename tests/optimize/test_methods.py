"""Projected, finite-horizon and natural ascent, against steps worked out in NumPy."""

import jax
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import brentq
from scipy.special import logsumexp, softmax

import jaxmdp as jm
from tests.evaluate.test_softmax import LOGITS, P, R, exact, gradient

START = LOGITS.clip(-2, 2)


def test_a_projected_step_follows_the_gradient_onto_the_simplex():
    mask = np.arange(18).reshape(6, 3) != 4
    logits = np.where(mask, START, -700)
    policy, (_, q, occupancy) = softmax(logits, axis=1) * mask, exact(logits)
    moved = np.where(mask, policy + occupancy.sum(axis=1, keepdims=True) * q / 0.1, -np.inf)
    levels = [brentq(lambda x, row=row: (row - x).clip(0).sum() - 1, -99, 99) for row in moved]
    model = jm.MDP(P, R, action_mask=mask)
    run = jm.optimize_policy(
        model, 0.9, steps=1, projected=True, params=policy, optimizer=optax.sgd(1)
    )
    assert_allclose(run.policy, (moved - np.c_[levels]).clip(0), atol=1e-8)
    with pytest.raises(ValueError, match="Leave out natural"):
        jm.optimize_policy(model, 0.9, steps=1, projected=True, natural=True)


def test_the_default_optimiser_finds_a_projected_optimum_inside_the_simplex(float32):
    objective, values = jm.objectives.entropy_regularized(0.3), np.zeros(6)
    for _ in range(300):
        values = 0.3 * logsumexp((R + 0.9 * P @ values) / 0.3, axis=1)
    run = jm.optimize_policy(jm.MDP(P, R), 0.9, steps=200, projected=True, objective=objective)
    assert_allclose(run.value, values.mean(), rtol=1e-5)


def test_a_horizon_gives_the_soft_optimum_of_each_time():
    values, policies = np.zeros(6), []
    for _ in range(4):
        policies.insert(0, softmax((R + P @ values) / 0.3, axis=1))
        values = 0.3 * logsumexp((R + P @ values) / 0.3, axis=1)
    objective = jm.objectives.entropy_regularized(0.3)
    run = jm.optimize_policy(jm.MDP(P, R), 1, steps=150, horizon=4, objective=objective)
    assert_allclose(run.value, values.mean())
    assert_allclose(run.policy, policies, atol=1e-6)


def test_a_stationary_policy_within_a_horizon():
    def total(logits):
        policy, values = np.exp(logits) / np.exp(logits).sum(axis=1, keepdims=True), np.zeros(6)
        for _ in range(4):
            values = (policy * (R + 0.9 * P @ values)).sum(axis=1)
        return values.mean()

    options = {"horizon": 4, "params": START, "optimizer": optax.sgd(1)}
    run = jm.optimize_policy(jm.MDP(P, R), 0.9, steps=1, **options)
    assert_allclose(run.history, [total(START)])
    assert_allclose(run.params, START + gradient(total, START))


def test_the_natural_gradient_of_a_linear_policy():
    features, weights = np.random.default_rng(0).normal(size=(6, 3, 4)), np.full(4, 0.3)
    policy, occupancy = softmax(features @ weights, axis=1), exact(features @ weights)[2]
    scores = features - np.einsum("sa,sai->si", policy, features)[:, None]
    fisher = np.einsum("sa,sai,saj->ij", occupancy, scores, scores)
    slope = gradient(lambda w: exact(features @ w)[0].mean(), weights)

    def step(params):
        options = {"policy": lambda w: jm.Softmax(features @ w["w"]), "optimizer": optax.sgd(1)}
        return jm.optimize_policy(
            jm.MDP(P, R), 0.9, steps=1, natural=True, params=params, **options
        )

    assert_allclose(
        jax.jit(step)({"w": weights}).params["w"], weights + np.linalg.solve(fisher, slope)
    )


@pytest.mark.parametrize("projected", [False, pytest.param(True, marks=pytest.mark.thorough)])
def test_a_softmax_is_a_place_to_begin(projected):
    mdp, start = jm.MDP([[[1.0]] * 2], [[1, 3]]), jm.Softmax(np.log([[0.25, 0.75]]))
    result = jm.optimize_policy(mdp, 0.5, steps=0, params=start, projected=projected)
    np.testing.assert_allclose(result.policy, [[0.25, 0.75]])
