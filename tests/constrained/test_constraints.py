import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.optimize import linprog

import jaxmdp as jm
from jaxmdp._src.constrained import column_generation as constraints
from jaxmdp._src.constrained.budgets import solve_constrained
from tests import oracle
from tests.oracle import assert_close

SHAPE = 12, 3
ONE_STATE = [[[1.0]] * 2], [[1, 3]]
LOOP_OR_END = [[[1, 0], [0, 1]], [[0, 1], [0, 1]]]


def random_problem(seed, gamma):
    """The last state is terminal, and the budgets are what a random policy spends."""
    transitions, rewards, policy = oracle.random_mdp(seed, *SHAPE)
    transitions = 0.98 * transitions + 0.02 * np.eye(12)[-1]
    transitions[-1], rewards[-1] = 0, 0
    mask = np.ones(SHAPE, bool)
    mask[:4, 0] = False
    policy = policy * mask / (policy * mask).sum(axis=1, keepdims=True)
    costs = np.random.default_rng(seed + 100).random((4, *SHAPE))
    return transitions, rewards, mask, costs, totals(transitions, costs, gamma, policy)


def totals(transitions, tables, gamma, policy):
    visits = oracle.successor(transitions, gamma, policy)[0, :-1, None] * policy[:-1]
    return np.tensordot(tables[:, :-1], visits)


def linear_program(transitions, rewards, mask, costs, budgets, gamma):
    """The optimal return from state 0, and the multipliers."""
    flow = (np.eye(12)[:, None] - gamma * transitions)[:-1, :, :-1][mask[:-1]].T
    played = mask & (np.arange(12) < 11)[:, None]
    program = linprog(-rewards[played], costs[:, played], budgets, flow, np.eye(11)[0])
    return -program.fun, -program.ineqlin.marginals


def check_against_the_program(build, seed, gamma):
    transitions, rewards, mask, costs, budgets = problem = random_problem(seed, gamma)
    mdp = build(transitions, rewards, initial=0, terminal=[11], action_mask=mask)
    result = solve_constrained(mdp, gamma, costs, budgets)
    best, multipliers = linear_program(*problem, gamma)
    assert_close(result.expected_return, best, 1e-6)
    assert_close(result.multipliers, multipliers, 1e-5)

    policy = np.array(result.policy, float)
    policy /= policy.sum(axis=1, keepdims=True)
    assert_close(totals(transitions, rewards[None], gamma, policy), [best], 1e-6)
    assert_close(totals(transitions, costs, gamma, policy), result.costs, 1e-6)
    assert (result.costs <= budgets * (1 + 1e-6)).all()
    assert not policy[~mask].any()
    assert result.policy.dtype == jnp.zeros(()).dtype


@pytest.mark.parametrize("gamma", [0.5, 0.99, 1])
@pytest.mark.parametrize("seed", range(2))
def test_agrees_with_the_linear_program(either_float, seed, gamma):
    check_against_the_program(jm.MDP, seed, gamma)


def test_a_function_model_needs_no_table():
    def step(params, state, action, outcome):
        return outcome, params[0][state, action, outcome], params[1][state, action]

    def build(transitions, rewards, **options):
        params = jnp.asarray(transitions), jnp.asarray(rewards)
        return jm.MDP.from_function(step, *SHAPE, 12, params=params, tabulate=False, **options)

    check_against_the_program(build, 0, 0.9)


@pytest.mark.parametrize(
    ("budget", "best", "multiplier"), [(0, 2, None), (0.5, 3, 2), (5, 6, 0), (np.inf, 6, 0)]
)
@pytest.mark.parametrize("unit", [1e-12, 1, 1e12])
def test_the_frontier_in_any_unit(budget, best, multiplier, unit):
    result = solve_constrained(jm.MDP(*ONE_STATE), 0.5, [[[0, unit]]], [budget * unit])
    assert_close(result.expected_return, best)
    assert_close(result.occupancy, [[(6 - best) / 4, (best - 2) / 4]])
    if multiplier is not None:
        assert_close(result.multipliers, [multiplier / unit])


@pytest.mark.parametrize("big", [1e9, 1e20])
def test_one_huge_entry_loosens_nothing(either_float, big):
    def solved(rewards, costs, budget):
        result = solve_constrained(jm.MDP([[[1.0]] * 4], [rewards]), 0.5, [[costs]], [budget])
        return [result.expected_return, result.costs[0]]

    # Every total is twice the mean of a step's.
    assert_close(solved([0, 0, 1, 2], [0, 0, 1, big], 1), [1, 1], 1e-6)
    assert_close(solved([-big, 0, 1.8, 2], [0, 1, 2, 3], 4), [3.6, 4], 1e-6)
    assert_close(solved([0, 0, 1, 3 * big], [0, 0, 1, big], 1), [3, 1], 1e-6)
    with pytest.raises(ValueError, match=r"the least .* is 2\."):
        solved([0, 0, 1, 2], [1, 1, 2, big], 1)


