import itertools

import jax
import numpy as np
import pytest

import jaxmdp as jm
from tests import oracle
from tests.oracle import assert_close

P, R, POLICY = oracle.random_mdp(0, 3, 2)
TIMED = np.random.default_rng(0).dirichlet(np.ones(2), (4, 3))


def forward(policies, gamma):
    """Values, and the discounted visits from each state, by multiplying the steps out."""
    reach, visits = np.eye(3), np.zeros((3, 3, 2))
    for policy in policies:
        visits += reach[..., None] * policy
        reach = gamma * reach @ oracle.chain(P, R, policy)[0]
    return (visits * R).sum(axis=(1, 2)), visits


@pytest.mark.parametrize("gamma", [0.9, 1])
def test_a_policy_that_depends_on_time(gamma, either_float):
    mdp, (values, visits) = jm.MDP(P, R), forward(TIMED, gamma)
    assert_close(jm.values(mdp, gamma, TIMED, horizon=4), values, either_float)
    assert_close(
        jm.occupancy(mdp, gamma, TIMED, horizon=4), visits.sum(axis=0) / visits.sum(), either_float
    )
    table = R + gamma * P @ forward(TIMED[1:], gamma)[0]
    assert_close(jm.action_values(mdp, gamma, TIMED, horizon=4), table, either_float)
    assert_close(
        jm.advantages(mdp, gamma, TIMED, horizon=4), table - values[:, None], 5 * either_float
    )


def test_a_fixed_policy_and_no_steps():
    mdp = jm.MDP(P, R)
    assert_close(jm.values(mdp, 0.9, POLICY, horizon=4), forward([POLICY] * 4, 0.9)[0])
    assert not jm.values(mdp, 0.9, POLICY, horizon=0).any()
    assert jm.solve(mdp, 0.9, horizon=0).policy.shape == (0, 3, 2)
    with pytest.raises(ValueError, match="shape"):
        jm.values(mdp, 0.9, TIMED, horizon=5)


def test_backward_induction_beats_every_plan(either_float):
    mdp, plans = jm.MDP(P, R), np.reshape(list(itertools.product(range(2), repeat=9)), (-1, 3, 3))
    best = np.max([forward(np.eye(2)[plan], 1)[0] for plan in plans], axis=0)
    solution = jm.solve(mdp, 1, horizon=3)
    assert (
        np.abs(solution.values[0] - best).max()
        <= solution.error_bound
        <= 10 * either_float * best.max()
    )
    assert_close(solution.values[-1], R.max(axis=1), either_float)
    assert_close(jm.values(mdp, 1, solution.actions, horizon=3), best, either_float)


def test_the_gradient_in_one_time_step(either_float):
    gradient = jax.grad(lambda policy: jm.expected_return(jm.MDP(P, R), 0.9, policy, horizon=4))(
        TIMED
    )
    assert_close(gradient[0], (R + 0.9 * P @ forward(TIMED[1:], 0.9)[0]) / 3, either_float)


def test_float32_does_not_drift_over_a_long_horizon(float32):
    model = jm.MRP(P[:, 0], np.ones(3))
    assert_close(
        jm.values(model, 0.9999, horizon=50_000), np.full(3, (1 - 0.9999**50_000) * 1e4), 1e-6
    )
