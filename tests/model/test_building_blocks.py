"""Applying, listing and stacking models, and rewards in terminal states."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose

import jaxmdp as jm
from tests.forms import FORMS

RANDOM = np.random.default_rng(0)
P = RANDOM.dirichlet(np.ones(5), (5, 2))
P[4] = np.eye(5)[4]
R = RANDOM.normal(size=(5, 2)) * (np.arange(5) < 4)[:, None]


def ragged(seed, size=70):
    """A chain with one long row, and so an overflow, and a reward for each transition."""
    random = np.random.default_rng(seed)
    matrix = np.roll(np.eye(size), 1, axis=1)
    matrix[seed, : size - seed] = random.dirichlet(np.ones(size - seed))
    rewards = random.normal(size=(size, size)) * (matrix > 0)
    return jm.MRP(scipy.sparse.csr_array(matrix), rewards), matrix, rewards


def as_post_decision(transitions, rewards, **options):
    after = np.arange(rewards.size).reshape(rewards.shape)
    return jm.MDP(jm.PostDecision(after, transitions.reshape(rewards.size, -1)), rewards, **options)


STORAGES = FORMS | {"factored": as_post_decision}


@pytest.mark.parametrize("form", STORAGES)
def test_every_form_is_applied_and_written_out(form):
    model = STORAGES[form](P, R, terminal=[4])
    features, mass = RANDOM.normal(size=(5, 3, 2)), RANDOM.normal(size=(5, 2))
    assert_allclose(jm.expect(model, features), np.einsum("sat,tij->saij", P, features))
    assert_allclose(jm.push(model, mass), np.einsum("sat,sa->t", P, mass))
    assert_allclose(model.to_dense().transitions, P, atol=1e-15)


def test_products_of_an_mrp_and_their_refusals():
    chain, columns = jm.MRP(P[:, 0], R[:, 0]), RANDOM.normal(size=(5, 3))
    assert_allclose(jm.push(chain, columns), P[:, 0].T @ columns)
    assert_allclose(jax.jacrev(jm.expect, 1)(chain, jnp.ones(5)), P[:, 0])
    assert chain.transition_rewards is None
    with pytest.raises(ValueError, match=r"shape \(5, \.\.\.\)"):
        jm.expect(chain, np.ones(4))
    with pytest.raises(ValueError, match=r"f\[0\] is -inf"):
        jm.expect(chain, np.full(5, -np.inf))
    broken = jax.jit(lambda rows: jm.expect(jm.MRP(rows, R[:, 0]), jnp.ones(5)))(2 * P[:, 0])
    assert np.isnan(broken).all()


def test_transition_rewards_survive_every_layout():
    model, matrix, rewards = ragged(1)
    assert model.transitions.overflow is not None
    assert_allclose(model.to_dense().transition_rewards, rewards)
    again = model.replace(rewards=model.transition_rewards)
    assert_allclose(again.rewards, (matrix * rewards).sum(axis=1))
    computed = FORMS["function"](P, R, terminal=[4]).transition_rewards
    assert_allclose(computed.probabilities, np.broadcast_to(R[..., None], P.shape))


def test_an_array_keeps_the_mark_of_a_transition_too_rare_for_float32(float32):
    rare = jm.MRP(jm.Sparse([[0, 1], [1, 0]], [[1, 1e-45], [1, 0]]), [0, 1])
    assert (np.asarray(rare.to_dense().transitions) > 0).tolist() == [[True, True], [False, True]]


def test_sparse_models_are_padded_into_a_stack_that_sweep_takes():
    members = [ragged(1), ragged(5)]
    cycle = np.roll(np.eye(70), 2, axis=1)
    members.append((jm.MRP(scipy.sparse.csr_array(cycle), cycle), cycle, cycle))
    swept = jm.sweep(jm.stack(model for model, *_ in members), [0.5, 0.9])
    for found, (_, matrix, rewards) in zip(swept, members, strict=True):
        for values, gamma in zip(found, (0.5, 0.9), strict=True):
            exact = np.linalg.solve(np.eye(70) - gamma * matrix, (matrix * rewards).sum(axis=1))
            assert_allclose(values, exact, atol=1e-8)


def test_a_stack_says_what_differs_and_which_member_failed():
    model = jm.MDP(P, R)
    others = {
        "time_limit": model.replace(time_limit=3),
        "to_dense": FORMS["sparse"](P, R),
        "an MRP": jm.MRP(P[:, 0], R[:, 0]),
        "each transition": jm.MDP(P, P),
    }
    for words, other in others.items():
        with pytest.raises(ValueError, match=rf"models\[1\].*{words}"):
            jm.stack([model, other])
    masked = jm.stack([model, model.replace(action_mask=[[1, 0]] * 5)])
    policies = np.array([[0] * 5, [1] * 5])
    with pytest.raises(ValueError, match=r"models\[1\], policies\[1\].*masked"):
        jm.sweep(
            masked, [0.5], policies, of=lambda *given: jm.backup(*given[:2], R[:, 0], given[2])
        )


def test_garnets_from_keys():
    keys = jax.random.split(jax.random.key(0), 400)
    rows = np.asarray(jax.vmap(lambda key: jm.examples.garnet(6, 2, 3, seed=key))(keys).transitions)
    assert ((rows > 0).sum(axis=-1) == 3).all()
    assert_allclose(rows.mean(axis=(0, 1, 2)), 1 / 6, atol=0.015)
    assert_allclose((rows**2).sum(axis=-1).mean(), 1 / 2, atol=0.01)
    with pytest.raises(TypeError, match=r"jax\.random\.key"):
        jax.vmap(lambda seed: jm.examples.garnet(6, 2, 3, seed=seed))(jnp.arange(2))


@pytest.mark.parametrize("form", ["dense", "function"])
def test_terminal_rewards(form):
    paid = np.arange(1.0, 6)
    model = FORMS[form](P, R, terminal=[4], terminal_rewards="on_arrival").replace(rewards=paid)
    playing = (np.arange(5) < 4)[:, None]
    assert_allclose(model.rewards, playing * (paid[:, None] + 5 * P[..., 4]))
    each = playing[..., None] * (paid[:, None, None] + 5 * np.eye(5)[4]) * np.ones(P.shape)
    assert_allclose(model.to_dense().transition_rewards, each)
    moved = model.replace(transitions=P[:, ::-1])
    assert_allclose(moved.rewards, model.rewards[:, ::-1])
    slope = jax.grad(lambda r: model.replace(rewards=r).rewards.sum())(paid)
    assert_allclose(slope, [2, 2, 2, 2, P[:4, :, 4].sum()])
    assert_allclose(model.replace(terminal_rewards="ignore").rewards[:, 0], [1, 2, 3, 4, 0])
    with pytest.raises(ValueError, match="one finite number"):
        model.replace(rewards=np.arange(10.0).reshape(5, 2))
    with pytest.raises(ValueError, match="on_arrival"):
        model.replace(terminal_rewards=None)
