"""Every function through every kind of storage, on a model with masks, ends and one long row."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmdp as jm
from tests import forms, oracle
from tests.oracle import assert_close

GAMMA, S, A = 0.9, 48, 3
P, R, POLICY = oracle.random_mdp(0, S, A)
P[1, 0] = 1 / S
P[0], R[0], POLICY[0] = np.eye(S)[0], 0, 1 / A
MASK = np.ones((S, A), bool)
MASK[2, 1], POLICY[2], R[2, 1] = False, [0.5, 0, 0.5], 0
START = np.append(0, np.full(S - 1, 1 / (S - 1)))

CHAIN, PAID = oracle.chain(P, R, POLICY)
M = oracle.successor(P, GAMMA, POLICY)
V = M @ PAID
Q = np.where(MASK, R + GAMMA * P @ V, -np.inf)
RHO = (1 - GAMMA) * START @ M
V_STAR = oracle.optimal_values(P, np.where(MASK, R, -np.inf), GAMMA)


def build(form):
    junk = P.copy()
    junk[0], junk[2, 1] = 0, 0
    return form(junk, R, terminal=[0], action_mask=MASK)


@pytest.fixture(
    params=[
        "scipy",
        "function",
        *(pytest.param(form, marks=pytest.mark.thorough) for form in ("dense", "sparse")),
    ]
)
def mdp(request):
    return build(forms.FORMS[request.param])


def test_the_long_row_does_not_widen_the_table():
    assert build(forms.as_scipy).transitions.next_states.shape == (S, A, 3)


@pytest.mark.parametrize("form", [forms.as_scipy_list, forms.as_pairs, forms.actions_first])
def test_other_layouts_give_the_same_model(form):
    assert_close(jm.values(build(form), GAMMA, POLICY), V)


def test_values(mdp):
    assert_close(jm.values(mdp, GAMMA, POLICY), V)
    assert_close(jm.expected_return(mdp, GAMMA, POLICY), START @ V)
    assert_close(jm.action_values(mdp, GAMMA, POLICY), Q)
    assert_close(jm.advantages(mdp, GAMMA, POLICY), np.where(MASK, Q - V[:, None], 0))
    assert_close(jm.values(jm.induced_mrp(mdp, POLICY), GAMMA), V)
    assert_close(jm.evaluate(mdp, GAMMA, POLICY, method="krylov").values, V)
    assert_close(jm.sweep(mdp, [0, GAMMA], POLICY), [PAID, V])


def test_backups(mdp):
    assert_close(jm.backup(mdp, GAMMA, V, POLICY), V)
    assert_close(jm.optimal_backup(mdp, GAMMA, V), Q.max(axis=1))
    assert_close(jm.greedy_policy(mdp, GAMMA, V), np.eye(A)[Q.argmax(axis=1)])


def test_occupancy(mdp):
    assert_close(jm.occupancy(mdp, GAMMA, POLICY), RHO[:, None] * POLICY)
    assert_close(jm.successor_matrix(mdp, GAMMA, POLICY), M)
    assert_close(
        jm.state_distribution(mdp, POLICY, horizon=3), [START, START @ CHAIN, START @ CHAIN @ CHAIN]
    )


def test_control(mdp):
    solution = jm.solve(mdp, GAMMA)
    assert_close(solution.values, V_STAR)
    assert_close(jm.values(jm.induced_mrp(mdp, solution.actions), GAMMA), V_STAR)
    assert_close(jm.solve(mdp, GAMMA, horizon=300).values[0], V_STAR)


@pytest.mark.thorough
def test_undiscounted(mdp):
    visits = np.linalg.inv(np.eye(S - 1) - CHAIN[1:, 1:])
    assert_close(jm.values(mdp, 1, POLICY)[1:], visits @ PAID[1:])
    assert_close(
        jm.state_occupancy(mdp, 1, POLICY, normalize=False), np.append(0, START[1:] @ visits)
    )


@pytest.mark.thorough
def test_average_reward(mdp):
    """Every path ends, so the bias is the total reward."""
    result = jm.average_reward(mdp, POLICY)
    assert_close(result.bias[1:], np.linalg.solve(np.eye(S - 1) - CHAIN[1:, 1:], PAID[1:]))
    assert_close(result.distribution, np.eye(S)[0])


def test_policy_gradient(mdp):
    expected = np.where(MASK, Q, 0) * RHO[:, None] / (1 - GAMMA)
    assert_close(jax.grad(jm.expected_return, 2)(mdp, GAMMA, jnp.asarray(POLICY)), expected)


@pytest.mark.thorough
def test_sampling(mdp):
    estimate = jm.monte_carlo(jax.random.key(0), mdp, GAMMA, POLICY, episodes=100)
    assert (
        np.abs(estimate.values - V) <= 4.5 * estimate.std_errors + estimate.truncation_bound
    ).all()
    paths = jax.vmap(lambda key: jm.rollout(key, mdp, np.zeros(S, int), horizon=2, start=1))
    arrivals = paths(jax.random.split(jax.random.key(0), 100 * S)).states[:, 1]
    assert np.abs(np.bincount(arrivals, minlength=S) - 100).max() < 45


@pytest.mark.parametrize("form", [jm.MDP, forms.as_sparse, forms.as_function])
@pytest.mark.thorough
def test_gradient_in_transitions_and_rewards(form):
    def objective(transitions, rewards):
        mdp = form(transitions, rewards, terminal=[0], action_mask=MASK)
        return jm.expected_return(mdp, GAMMA, POLICY)

    by_transitions, by_rewards = jax.jit(jax.grad(objective, (0, 1)))(P, R)
    visits = (START @ M * (START > 0))[:, None] * POLICY
    # A function's rewards are paid on each transition, so they weigh its probability too.
    paid = R[..., None] if form is forms.as_function else 0
    assert_close(by_rewards, visits)
    assert_close(by_transitions, visits[..., None] * (GAMMA * V + paid))


@pytest.mark.thorough
def test_a_function_in_several_blocks_equals_its_table(float32):
    sizes = {"life": 3, "lead": 1, "max_demand": 30}
    table, blocks = (jm.examples.inventory(**sizes, tabulate=flag) for flag in (True, False))
    solution = jm.solve(blocks, GAMMA)
    assert_close(solution.values, jm.solve(table, GAMMA).values, 1e-6)
    uniform = np.full((1331, 11), 1 / 11)
    assert_close(jm.occupancy(blocks, GAMMA, uniform), jm.occupancy(table, GAMMA, uniform), 1e-5)
