"""A storage that defines only its shape and two products works with every kind of call."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse

import jaxmdp as jm
from jaxmdp._src.kernels import Dense, Storage
from jaxmdp._src.support.types import pytree
from tests import forms, oracle
from tests.oracle import assert_close


@pytree
class LowRank(Storage):
    left: jax.Array
    right: jax.Array

    @property
    def shape(self):
        return self.left.shape[-3:-1]

    def expect(self, values):
        return self.left @ (self.right @ values)

    def push(self, mass):
        return jnp.einsum("sa,sau->u", mass, self.left) @ self.right


RANDOM = np.random.default_rng(0)
LEFT, RIGHT = RANDOM.dirichlet(np.ones(2), (5, 2)), np.array([[1, 2, 0, 1, 0], [0, 0, 2, 1, 1]]) / 4
R, POLICY = RANDOM.normal(size=(5, 2)), RANDOM.dirichlet(np.ones(2), 5)
R[0] = 0
P = LEFT @ RIGHT
ENDING = np.where(np.arange(5)[:, None, None] == 0, np.eye(5)[0], P)


def build(right=RIGHT):
    return jm.MDP(LowRank(LEFT, right), R, terminal=[0])


def test_discounted_calls():
    mdp, successor = build(), oracle.successor(ENDING, 0.9, POLICY)
    assert repr(mdp).startswith("MDP(5 states, 2 actions, LowRank, 1 terminal")
    values = oracle.values(ENDING, R, 0.9, POLICY)
    assert_close(jm.values(mdp, 0.9, POLICY), values)
    assert_close(jm.values(jm.induced_mrp(mdp, POLICY), 0.9), values)
    assert_close(jm.state_occupancy(mdp, 0.9, POLICY), 0.1 * mdp.initial @ successor)
    assert_close(jm.solve(mdp, 0.9).values, oracle.optimal_values(ENDING, R, 0.9))


def test_the_long_run():
    chain, paid = oracle.chain(ENDING, R, POLICY)
    visits = np.linalg.inv(np.eye(4) - chain[1:, 1:])
    assert_close(jm.values(build(), 1.0, POLICY)[1:], visits @ paid[1:])
    assert_close(jm.state_occupancy(build(), 1.0, POLICY, normalize=False)[1:], visits.mean(axis=0))
    chain, paid = oracle.chain(P, R, POLICY)
    gain = jm.average_reward(jm.MDP(LowRank(LEFT, RIGHT), R), POLICY).gain
    assert_close(gain, np.linalg.matrix_power(chain, 200) @ paid)


def test_the_gradient_in_a_factor():
    direction = np.array([[1, -1, 0, 0, 0], [0, 0, 1, 0, -1]])

    def exact(step):
        moved = np.concatenate([ENDING[:1], LEFT[1:] @ (RIGHT + step * direction)])
        return oracle.values(moved, R, 0.9, POLICY)[1:].mean()

    slope = jax.grad(lambda step: jm.expected_return(build(RIGHT + step * direction), 0.9, POLICY))
    assert jax.jit(slope)(0.0) == pytest.approx((exact(1e-6) - exact(-1e-6)) / 2e-6, rel=1e-6)


def test_sampling():
    estimate = jm.monte_carlo(jax.random.key(0), build(), 0.9, POLICY, episodes=2000)
    error = abs(estimate.values - oracle.values(ENDING, R, 0.9, POLICY))
    assert (error <= 4 * estimate.std_errors)[1:].all()


def test_each_default_agrees_with_the_array():
    factored, dense = LowRank(LEFT, RIGHT), Dense(jnp.asarray(P))
    values, scores = jnp.asarray(R[:, 0]), jnp.array([3, 9, 4, 1, 7])

    @jax.jit
    def use(kernel):
        return (
            kernel.drift(values),
            kernel.net_inflow(POLICY, values),
            kernel.best_successor(scores),
            kernel.spread(lambda p, here: p * p * here, jnp.asarray(R), values),
            kernel.mix(POLICY),
        )

    jax.tree.map(assert_close, use(factored), use(dense))


def test_what_it_cannot_do_or_hold_is_refused():
    with pytest.raises(ValueError, match="state 0, action 0 give next state 1"):
        jm.MDP(LowRank(LEFT, RIGHT + np.array([2, -2, 0, 0, 0])), R)
    with pytest.raises(ValueError, match=r"LowRank.*no array with one for each transition"):
        jm.MDP(LowRank(LEFT, RIGHT), P)
    with pytest.raises(ValueError, match="cannot be split"):
        jm.values(build(), 0.9, POLICY, mesh=jax.make_mesh((3,), ("states",)))


def test_a_chain_lists_its_entries_with_the_overflow():
    transitions, rewards, policy = oracle.random_mdp(0, 48, 3)
    transitions[1, 0] = 1 / 48
    model = forms.as_scipy(transitions, rewards)
    assert "sparse with 477 entries" in repr(model)
    states, next_states, probabilities = model.kernel.weighted(jnp.asarray(policy)).entries()
    matrix = scipy.sparse.coo_array((probabilities, (states, next_states))).toarray()
    assert_close(matrix, oracle.chain(transitions, rewards, policy)[0])
