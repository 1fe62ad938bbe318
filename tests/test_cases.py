"""Small inputs on which similar libraries have gone wrong."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmdp as jm
from tests.forms import line, two_state
from tests.oracle import assert_close, random_mdp

METHODS = ["auto", "direct", "iterative", "krylov"]
CONTROL_METHODS = ["auto", "value_iteration", "policy_iteration"]


def two_state_values(gamma):
    return 2 / (1 - gamma) + np.array([-1, 1]) / (1 - gamma / 2)


@pytest.mark.parametrize("method", METHODS)
def test_stopping_certifies_the_values_and_nothing_caps_the_steps(method, either_float):
    assert two_state_values(0.99)[0] == pytest.approx(20000 / 101)
    for gamma in (0, 0.99, 0.999):
        result = jm.evaluate(two_state(), gamma, method=method)
        assert result.converged
        assert_close(result.values, two_state_values(gamma), either_float)
    flat = jm.evaluate(two_state().replace(rewards=[2, 2]), 0.75, method=method)
    assert_close(flat.values, [8, 8], either_float)


@pytest.mark.parametrize("method", ["auto", "iterative"])
def test_float32_does_not_stall(method, float32):
    model = jm.MRP([[1]], [1])
    assert_close(jm.evaluate(model, 0.9999, method=method).values, [10000], 1e-6)
    assert_close(jax.jit(jm.values)(model, 0.9999), [1 / (1 - float(np.float32(0.9999)))], 1e-6)


def test_float32_backups_stop_on_a_periodic_chain(float32):
    result = jm.evaluate(jm.MRP([[0, 1], [1, 0]], [1, -1]), 0.99, method="iterative")
    assert result.converged
    assert result.steps < 3000
    assert_close(result.values, np.array([1, -1]) / 1.99, 1e-6)


def test_policy_iteration_does_not_cycle_on_ties(either_float):
    solution = jm.solve(jm.MDP(random_mdp(0)[0], np.ones(5)), 0.9, method="policy_iteration")
    assert solution.steps <= 2
    assert solution.optimal_actions.all()
    assert_close(solution.values, np.full(5, 10), either_float)


def test_rows_must_sum_to_one_within_float32_rounding():
    with pytest.raises(ValueError, match=r"state 0 sum to 1\.2"):
        jm.MRP(1.2 * two_state().transitions, [1, 3])
    thirds = jm.MRP(np.full((3, 3), 1 / 3, np.float32), [1, 1, 1])
    assert_close(jm.values(thirds, 0.9999), np.full(3, 10000))


@pytest.mark.parametrize("axis", [0, 1])
def test_either_action_axis(axis):
    by_state = np.array([np.eye(2), np.eye(2)])
    mdp = jm.MDP(by_state if axis else by_state.swapaxes(0, 1), [[1, 2], [0, 3]], action_axis=axis)
    assert_close(jm.solve(mdp, 0.5).values, [5, 6])


@pytest.mark.parametrize("method", CONTROL_METHODS)
def test_an_illegal_free_loop_is_not_taken(method):
    mask = [[False, True], [True, True]]
    mdp = jm.MDP([np.eye(2)] * 2, [[0, -4], [0, 0]], terminal=[1], action_mask=mask)
    solution = jm.solve(mdp, 0.9, method=method)
    assert_close(solution.action_values, [[-np.inf, -4], [0, 0]])
    assert_close(solution.values, [-4, 0])


@pytest.mark.parametrize("method", CONTROL_METHODS)
def test_a_distant_gain_is_found(method):
    solution = jm.solve(
        jm.MDP([np.eye(2), [[0, 1]] * 2], [[1, -500], [2, 2]]), 0.999, method=method
    )
    assert_close(solution.values, [1498, 2000])
    assert solution.actions[0] == 1


def test_masked_logits_have_no_gradient():
    mdp = jm.MDP(np.ones((1, 3, 1)), [0], action_mask=[[True, True, False]])

    def entropy(logits):
        return jax.scipy.special.entr(jm.softmax_policy(mdp, logits)).sum()

    value, gradient = jax.value_and_grad(entropy)(jnp.zeros((1, 3)))
    assert value == pytest.approx(np.log(2))
    np.testing.assert_allclose(gradient, 0, atol=1e-15)


@pytest.mark.parametrize("method", METHODS)
def test_a_line_defeats_no_solver(method):
    assert jm.evaluate(line(200), 0.999, method=method).values[0] == pytest.approx(0.8194682978)


def test_the_backward_solve_and_occupancy_are_transposed():
    chain = jm.MRP([[0, 1], [0, 1]], [0, 0], initial=0)
    gradient = jax.grad(lambda r: jm.values(chain.replace(rewards=r), 0.75)[0])(jnp.zeros(2))
    assert_close(gradient, [1, 3])
    assert_close(jm.state_occupancy(chain, 0.75), [0.25, 0.75])
    assert_close(jm.state_occupancy(chain, 0.75, normalize=False), [1, 3])


def test_the_gradient_of_backups_is_not_unrolled():
    def value(gamma):
        return jm.evaluate(jm.MRP([[1]], [1]), gamma, method="iterative", tol=1.0).values[0]

    assert jax.grad(value)(0.99) == pytest.approx(10000)


def test_the_soft_backup_does_not_overflow(either_float):
    solution = jm.solve(jm.MDP(np.ones((1, 2, 1)), [[100, 100]]), 0.5, temperature=1)
    assert_close(solution.values, [2 * (100 + np.log(2))], either_float)
