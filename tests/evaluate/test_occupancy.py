import numpy as np
import pytest

import jaxmdp as jm
from tests import oracle
from tests.oracle import assert_close


@pytest.mark.parametrize("seed", range(5))
def test_the_flow_equation_and_the_return(seed):
    transitions, rewards, policy = oracle.random_mdp(seed)
    start, gamma = np.random.default_rng(seed).dirichlet(np.ones(5)), 0.3 + 0.15 * seed
    mdp = jm.MDP(transitions, rewards, initial=start)
    rho = np.asarray(jm.occupancy(mdp, gamma, policy))
    assert_close(
        rho.sum(axis=1), (1 - gamma) * start + gamma * np.einsum("sa,sat->t", rho, transitions)
    )
    assert_close(
        (rho * rewards).sum() / (1 - gamma),
        start @ oracle.values(transitions, rewards, gamma, policy),
    )
    weights = (1 - gamma) * gamma ** np.arange(400)
    assert_close(
        weights @ np.asarray(jm.state_distribution(mdp, policy, horizon=400)), rho.sum(axis=1)
    )


@pytest.mark.parametrize("num_states", [6, 40, 300])
def test_policy_and_occupancy_determine_each_other_where_visited(num_states):
    transitions, rewards, policy = oracle.random_mdp(0, num_states, 3, 5)
    transitions[:-2, :, 0] += transitions[:-2, :, -2:].sum(axis=-1)
    transitions[:-2, :, -2:] = 0
    mask = np.ones((num_states, 3), bool)
    mask[-1, 0], policy[-1] = False, [0, 0.1, 0.9]
    mdp = jm.MDP(transitions, rewards, initial=0, action_mask=mask)
    rho = jm.occupancy(mdp, 0.9, policy)
    recovered = jm.policy_from_occupancy(rho, action_mask=mask)
    assert_close(recovered, np.vstack([policy[:-2], [1 / 3] * 3, [0, 0.5, 0.5]]))
    assert_close(jm.occupancy(mdp, 0.9, recovered), rho)


def test_terminal_states_keep_their_mass_spread_evenly():
    mdp = jm.MDP([[[0, 1]] * 2, [[1, 0]] * 2], [1, 0], terminal=[1])
    assert_close(jm.occupancy(mdp, 0.75, [1, 0]), [[0, 0.25], [0.375, 0.375]])
    assert_close(jm.occupancy(mdp, 1, [1, 0], normalize=False), [[0, 1], [0, 0]])
    assert_close(jm.occupancy(mdp, 1, [1, 0], normalize=False, horizon=5), [[0, 1], [0, 0]])


@pytest.mark.parametrize(
    ("occupancy", "message"),
    [
        ([[1, -1]], "not negative"),
        ([[np.nan, 1]], "finite"),
        ([[0.5, 0.5]], "rules out"),
        ([1, 0], "shape"),
    ],
)
def test_a_bad_occupancy_is_refused(occupancy, message):
    with pytest.raises(ValueError, match=message):
        jm.policy_from_occupancy(occupancy, action_mask=[[True, False]])
