"""`Softmax`, temperatures and final values, against the formulas written in NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jaxmdp as jm
from tests.forms import FORMS
from tests.oracle import assert_close

RANDOM = np.random.default_rng(0)
# Numbers that float32 holds exactly, so that the oracle has the very same model.
P = RANDOM.multinomial(64, np.ones(6) / 6, (6, 3)) / 64
R = RANDOM.integers(64, size=(6, 3)) / 64
LOGITS = RANDOM.integers(-16, 16, size=(6, 3)) / 8
LOGITS[0, 0] = 14


def exact(logits, rewards=R, gamma=0.9, transitions=P, temperature=0):
    """V, Q and the occupancy. Complex arguments give derivatives that suffer no cancellation."""
    policy = np.exp(logits) / np.exp(logits).sum(axis=1, keepdims=True)
    matrix = np.eye(6) - gamma * np.einsum("sa,sat->st", policy, transitions)
    values = np.linalg.solve(
        matrix, (policy * (rewards - temperature * np.log(policy))).sum(axis=1)
    )
    visits = np.linalg.solve(matrix.T, np.full(6, 1 / 6))
    return values, rewards + gamma * transitions @ values, (1 - gamma) * visits[:, None] * policy


def gradient(function, at):
    steps = 1e-30j * np.eye(np.size(at)).reshape(-1, *np.shape(at))
    return np.reshape([function(at + step).imag * 1e30 for step in steps], np.shape(at))


@pytest.mark.parametrize("form", ["dense", "sparse"])
def test_float32_gradients_survive_large_values(form, float32, optimized):
    model = FORMS[form](P, R + 1000)

    def results(logits):
        policy = jm.Softmax(logits)
        weighted = (jm.occupancy(model, 0.999, policy) * model.rewards).sum() * 1000
        q = jm.action_values(model, 0.999, policy)[2, 1]
        return jm.expected_return(model, 0.999, policy), q, weighted

    of_return, of_q, of_occupancy = jax.jacrev(results)(jnp.asarray(LOGITS))
    truth = gradient(lambda x: exact(x, R, 0.999)[0].mean(), LOGITS)
    assert_allclose(of_return, truth, rtol=1e-5)
    assert_allclose(of_occupancy, truth, rtol=1e-5)
    assert_allclose(of_q, gradient(lambda x: exact(x, R, 0.999)[1][2, 1], LOGITS), rtol=1e-5)


def test_float32_gradients_survive_a_long_horizon(float32):
    def total(logits):
        policy, values = np.exp(logits) / np.exp(logits).sum(axis=1, keepdims=True), np.zeros(6)
        for _ in range(200):
            values = (policy * (R + P @ values)).sum(axis=1)
        return values.mean()

    model, policy = jm.MDP(P, R + 1000), jm.Softmax(LOGITS)
    slope = jax.grad(jm.expected_return, 2)(model, 1.0, policy, horizon=200).logits

    def through_occupancy(policy):
        return (jm.occupancy(model, 1.0, policy, horizon=200, normalize=False) * (R + 1000)).sum()

    assert_close(jax.grad(through_occupancy)(policy).logits, gradient(total, LOGITS), 1e-4)
    assert_allclose(slope, gradient(total, LOGITS), rtol=1e-4)


@pytest.mark.thorough
def test_second_derivatives_in_everything_with_a_temperature():
    directions = [RANDOM.normal(size=(2, *np.shape(x))) for x in (LOGITS, R, 0.9, P, 0.3)]

    def moved(t):
        pairs = zip((LOGITS, R, 0.9, P, 0.3), directions, strict=True)
        return [x + 0.01 * (t[0] * d[0] + t[1] * d[1]) for x, d in pairs]

    def ours(t):
        logits, rewards, gamma, transitions, temperature = moved(t)
        model, policy = jm.MDP(transitions, rewards), jm.Softmax(logits)
        first = jm.values(model, gamma, policy, temperature=temperature)[1]
        return first + 100 * jm.occupancy(model, gamma, policy)[2, 0]

    def theirs(t):
        values, _, occupancy = exact(*moved(t))
        return values[1] + 100 * occupancy[2, 0]

    hessian = [(gradient(theirs, h) - gradient(theirs, -h)) / 2e-5 for h in 1e-5 * np.eye(2)]
    slope, curvature = jax.jit(lambda t: jax.jvp(jax.grad(ours), [t], [jnp.ones(2)]))(jnp.zeros(2))
    assert_allclose(slope, gradient(theirs, np.zeros(2)), rtol=1e-8)
    assert_allclose(curvature, np.sum(hessian, axis=0), rtol=1e-6)


def test_softmax_respects_masks_and_labels_in_a_sweep():
    mask = np.arange(18).reshape(6, 3) != 4
    model = jm.MDP(P, R, action_mask=mask, action_labels="abc")
    truth = exact(np.where(mask, LOGITS, -700))[0]
    frame = pd.DataFrame(np.where(mask, LOGITS, np.nan), columns=list("abc"))[list("cab")]
    assert_allclose(jm.values(model, 0.9, jm.Softmax(frame)), truth)
    assert_allclose(jm.sweep(model, [0.5, 0.9], jm.Softmax([frame] * 3))[2, 1], truth)
    with pytest.raises(ValueError, match="largest legal entry"):
        jm.values(model, 0.9, jm.Softmax(np.full((6, 3), np.nan)))


def test_softmax_at_gamma_one_beside_a_pit():
    """Quit for 1, go round again for nothing, or (never) fall into a pit."""
    moves = jm.Sparse(np.array([[1, 0, 2], [1] * 3, [2] * 3])[..., None], np.ones((3, 3, 1)))
    model = jm.MDP(moves, [[1, -1, 0], [0] * 3, [-1] * 3], initial=0, terminal=[1])
    logits = jnp.zeros((3, 3)).at[0, 2].set(-jnp.inf)
    slope = jax.grad(jm.expected_return, 2)(model, 1.0, jm.Softmax(logits)).logits
    assert_allclose(slope, [[1, -1, 0], [0] * 3, [0] * 3], atol=1e-12)


def test_soft_action_values_and_backups():
    model, (values, q, _) = jm.MDP(P, R), exact(LOGITS, temperature=0.3)
    policy, soft = jm.softmax_policy(model, LOGITS), {"temperature": 0.3}
    assert_allclose(jm.action_values(model, 0.9, policy, **soft), q)
    assert_allclose(jm.advantages(model, 0.9, policy, **soft), q - values[:, None], atol=1e-9)
    assert_allclose(jm.backup(model, 0.9, values, policy, **soft), values)
    best = 0.3 * np.log(np.exp(q / 0.3).sum(axis=1))
    assert_allclose(jm.optimal_backup(model, 0.9, values, **soft), best)
    assert_allclose(jm.greedy_policy(model, 0.9, values, **soft), np.exp((q - best[:, None]) / 0.3))


def test_final_values_and_their_gradient():
    model, final = jm.MDP(P, R), RANDOM.normal(size=6)
    policy = np.exp(LOGITS) / np.exp(LOGITS).sum(axis=1, keepdims=True)

    def induction(values, choose):
        for _ in range(3):
            values = choose(R + 0.9 * P @ values)
        return values.mean()

    def evaluated(last):
        return jm.expected_return(model, 0.9, jm.Softmax(LOGITS), horizon=3, final_values=last)

    def solved(last):
        return jm.solve(model, 0.9, horizon=3, final_values=last).values[0].mean()

    choices = (lambda q: (policy * q).sum(axis=1), lambda q: q[range(6), q.real.argmax(axis=1)])
    for ours, choose in zip((evaluated, solved), choices, strict=True):
        value, slope = jax.value_and_grad(ours)(final)
        assert_allclose(value, induction(final, choose))
        assert_allclose(slope, gradient(lambda last, c=choose: induction(last, c), final))


def test_the_slope_in_gamma_of_a_transient_states_visits(float32):
    """State 0 stays with probability ½, so it has 1 / (1 − γ / 2) visits."""
    mdp = jm.MDP([[[0.25, 0.75], [0.75, 0.25]], [[0, 1]] * 2], [1, 0], initial=0)

    def visits(gamma):
        return jm.state_occupancy(mdp, gamma, jm.Softmax(np.zeros((2, 2))), normalize=False)[0]

    for slope in jax.jacfwd(visits), jax.grad(visits):
        for gamma in np.float32([0.9999, 0.99999, 0.999999]):
            np.testing.assert_allclose(slope(gamma), 0.5 / (1 - float(gamma) / 2) ** 2, 1e-6)
