import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.spatial.distance import jensenshannon
from scipy.special import entr, kl_div

import jaxmdp as jm
from jaxmdp import objectives
from tests import oracle
from tests.oracle import assert_close

GAMMA = 0.9
TRANSITIONS, REWARDS, POLICY = oracle.random_mdp(0)
STATES = (1 - GAMMA) * oracle.successor(TRANSITIONS, GAMMA, POLICY).mean(axis=0)
OCCUPANCY = STATES[:, None] * POLICY
TARGET = np.random.default_rng(1).dirichlet(np.ones(15)).reshape(5, 3)
RETURN = oracle.values(TRANSITIONS, REWARDS, GAMMA, POLICY).mean()

CASES = {
    "return": (objectives.expected_return, RETURN),
    "state entropy": (objectives.state_entropy, entr(STATES).sum()),
    "policy entropy": (objectives.policy_entropy, STATES @ entr(POLICY).sum(axis=1)),
    "regularized": (
        objectives.entropy_regularized(0.3),
        oracle.values(TRANSITIONS, REWARDS - 0.3 * np.log(POLICY), GAMMA, POLICY).mean(),
    ),
    "imitation": (
        objectives.imitation(TARGET),
        -(jensenshannon(OCCUPANCY.ravel(), TARGET.ravel()) ** 2),
    ),
    "imitation of states": (
        objectives.imitation(TARGET.sum(axis=1)),
        -(jensenshannon(STATES, TARGET.sum(axis=1)) ** 2),
    ),
    "kl": (objectives.imitation(TARGET, divergence="kl"), -kl_div(OCCUPANCY, TARGET).sum()),
}


@pytest.fixture
def mdp():
    return jm.MDP(TRANSITIONS, REWARDS)


@pytest.mark.parametrize("name", CASES)
def test_value_and_derivatives(mdp, name):
    objective, expected = CASES[name]
    assert_close(objective(mdp, GAMMA, OCCUPANCY), expected)

    def along(t):
        return objective(mdp, GAMMA, OCCUPANCY * (1 + t * (10 * TARGET - 1)))

    h = 1e-3
    below, at, above = (float(along(t)) for t in (-h, 0, h))
    slope, curvature = map(float, jax.jit(jax.value_and_grad(jax.grad(along)))(0.0))
    assert slope == pytest.approx((above - below) / (2 * h), rel=1e-5)
    assert curvature == pytest.approx((above - 2 * at + below) / h**2, rel=1e-4, abs=1e-7)


@pytest.mark.parametrize("name", CASES)
def test_zeros_masks_and_terminal_states(float32, name):
    mask = np.ones((5, 3), bool)
    mask[0, 1] = False
    rewards = REWARDS * (np.arange(5) < 4)[:, None]
    mdp = jm.MDP(TRANSITIONS, rewards, terminal=[4], action_mask=mask)
    occupancy = OCCUPANCY * mask
    occupancy[1], occupancy[2, 0], occupancy[3] = 0, 0, 1e-30

    def objective(occupancy):
        return CASES[name][0](mdp, GAMMA, occupancy)

    gradient, hessian = jax.jit(lambda x: (jax.grad(objective)(x), jax.hessian(objective)(x)))(
        occupancy
    )
    assert np.isfinite(gradient).all() and np.isfinite(hessian).all()
    assert gradient[0, 1] == 0 and not gradient[4].any() and gradient[0, 0] != 0


def test_entropy_of_equal_logits_with_one_masked(either_float):
    mdp = jm.MDP([[[1.0]] * 3], [0], action_mask=[[True, True, False]])

    def entropy(logits):
        occupancy = jm.occupancy(mdp, 0.5, jm.softmax_policy(mdp, logits))
        return objectives.policy_entropy(mdp, 0.5, occupancy)

    value, gradient = jax.jit(jax.value_and_grad(entropy))(jnp.zeros((1, 3)))
    assert_close(value, np.log(2), either_float)
    np.testing.assert_allclose(gradient, 0, atol=either_float)


def test_float32_keeps_the_complement_of_a_concrete_gamma(float32):
    assert_close(objectives.expected_return(jm.MDP([[[1.0]]], [1]), 0.9999, [[1.0]]), 1e4, 1e-6)


def test_bad_traced_parameters_spoil_their_own_member(mdp):
    def regularized(temperature, gamma):
        return objectives.entropy_regularized(temperature)(mdp, gamma, OCCUPANCY)

    values = jax.jit(jax.vmap(regularized))(np.array([0.3, -1, 0.3]), np.array([GAMMA, GAMMA, 1]))
    assert_close(values[0], CASES["regularized"][1])
    assert np.isnan(values[1:]).all()

    imitate = jax.vmap(lambda target: objectives.imitation(target)(mdp, GAMMA, OCCUPANCY))
    assert np.isnan(jax.jit(imitate)(np.stack([TARGET, 2 * TARGET]))).tolist() == [False, True]


@pytest.mark.parametrize("target", [2 * TARGET, -TARGET, np.eye(5)[0]])
def test_a_bad_target_under_a_bare_grad_gives_nan(mdp, target):
    def imitate(target):
        return objectives.imitation(target, divergence="kl")(mdp, GAMMA, OCCUPANCY)

    value, gradient = jax.value_and_grad(imitate)(target)
    assert np.isnan(value) and np.isnan(gradient).all()


def test_bad_input_is_refused(mdp):
    with pytest.raises(ValueError, match="temperature must be positive"):
        objectives.entropy_regularized(0)
    with pytest.raises(ValueError, match="target sums to 2"):
        objectives.imitation(2 * TARGET)
    with pytest.raises(ValueError, match=r"target must have shape \(5, 3\) or \(5,\)"):
        objectives.imitation(TARGET.T)(mdp, GAMMA, OCCUPANCY)
    with pytest.raises(ValueError, match="zero in state 1"):
        objectives.imitation(np.eye(5)[0], divergence="kl")(mdp, GAMMA, OCCUPANCY)
    with pytest.raises(ValueError, match=r"occupancy\[0, 0\] is -"):
        objectives.state_entropy(mdp, GAMMA, -OCCUPANCY)
    with pytest.raises(ValueError, match="undefined at gamma = 1"):
        objectives.expected_return(mdp, 1, OCCUPANCY)
