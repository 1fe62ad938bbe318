"""Kronecker and PostDecision models, against the matrices that they stand for."""

import pickle
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse

import jaxmdp as jm
from jaxmdp._src.kernels import Dense
from tests import oracle
from tests.oracle import assert_close

RANDOM, S, A, U = np.random.default_rng(0), 12, 3, 16
FIRST, LAST = RANDOM.dirichlet(np.ones(3), 4), np.array([[0.25, 0.75], [0, 1]])
AFTER, CHANCES = RANDOM.integers(U, size=(S, A, 2)), RANDOM.dirichlet(np.ones(2), (S, A))
R, POLICY = RANDOM.normal(size=(S, A)), RANDOM.dirichlet(np.ones(A), S)
R[0] = 0


def formed(first=FIRST, last=LAST, chances=CHANCES, ends=True):
    moves = (chances[..., None] * np.kron(np.kron(first, np.eye(2)), last)[AFTER]).sum(axis=2)
    moves[0] = np.eye(S)[0] if ends else moves[0]
    return moves


def build(first=FIRST, last=LAST, chances=CHANCES, ends=True):
    then = jm.Kronecker(first, 2, jm.Sparse([[0, 1], [0, 1]], last))
    return jm.MDP(jm.PostDecision(jm.Sparse(AFTER, chances), then), R, terminal=[0] * ends)


def matrix(model):
    return jax.jit(jax.vmap(model.kernel.expect, out_axes=2))(jnp.eye(model.num_states))


def test_every_form_is_the_matrix_that_it_stands_for():
    then, sparse = np.kron(np.kron(FIRST, np.eye(2)), LAST), scipy.sparse.csr_array
    tall = RANDOM.dirichlet(np.ones(2), 6)
    by_row = np.kron(np.eye(6), tall)
    forms = [
        (jm.PostDecision(AFTER[..., 0], then), 1, then[AFTER[..., 0]]),
        (jm.PostDecision(AFTER[..., 0].T, sparse(then)), 0, then[AFTER[..., 0]]),
        (jm.Kronecker(jm.Kronecker(2, 3), sparse(tall)), 1, by_row.reshape(S, A, S)),
        (jm.Kronecker(6, tall), 0, by_row.reshape(A, S, S).swapaxes(0, 1)),
    ]
    for transitions, axis, expected in forms:
        model = jm.MDP(pickle.loads(pickle.dumps(transitions)), R, action_axis=axis)
        assert_close(matrix(jm.MDP(model.transitions, R)), expected)
    model = pickle.loads(pickle.dumps(build()))
    assert "16 post-decision states, then Kronecker 3 × 2 × 2, 1 terminal" in repr(model)
    assert_close(matrix(jm.MDP(model.transitions, R)), formed())
    assert_close(matrix(build(ends=False).replace(terminal=[0])), formed())


def test_each_capability_agrees_with_the_array():
    values, scores = jnp.asarray(R[:, 1]), jnp.asarray(RANDOM.permutation(S))

    @jax.jit
    def use(kernel):
        return (
            kernel.push(jnp.asarray(R)),
            kernel.drift(values),
            kernel.net_inflow(POLICY, values),
            kernel.best_successor(scores),
            1.0 * (kernel.crossing(jnp.arange(S) % 2) > 0),
            kernel.fold(lambda p, x, y: p * jnp.sin(x - y), values, values[:, None], "sum"),
            kernel.mix(POLICY),
            kernel.merge(POLICY).expect(values),
            kernel.select(scores % A).mix(jnp.ones((S, 1))),
        )

    jax.tree.map(assert_close, use(build().kernel), use(Dense(jnp.asarray(formed()))))


def test_short_rows_are_listed():
    rows, next_states, probabilities = jax.jit(lambda model: model.kernel.entries())(build())
    listed = scipy.sparse.coo_array((probabilities, (rows, next_states))).toarray()
    assert_close(listed.reshape(S, A, S), formed())


def test_rare_moves_survive_beside_large_values():
    rare = np.array([[1, 1e-30], [3e-30, 1]])
    kernel = jm.MRP(jm.Kronecker(rare, rare), np.zeros(4)).kernel
    values, mass = 2.0**40 + np.array([0, 1, 4, 16]), np.array([0.1, 0.2, 0.3, 0.4])
    moves = np.vectorize(Fraction)(np.kron(rare, rare) * (1 - np.eye(4)))
    changes = values[None] - values[:, None]
    np.testing.assert_allclose(kernel.drift(values)[:, 0], np.float64((moves * changes).sum(1)))
    np.testing.assert_allclose(
        kernel.variation(values)[:, 0], np.float64((moves * abs(changes)).sum(1))
    )
    inflow = jax.jit(lambda: kernel.net_inflow(jnp.ones((4, 1)), mass))()
    assert abs(inflow).max() < 1e-28


