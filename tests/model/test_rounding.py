"""Probabilities that rounding has moved, and those too small for float32."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.sparse

import jaxmdp as jm
from jaxmdp._src.model.policy import standardize
from tests import oracle
from tests.forms import FORMS

P, R, POLICY = oracle.random_mdp(0, 3, 2)


@pytest.mark.parametrize("form", FORMS.values())
def test_transitions_that_are_off_by_rounding_pass(form, either_float):
    rows = np.array([[1 - 0.8 - 0.2, 0.8, 0.2], [0.333333] * 3, [0, 0, 1]])[:, None]
    kernel = form(rows, np.ones((3, 1))).kernel
    matrix = jax.jit(lambda kernel: kernel.mix(jnp.ones((3, 1))))(kernel)
    np.testing.assert_allclose(matrix, [[0, 0.8, 0.2], [1 / 3] * 3, [0, 0, 1]], rtol=3e-7)


def test_a_wide_row_that_leaks_is_still_refused():
    with pytest.raises(ValueError, match=r"sum to 0\.99999"):
        jm.MRP(0.99999 * np.eye(1000), np.zeros(1000))


def test_a_negative_rounding_error_counts_as_zero_and_keeps_its_derivative():
    def total(stay, start, take):
        rows = [[[stay, 1 - stay], [0, 1]], [[0, 1], [0, 1]]]
        mdp = jm.MDP(rows, [[1, 3], [0, 0]], initial=[1 - start, start])
        return jm.expected_return(mdp, 0.5, [[1 - take, take], [1, 0]])

    assert total(-1e-16, -1e-16, -1e-16) == 1
    # J = (1 − start) (1 + 2 take) / (1 − (1 − take) stay / 2)
    slopes = jax.jit(jax.grad(total, (0, 1, 2)))(-1e-16, -1e-16, -1e-16)
    assert slopes == pytest.approx((0.5, -1, 2))


def test_a_float32_policy_or_start_may_drift(either_float):
    mdp = jm.MDP(P, R, initial=np.float32([0.5004, 0.5004, 0]))
    expected = oracle.values(P, R, 0.9, POLICY)[:2].mean()
    assert jm.expected_return(mdp, 0.9, np.float32(1.0008 * POLICY)) == pytest.approx(
        expected, 1e-5
    )
    with pytest.raises(ValueError, match=r"sums to 1\.002"):
        jm.values(mdp, 0.9, np.float32(1.0021 * POLICY))


def test_a_float64_policy_may_not():
    with pytest.raises(ValueError, match=r"sums to 1\.0008"):
        jm.values(jm.MDP(P, R), 0.9, 1.0008 * POLICY)


def test_a_policy_that_is_right_is_not_rounded_again(float32):
    policy = np.float32([[0.3, 0.7 + 1e-7]] * 3)
    assert (jax.jit(standardize)(jm.MDP(P, R), policy)[0] == policy).all()


def test_projected_gradient_ascent_reaches_the_optimum(float32):
    mdp = jm.examples.garnet(20, 4, 3)

    def ascend(_, policy):
        slope = jax.grad(jm.expected_return, 2)(mdp, 0.9, policy)
        return jax.vmap(optax.projections.projection_simplex)(policy + slope)

    policy = jax.lax.fori_loop(0, 3000, ascend, jnp.full((20, 4), 0.25))
    transitions, rewards = np.asarray(mdp.transitions, float), np.asarray(mdp.rewards, float)
    np.testing.assert_allclose(
        oracle.values(transitions, rewards, 0.9, np.asarray(policy, float)),
        oracle.optimal_values(transitions, rewards, 0.9),
        rtol=1e-3,
    )


@pytest.mark.parametrize(
    "form", [np.array, pytest.param(scipy.sparse.csr_array, marks=pytest.mark.thorough)]
)
@pytest.mark.parametrize("back", [3e-45, 1e-37])
def test_a_long_run_that_rests_on_underflow_is_refused(float32, form, back):
    chain = jm.MRP(form([[1, 1e-45], [back, 1]]), [0, 1], initial=0).replace(rewards=[1, 2])
    with pytest.raises(ValueError, match="float64"):
        jm.average_reward(chain)
    if form is np.array:
        assert jm.values(chain, 0.5).tolist() == [2, 4]
        assert np.isnan(jax.jit(jm.average_reward)(chain).gain).all()


@pytest.mark.thorough
def test_a_total_that_rests_on_underflow_is_refused(float32):
    # State 0 is worth 1, but in float32 it would seem to stay for ever and be worth 0.
    chain = jm.MRP([[1, 1e-45, 0], [0, 0, 1], [0, 0, 1]], [0, 1, 0])
    with pytest.raises(ValueError, match="float64"):
        jm.values(chain, 1)


def test_traced_transitions_tell_underflow_from_zero(float32):
    def worth(chance, gamma):
        rows = jnp.array([[1.0, 0, 0], [0, 0, 1], [0, 0, 1]]).at[0, 1].set(chance)
        return jm.values(jm.MRP(rows, [0, 1, 0]), gamma)[0]

    chances, gammas = np.float32([1e-45, 1e-45, 0, -0.0, 1e-20]), np.float32([1, 0.5, 1, 1, 1])
    np.testing.assert_allclose(jax.vmap(worth)(chances, gammas), [np.nan, 0, 0, 0, 1], rtol=1e-6)


def test_a_saturated_softmax_fails_only_where_it_decides_the_total(float32):
    # Action 0 waits for free, and action 1 ends the episode and pays 1.
    mdp = jm.MDP([np.eye(2)] * 2, [[0, 1], [0, 0]], terminal=[1])
    logits = jnp.array([[0, -200], [-200, 0], [0, -np.inf]])[:, None].repeat(2, axis=1)
    worth = jax.vmap(lambda x: jm.expected_return(mdp, 1, jm.softmax_policy(mdp, x)))(logits)
    np.testing.assert_array_equal(worth, [np.nan, 1, 0])


@pytest.mark.thorough
def test_underflow_survives_every_way_of_making_a_model(float32):
    def step(chance, state, _, leaves):
        return jnp.where(state == 0, leaves, 2), jnp.where(leaves, chance, 1 - chance), state == 1

    mdp = jm.MDP.from_function(step, 3, 2, 2, params=1e-50, tabulate=False)
    for model in mdp, mdp.to_dense():
        with pytest.raises(ValueError, match="float64"):
            jm.values(jm.induced_mrp(model, np.full((3, 2), 0.5)), 1)
    with jax.enable_x64(), pytest.raises(ValueError, match="float64"):
        jm.values(model, 1, [0, 0, 0])


@pytest.mark.thorough
def test_an_optimum_that_rests_on_underflow_is_refused(float32):
    # Waiting in state 0 would earn 10 in the end, where leaving earns 1.
    moves = [[[1, 1e-45, 0], [0, 0, 1]], [[0, 0, 1]] * 2, [[0, 0, 1]] * 2]
    mdp = jm.MDP(moves, [[0, 1], [10, 10], [0, 0]])
    with pytest.raises(ValueError, match="float64"):
        jm.solve(mdp, 1)
    assert jm.solve(mdp.replace(rewards=[[-1, 1], [10, 10], [0, 0]]), 1).values[0] == 1
    with pytest.raises(ValueError, match="float64"):
        jm.solve_average(jm.MDP([[[1, 1e-45], [1, 0]], [[0, 1]] * 2], [[0, 1], [2, 2]]))


def test_underflow_is_judged_for_the_policy_at_hand(float32):
    mdp = jm.MDP([[[1, 1e-300], [0.5, 0.5]], [[1e-300, 1], [0.5, 0.5]]], [0, 1])
    assert jm.average_reward(mdp, [1, 1]).distribution.tolist() == [0.5, 0.5]
    with pytest.raises(ValueError, match="float64"):
        jm.average_reward(mdp, [0, 0])


@pytest.mark.parametrize("factored", [False, pytest.param(True, marks=pytest.mark.thorough)])
def test_a_policy_whose_underflow_decides_the_long_run_is_refused(float32, factored):
    moves = jm.PostDecision([[0, 1]] * 2, np.eye(2)) if factored else [np.eye(2)] * 2
    mdp = jm.MDP(moves, [0, 1], initial=0)
    with pytest.raises(ValueError, match="float64"):
        jm.stationary_distribution(mdp, [[1, 1e-45], [3e-45, 1]])
    with pytest.raises(ValueError, match="float64"):
        jm.stationary_distribution(mdp, jm.Softmax(np.array([[0, -100], [-101, 0.0]])))
    if not factored:
        assert jm.average_reward(mdp, [[1e-45, 1], [1e-45, 1]]).distribution.tolist() == [0, 1]