def test_an_action_with_a_huge_penalty_is_as_good_as_masked():
    transitions, rewards, mask, costs, budgets = problem = random_problem(0, 0.99)
    best, _ = linear_program(*problem, 0.99)
    rewards[:2, 0], costs[0, 2:4, 0] = -1e15, 1e15
    assert not mask[:4, 0].any()
    mdp = jm.MDP(transitions, rewards, initial=0, terminal=[11])
    result = solve_constrained(mdp, 0.99, costs, budgets)
    assert_close(result.expected_return, best, 1e-6)
    assert (result.costs <= budgets * (1 + 1e-6)).all()


@pytest.mark.parametrize("policy", [[[0.5, 0.5]], [[1.0, 0.0]]], ids=["over budget", "too poor"])
def test_a_final_policy_that_misses_is_not_returned(monkeypatch, policy):
    monkeypatch.setattr(constraints, "policy_from_occupancy", lambda *_, **__: policy)
    with pytest.raises(jm.ConvergenceError, match="cannot be certified"):
        solve_constrained(jm.MDP(*ONE_STATE), 0.5, [[[0, 1]]], [0.5])


@pytest.mark.parametrize(("reward", "budget"), [(-1, 2), (1, 0)])
def test_resting_for_free_can_be_the_optimum(reward, budget):
    mdp = jm.MDP(LOOP_OR_END, [[0, reward], [0, 0]], terminal=[1])
    result = solve_constrained(mdp, 1, [[[0, 1], [0, 0]]], [budget])
    assert (result.policy[0].tolist(), result.expected_return, result.costs[0]) == ([1, 0], 0, 0)


def test_dead_ends_are_avoided_or_named():
    arrays = np.eye(2)[[[0, 0, 1], [1, 1, 1]]], [[1, 3, 9], [-np.inf] * 3]
    costs = [[[0, 1, 0], [1, 1, 1]]]
    result = solve_constrained(jm.MDP(*arrays, initial=0), 0.5, costs, [0.5])
    assert_close(result.policy[0], [0.75, 0.25, 0])
    with pytest.raises(ValueError, match="state 1, from which a dead end"):
        solve_constrained(jm.MDP(*arrays, initial=1), 0.5, costs, [0.5])


def test_a_budget_that_misses_only_by_rounding_is_met(float32):
    result = solve_constrained(jm.MDP(*ONE_STATE), 0.5, [[[0.1, 1]]], [0.2 * (1 - 1e-7)])
    assert_close(result.policy, [[1, 0]], 1e-6)


def test_a_budget_bounds_a_loop_that_would_pay_for_ever():
    mdp = jm.MDP(LOOP_OR_END, [[2, 1], [0, 0]], terminal=[1])
    result = solve_constrained(mdp, 1, [[[1, 0], [0, 0]]], [4])
    assert_close(result.policy[0], [0.8, 0.2], 1e-6)
    assert_close(result.expected_return, 9, 1e-6)
    with pytest.raises(jm.ConvergenceError, match="never ends"):
        solve_constrained(mdp, 1, [[[0, 1], [0, 0]]], [4])


def test_an_optimum_that_no_stationary_policy_attains_is_refused():
    # The best plan ends half of the time, and otherwise rests for ever.
    mdp = jm.MDP(LOOP_OR_END, [[0, 1], [0, 0]], terminal=[1])
    with pytest.raises(jm.ConvergenceError, match="No stationary policy"):
        solve_constrained(mdp, 1, [[[0, 1], [0, 0]]], [0.5])


@pytest.mark.parametrize(
    ("costs", "budgets", "message"),
    [
        ([[[0, 0]], [[1, 2]]], [np.inf, 1.5], r"budgets\[1\] is 1.5, but the least .* is 2\."),
        ([[[1, 0]], [[0, 1]]], [0.5, 0.5], r"cannot be met together.*\[1, 1\]"),
        ([[[1e-8, 1]]], [1e-9], r"the least .* is 2e-08"),
        ([[0, 1]], [1], r"costs must have shape \(1, 1, 2\)"),
        ([[[0, np.nan]]], [1], r"costs\[0\] is nan for action 1 in state 0"),
        ([[[0, 1]]], [np.nan], r"budgets\[0\] is nan"),
    ],
)
def test_bad_or_impossible_constraints_are_refused(costs, budgets, message):
    with pytest.raises(ValueError, match=message):
        solve_constrained(jm.MDP(*ONE_STATE), 0.5, costs, budgets)


@pytest.mark.parametrize("transform", [jax.jit, jax.vmap])
def test_it_cannot_be_traced(transform):
    mdp = jm.MDP(*ONE_STATE)
    with pytest.raises(TypeError, match="cannot run under jit"):
        transform(lambda budget: solve_constrained(mdp, 0.5, [[[0, 1]]], budget))(jnp.ones(1))