def test_solves():
    assert_close(jm.solve(build(), 0.9).values, oracle.optimal_values(formed(), R, 0.9))
    chain, paid = oracle.chain(formed(ends=False), R, POLICY)
    assert_close(
        jm.average_reward(build(ends=False), POLICY).gain, np.linalg.matrix_power(chain, 999) @ paid
    )


def test_a_choice_among_many_actions():
    wealth, chain = np.linspace(0, 5, 50), np.array([[0.9, 0.1], [0.1, 0.9]])
    eaten = (1.02 * wealth[:, None] + [0.5, 1.5]).reshape(-1, 1) - wealth
    utility = np.where(eaten > 0, np.sqrt(abs(eaten)), -np.inf)
    after = 2 * np.arange(50) + np.arange(100)[:, None] % 2
    found = jm.solve(jm.MDP(jm.PostDecision(after, jm.Kronecker(50, chain)), utility), 0.95)
    moves = np.kron(np.eye(50), chain)[after]
    assert_close(found.values, oracle.optimal_values(moves, utility, 0.95))


def test_the_derivative_in_each_factor(float32):
    point = FIRST, LAST, CHANCES
    gradient = jax.jit(jax.grad(lambda point: jm.expected_return(build(*point), 0.9, POLICY)))
    for i, slope in enumerate(gradient(point)):
        direction = RANDOM.normal(size=slope.shape)

        def exact(step, i=i, direction=direction):
            moved = formed(*(x + step * direction if j == i else x for j, x in enumerate(point)))
            return oracle.values(moved, R, 0.9, POLICY)[1:].mean()

        expected = (exact(1e-6) - exact(-1e-6)) / 2e-6
        assert (slope * direction).sum() == pytest.approx(expected, rel=1e-4)
    assert all(np.isnan(slope).all() for slope in gradient((2 * FIRST, LAST, CHANCES)))


def test_the_factors_are_sampled_independently():
    count, kernel = 200_000, build().kernel
    bits, ones = jax.random.bits(jax.random.key(0), (count,), jnp.uint32), jnp.ones(count, "int32")
    draw = jax.jit(lambda states: kernel.sampler(None)(bits, states, ones)[0])
    for state in 0, 5:
        shares, chances = np.bincount(draw(state * ones), minlength=S) / count, formed()[state, 1]
        assert (abs(shares - chances) <= 4.5 * np.sqrt(chances / count)).all()


@pytest.mark.parametrize(
    ("transitions", "message"),
    [
        (jm.Kronecker(2, [[0.5, 0.4], [0, 1]]), "row 0 of Kronecker factor 1, whose entries sum"),
        (jm.Kronecker(2, [[2, -1], [0, 1]]), "give column 1 the probability -1"),
        (jm.Kronecker(2, [0.5, 0.5]), "factor 1 must be a matrix"),
        (jm.Kronecker(FIRST), r"\(S, S\) in an MRP, not \(4, 3\)"),
        (jm.Kronecker(10**6, 10**6), "over the limit"),
        (jm.PostDecision([0, 1, 2, 4], 4), "state 3 lead to post-decision state 4"),
        (jm.PostDecision([0, 1, 2, 3], FIRST), r"shape \(U, 4\), not \(4, 3\)"),
        (jm.PostDecision([0.0, 1, 2, 3], 4), "must hold integers"),
    ],
)
def test_bad_factors_are_named(transitions, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jm.MRP(transitions, np.zeros(4))


def test_a_way_out_that_float32_loses_is_noticed(float32):
    harmless = jm.Kronecker([[0.5, 0.5], [1, 1e-50]], 2)
    assert jm.stationary_distribution(jm.MRP(harmless, np.zeros(4))).sum() == pytest.approx(1)
    with pytest.raises(ValueError, match="below 1e-38"):
        jm.average_reward(jm.MRP(jm.Kronecker(2, [[1, 1e-50], [0, 1]], LAST), np.zeros(8)))


def test_rows_that_nothing_uses_may_hold_anything():
    moves = jm.PostDecision([[0, -1], [1, 2]], [[0, 1], [0.5, 0.5], [np.nan, 7]])
    model = jm.MDP(moves, [[1, -np.inf], [2, -np.inf]])
    assert_close(matrix(model)[:, 0], [[0, 1], [0.5, 0.5]])
