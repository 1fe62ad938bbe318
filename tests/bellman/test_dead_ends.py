"""States worth −inf: those whose every reward is, and at γ = 1 those whose total falls for ever."""

import jax
import numpy as np
import pytest

import jaxmdp as jm
from tests.oracle import assert_close

INF = np.inf


def shortcut(pit=-1.0, pit_back=None):
    """From 0, a shortcut ends with 0.9 or falls into a pit of two states. The long way is safe."""
    transitions = np.zeros((4, 2, 4))
    transitions[0] = [[0, 0.1, 0, 0.9], [0.5, 0, 0, 0.5]]
    transitions[1, :, 2] = transitions[2, :, 1] = 1
    back = pit if pit_back is None else pit_back
    return jm.MDP(transitions, [[-1, -3], [pit] * 2, [back] * 2, [0, 0]], terminal=[3], initial=0)


LONG_WAY, SHORT_WAY = np.array([1, 0, 0, 0]), np.array([0, 0, 0, 0])


@pytest.mark.parametrize(("pit", "back"), [(-1, -1), (-2, 1), (-INF, 0)])
def test_a_pit_is_worth_minus_infinity_and_the_rest_is_solved(pit, back, either_float):
    mdp, values = shortcut(pit, back), [-6, -INF, -INF, 0]
    table = [[-INF, -6], [-INF, -INF], [-INF, -INF], [0, 0]]
    solution = jm.solve(mdp, 1)
    assert solution.converged and solution.actions[0] == 1
    assert_close(solution.values, values, either_float)
    assert_close(solution.action_values, table, either_float)
    assert_close(jm.evaluate(mdp, 1, LONG_WAY).values, values, either_float)
    assert_close(jm.action_values(mdp, 1, LONG_WAY), table, either_float)
    assert_close(jm.expected_return(mdp, 1, LONG_WAY), -6, either_float)
    assert_close(jm.optimal_backup(mdp, 1, solution.values), values, either_float)
    assert jm.advantages(mdp, 1, LONG_WAY)[0, 0] == -INF
    with pytest.raises(jm.ConvergenceError, match=r"never ends|No state has a finite"):
        jm.expected_return(mdp, 1, SHORT_WAY)


@pytest.mark.parametrize("back", [1, 2])
def test_a_pit_that_does_not_lose_is_an_error(back):
    for call in (jm.solve, lambda *given: jm.values(*given, LONG_WAY)):
        with pytest.raises(jm.ConvergenceError, match="never ends"):
            call(shortcut(-1, back), 1)


@pytest.mark.thorough
def test_gradients_pass_a_pit_by_and_a_batch_keeps_its_members_apart():
    def best(cost, gamma):
        mdp = shortcut()
        return jm.solve(mdp.replace(rewards=mdp.rewards.at[0, 1].set(cost)), gamma).values[0]

    values, slopes = jax.vmap(jax.value_and_grad(best), (None, 0))(-3.0, np.array([0.5, 1]))
    assert_close(values, [-1.1, -6])
    assert_close(slopes, [0, 2])
    gradient = jax.grad(jm.expected_return, 2)(shortcut(), 1, np.eye(2)[LONG_WAY])
    np.testing.assert_allclose(gradient[0], [np.nan, -12])


def cake():
    """Wealth 0 to 3. The action is the next wealth, and eating nothing is ruin."""
    eaten = np.subtract.outer(np.arange(4), np.arange(4))
    rewards = np.where(eaten > 0, np.log(np.maximum(eaten, 1)), -INF)
    return jm.MDP(np.broadcast_to(np.eye(4), (4, 4, 4)), rewards)


@pytest.mark.parametrize("temperature", [None, 1e-9])
def test_ruin_within_a_horizon(temperature, either_float):
    plan = jax.jit(lambda mdp: jm.solve(mdp, 0.5, horizon=2, temperature=temperature))(cake())
    expected = [[-INF, -INF, 0, np.log(2)], [-INF, 0, np.log(2), np.log(3)]]
    assert_close(plan.values, expected, 1e-6)
    assert_close(jm.values(cake(), 0.5, plan.policy, horizon=2), expected[0], 1e-6)
    table = jm.action_values(cake(), 0.5, plan.policy, horizon=2)
    assert_close(table, plan.action_values[0], 1e-6)
    assert table[3, 0] == -INF


def test_certain_ruin_is_an_error():
    for horizon in (None, 4):
        with pytest.raises(jm.ConvergenceError, match="dead end, such as state 0"):
            jm.solve(cake(), 0.5, horizon=horizon)
